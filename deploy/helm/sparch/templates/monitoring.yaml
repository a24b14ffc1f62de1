{{- $monitoring := .Values.monitoring }}
{{- $labels := merge (include "sparch.labels" . | fromYaml) $monitoring.labels }}
{{- if and .Values.server.enabled $monitoring.serviceMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "sparch.name" . }}
  labels: {{ toJson $labels }}
spec:
  # Gives job="sparch", which the alerts and the dashboard expect.
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels: {{- include "sparch.serverLabels" . | nindent 6 }}
  endpoints:
    - {port: metrics, path: /metrics, interval: {{ quote $monitoring.interval }}}
{{- end }}
{{- with $monitoring.rules }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "sparch.name" $ }}
  labels: {{ toJson $labels }}
{{- $rules := . }}
{{- if and $.Values.server.enabled $monitoring.serviceMonitor }}
{{- /* The pods of another release must not hide that this one has none. */}}
{{- $own := printf `absent(up{job="sparch",namespace="%s",service="%s-headless"})` $.Release.Namespace (include "sparch.name" $) }}
{{- $rules = replace `absent(up{job="sparch"})` $own $rules }}
{{- end }}
spec: {{- nindent 2 $rules }}
{{- end }}
