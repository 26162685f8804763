apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../gpu]
patches:
  - target: {kind: Deployment}
    # Change rdma/ib to the name that your cluster's RDMA device plugin gives. Pinning the pool
    # needs IPC_LOCK, and Kubernetes grants a capability only to root.
    patch: |
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --require-lane=rdma}
      - {op: add, path: /spec/template/spec/containers/0/resources/limits/rdma~1ib, value: "1"}
      - {op: add, path: /spec/template/spec/containers/0/securityContext/capabilities/add, value: [IPC_LOCK]}
      - {op: replace, path: /spec/template/spec/securityContext/runAsNonRoot, value: false}
      - {op: replace, path: /spec/template/spec/securityContext/runAsUser, value: 0}
  - target: {kind: Namespace}
    # No stricter Pod Security level allows IPC_LOCK.
    patch: |
      - {op: replace, path: /metadata/labels, value: {pod-security.kubernetes.io/enforce: privileged}}
