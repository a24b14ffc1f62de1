{{- define "sparch.job" -}}
{{- $score := .Values.score -}}
{{- $tls := and $score.model .Values.tls.secret -}}
completionMode: Indexed
completions: {{ int $score.shards }}
backoffLimit: {{ int $score.backoffLimit }}
# An eviction is not the shard's fault, and its next pod carries on.
podFailurePolicy:
  rules: [{action: Ignore, onPodConditions: [{type: DisruptionTarget, status: "True"}]}]
template:
  metadata:
    labels:
      {{- include "sparch.labels" . | nindent 6 }}
      app.kubernetes.io/component: score
    annotations: {{ toJson .Values.podAnnotations }}
  spec:
    {{- include "sparch.pod" . | nindent 4 }}
    restartPolicy: Never
    {{- if and $score.modelDir .Values.models.sync.command }}
    initContainers:
      - name: first-sync
        {{- include "sparch.sync" (list . 0) | nindent 8 }}
    {{- end }}
    containers:
      - name: score
        {{- include "sparch.container" . | nindent 8 }}
        workingDir: /data
        command: [sparch, score]
        args:
          {{- range $score.inputs }}
          - {{ quote . }}
          {{- end }}
          - {{ print "--output=" $score.output | replace "{shard}" "$(SHARD)" | quote }}
          - --shard=$(SHARD)/{{ int $score.shards }}
          {{- if $score.modelDir }}
          - {{ print "--model-dir=/models/" $score.modelDir | quote }}
          {{- else }}
          - --target={{ include "sparch.headless" . }}
          - {{ print "--model=" $score.model | quote }}
          {{- end }}
          {{- if $tls }}
          {{- include "sparch.clientTlsFlags" . | nindent 10 }}
          {{- end }}
          {{- range $score.args }}
          - {{ toString . | replace "{shard}" "$(SHARD)" | quote }}
          {{- end }}
        env:
          {{- include "sparch.env" . | nindent 10 }}
          - name: SHARD
            valueFrom:
              fieldRef:
                fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
        resources: {{ toJson $score.resources }}
        volumeMounts:
          - {name: data, mountPath: /data}
          - {name: tmp, mountPath: /tmp}
          {{- if $score.modelDir }}
          - {name: models, mountPath: /models, readOnly: true}
          {{- else if $tls }}
          - {name: tls-client, mountPath: /tls/client, readOnly: true}
          {{- end }}
    volumes:
      - name: data
        persistentVolumeClaim:
          claimName: {{ required "score.inputs needs score.existingClaim" $score.existingClaim | quote }}
      - {name: tmp, emptyDir: {}}
      {{- if $score.modelDir }}
      {{- include "sparch.modelVolume" . | nindent 6 }}
      {{- else if $tls }}
      {{- include "sparch.clientTlsVolume" . | nindent 6 }}
      {{- end }}
{{- end }}

{{- $score := .Values.score }}
{{- if $score.inputs }}
{{- if eq (empty $score.model) (empty $score.modelDir) }}
{{- fail "score.inputs needs one of score.model and score.modelDir" }}
{{- end }}
{{- if and $score.model (not .Values.server.enabled) }}
{{- fail "score.model needs server.enabled; without servers, use score.modelDir" }}
{{- end }}
{{- if and (gt (int $score.shards) 1) (not (contains "{shard}" $score.output)) }}
{{- fail "score.output needs {shard}, or the shards would all write one file" }}
{{- end }}
{{- $spec := include "sparch.job" . }}
apiVersion: batch/v1
kind: Job
metadata:
  # A job cannot be changed, so other settings make another.
  name: {{ include "sparch.name" . }}-score-{{ sha256sum $spec | trunc 8 }}
  labels: {{- include "sparch.labels" . | nindent 4 }}
spec:
  parallelism: {{ int $score.parallelism }}
  {{- $spec | nindent 2 }}
{{- end }}
