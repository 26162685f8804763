# cpu, gpu or gpu-rdma, as the kustomize overlays of those names. gpu-rdma runs as root with
# IPC_LOCK, so its namespace needs the Pod Security level "privileged".
profile: cpu
# always or elastic; or never, for prefill pods that also decode, and no decode pods.
split: always

model: HuggingFaceTB/SmolLM2-135M-Instruct
# Any other flag of both roles, as its variable. A change restarts the pods.
settings:
  KVRELAY_LOG_FORMAT: json
# A Secret of yours, with HF_TOKEN, KVRELAY_API_KEY, KVRELAY_ADMIN_KEY and KVRELAY_NODE_SECRET.
# By default it is RELEASE-secrets, and the servers run unauthenticated if that is missing.
secretName: ""

image:
  repository: kvrelay
  tag: ""  # By default cpu or cuda, as the profile says.
  pullSecrets: []
rdmaResource: rdma/ib  # as your RDMA device plugin names it
cacheVolume: {}  # where models are kept, such as a persistentVolumeClaim. By default an emptyDir.

prefill:
  replicas: 2
  maxReplicas: 8  # under autoscaling, where `replicas` is the minimum
  args: []
  resources: {}  # merged over the profile's
  nodeSelector: {}
  tolerations: []
decode:
  replicas: 2
  maxReplicas: 8
  args: []
  resources: {}
  nodeSelector: {}
  tolerations: []

podMonitor: false  # needs the Prometheus operator
autoscaling:  # needs KEDA
  enabled: false
  prometheus: http://prometheus-operated.monitoring:9090
