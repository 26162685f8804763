apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: kvrelay
  namespace: kvrelay
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: kvrelay}
  podMetricsEndpoints:
    - port: http
      interval: 15s
      relabelings:
        - {action: replace, targetLabel: job, replacement: kvrelay}
        - action: replace
          sourceLabels: [__meta_kubernetes_pod_label_app_kubernetes_io_component]
          targetLabel: role
      honorLabels: true
