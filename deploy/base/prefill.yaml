apiVersion: apps/v1
kind: Deployment
metadata:
  name: kvrelay-prefill
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: kvrelay, app.kubernetes.io/component: prefill}
  template:
    metadata:
      labels: {app.kubernetes.io/name: kvrelay, app.kubernetes.io/component: prefill}
    spec:
      serviceAccountName: kvrelay-prefill
      containers:
        - name: kvrelay
          args:
            - prefill
            - --decode=k8s:$(POD_NAMESPACE)/kvrelay-decode
            - --host=0.0.0.0
            - --grace-period=60
            - --max-connection-age=10
            - --node-wait=300  # A stream outlives the restart of its only decode node.
          lifecycle:
            preStop:  # Longer than --max-connection-age, so clients have left before the drain.
              sleep: {seconds: 15}
          env:
            - name: POD_NAMESPACE
              valueFrom:
                fieldRef: {fieldPath: metadata.namespace}
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: http, containerPort: 8000}
---
# Balances connections, not calls. --max-connection-age makes clients reconnect, so load spreads.
apiVersion: v1
kind: Service
metadata:
  name: kvrelay
spec:
  selector: {app.kubernetes.io/name: kvrelay, app.kubernetes.io/component: prefill}
  ports:
    - {name: grpc, port: 50051, appProtocol: kubernetes.io/h2c}
    - {name: http, port: 8000}
---
# Lets a gRPC client with the round_robin policy spread its calls.
apiVersion: v1
kind: Service
metadata:
  name: kvrelay-prefill
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: kvrelay, app.kubernetes.io/component: prefill}
  ports:
    - {name: grpc, port: 50051}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: kvrelay-prefill
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: kvrelay, app.kubernetes.io/component: prefill}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: kvrelay-prefill
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: kvrelay, app.kubernetes.io/component: prefill}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 50051}, {port: 8000}]
    # UCX opens a free port on each side of a connection.
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: kvrelay, app.kubernetes.io/component: decode}
