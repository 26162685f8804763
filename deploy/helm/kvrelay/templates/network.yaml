{{- $name := .Release.Name }}
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
spec:
  selector: {{ include "kvrelay.selector" (list . "prefill") }}
  ports:
    - {name: grpc, port: 50051, appProtocol: kubernetes.io/h2c}
    - {name: http, port: 8000}
{{- range $role := include "kvrelay.roles" . | splitList " " }}
{{- $prefill := eq $role "prefill" }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-{{ $role }}
spec:
  clusterIP: None
  selector: {{ include "kvrelay.selector" (list $ $role) }}
  ports:
    - {name: grpc, port: {{ ternary 50051 50052 $prefill }}}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}-{{ $role }}
spec:
  podSelector:
    matchLabels: {{ include "kvrelay.selector" (list $ $role) }}
  policyTypes: [Ingress]
  ingress:
    - ports: {{ ternary "[{port: 50051}, {port: 8000}]" "[{port: 8001}]" $prefill }}
    {{- if ne $.Values.split "never" }}
    - from:
        - podSelector:
            matchLabels: {{ include "kvrelay.selector" (list $ (ternary "decode" "prefill" $prefill)) }}
    {{- end }}
{{- end }}
