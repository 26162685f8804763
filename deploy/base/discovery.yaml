# A prefill server's only permissions in the cluster, for discovering decode nodes.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: kvrelay-prefill
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: kvrelay-discovery
  labels: {kvrelay/split-only: "true"}
rules:
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: kvrelay-discovery
  labels: {kvrelay/split-only: "true"}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: kvrelay-discovery}
subjects:
  - {kind: ServiceAccount, name: kvrelay-prefill}
