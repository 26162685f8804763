{{- $name := .Release.Name }}
{{- if .Values.podMonitor }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ $name }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: {{ quote $name }}}
  podMetricsEndpoints:
    - port: http
      interval: 15s
      relabelings:
        - {action: replace, targetLabel: job, replacement: {{ quote $name }}}
        - action: replace
          sourceLabels: [__meta_kubernetes_pod_label_app_kubernetes_io_component]
          targetLabel: role
      honorLabels: true
{{- end }}
{{- if .Values.autoscaling.enabled }}
{{- $triggers := dict
  "prefill" (list
    (list `sum(rate(kvrelay_stage_seconds_sum{job="%s", stage="prefill"}[2m]))` "0.8"))
  "decode" (list
    (list `sum(kvrelay_kv_blocks_used{job="%s", role="decode"} / (kvrelay_kv_blocks_capacity > 0))` "0.7")
    (list `sum(kvrelay_requests_running{job="%s", role="decode"})` "32"))
}}
{{- range $role := include "kvrelay.roles" . | splitList " " }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: {{ $name }}-{{ $role }}
spec:
  scaleTargetRef: {name: {{ $name }}-{{ $role }}}
  minReplicaCount: {{ (get $.Values $role).replicas }}
  maxReplicaCount: {{ (get $.Values $role).maxReplicas }}
  triggers:
    {{- range get $triggers $role }}
    - type: prometheus
      metadata:
        serverAddress: {{ quote $.Values.autoscaling.prometheus }}
        query: {{ printf (first .) $name | quote }}
        threshold: {{ last . | quote }}
    {{- end }}
{{- end }}
{{- end }}
