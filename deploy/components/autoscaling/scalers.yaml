# KEDA divides each query's value by its threshold to get the replicas.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: kvrelay-prefill
  namespace: kvrelay
spec:
  scaleTargetRef: {name: kvrelay-prefill}
  minReplicaCount: 2
  maxReplicaCount: 8
  triggers:
    # Average concurrent prefills. Not the queue length, which also grows when decode nodes are full.
    - type: prometheus
      metadata:
        serverAddress: http://prometheus-operated.monitoring:9090
        query: sum(rate(kvrelay_stage_seconds_sum{job="kvrelay", stage="prefill"}[2m]))
        threshold: "0.8"
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: kvrelay-decode
  namespace: kvrelay
spec:
  scaleTargetRef: {name: kvrelay-decode}
  minReplicaCount: 2
  maxReplicaCount: 8
  triggers:
    # KV cache usage summed over the nodes, where 1 is one node's whole cache.
    - type: prometheus
      metadata:
        serverAddress: http://prometheus-operated.monitoring:9090
        query: sum(kvrelay_kv_blocks_used{job="kvrelay", role="decode"} / (kvrelay_kv_blocks_capacity > 0))
        threshold: "0.7"
    # Running requests, because ITL rises with the batch before a large KV cache fills.
    - type: prometheus
      metadata:
        serverAddress: http://prometheus-operated.monitoring:9090
        query: sum(kvrelay_requests_running{job="kvrelay", role="decode"})
        threshold: "32"
