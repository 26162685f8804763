apiVersion: apps/v1
kind: Deployment
metadata:
  name: kvrelay-decode
  labels: {kvrelay/split-only: "true"}
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: kvrelay, app.kubernetes.io/component: decode}
  template:
    metadata:
      labels: {app.kubernetes.io/name: kvrelay, app.kubernetes.io/component: decode}
    spec:
      automountServiceAccountToken: false
      containers:
        - name: kvrelay
          args: [decode, --host=0.0.0.0, --data-port=50053, --grace-period=60]
          lifecycle:
            preStop:  # Lets the node's streams start to move to other nodes before SIGTERM.
              sleep: {seconds: 5}
          ports:
            - {name: grpc, containerPort: 50052}
            - {name: data, containerPort: 50053}
            - {name: http, containerPort: 8001}
---
apiVersion: v1
kind: Service
metadata:
  name: kvrelay-decode
  labels: {kvrelay/split-only: "true"}
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: kvrelay, app.kubernetes.io/component: decode}
  ports:
    - {name: grpc, port: 50052}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: kvrelay-decode
  labels: {kvrelay/split-only: "true"}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: kvrelay, app.kubernetes.io/component: decode}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: kvrelay-decode
  labels: {kvrelay/split-only: "true"}
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: kvrelay, app.kubernetes.io/component: decode}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8001}]  # probes and metrics
    # gRPC, the data port, and the free ports that UCX opens.
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: kvrelay, app.kubernetes.io/component: prefill}
