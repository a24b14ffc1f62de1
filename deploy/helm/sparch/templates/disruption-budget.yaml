{{- if and .Values.server.enabled .Values.disruptionBudget.enabled }}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "sparch.name" . }}
  labels: {{- include "sparch.serverLabels" . | nindent 4 }}
spec:
  maxUnavailable: {{ .Values.disruptionBudget.maxUnavailable }}
  selector:
    matchLabels: {{- include "sparch.serverLabels" . | nindent 6 }}
{{- end }}
