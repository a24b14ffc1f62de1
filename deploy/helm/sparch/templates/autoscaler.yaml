{{- if and .Values.server.enabled .Values.autoscaling.enabled }}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: {{ include "sparch.name" . }}
  labels: {{- include "sparch.serverLabels" . | nindent 4 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ include "sparch.name" . }}}
  minReplicas: {{ int .Values.autoscaling.minReplicas }}
  maxReplicas: {{ int .Values.autoscaling.maxReplicas }}
  {{- with .Values.autoscaling.metrics }}
  metrics: {{ toJson . }}
  {{- else }}
  metrics:
    # Of the server alone, so that a download adds no replicas.
    - type: ContainerResource
      containerResource:
        container: server
        name: cpu
        target: {type: Utilization, averageUtilization: {{ int .Values.autoscaling.cpuUtilization }}}
  {{- end }}
  behavior:
    # A replica is slow to get back: it must load its models and fill its caches.
    scaleDown:
      stabilizationWindowSeconds: 900
      policies: [{type: Percent, value: 10, periodSeconds: 60}]
{{- end }}
