{{- $name := .Release.Name }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}-prefill
{{- if ne .Values.split "never" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}-discovery
rules:
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}-discovery
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}-discovery}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}-prefill, namespace: {{ .Release.Namespace | quote }}}
{{- end }}
