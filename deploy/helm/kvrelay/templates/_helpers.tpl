{{- /* The roles that have pods. */ -}}
{{- define "kvrelay.roles" -}}
prefill{{ if ne .Values.split "never" }} decode{{ end }}
{{- end }}

{{- /* Takes the root and a role. The release's name keeps two releases' pods apart. */ -}}
{{- define "kvrelay.selector" -}}
{app.kubernetes.io/name: {{ (first .).Release.Name | quote }}, app.kubernetes.io/component: {{ last . }}}
{{- end }}

{{- /* Helm reads every number as a float, which `quote` would write as 1e+06. */ -}}
{{- define "kvrelay.settings" -}}
KVRELAY_MODEL: {{ .Values.model | quote }}
{{- range $name, $value := .Values.settings }}
{{ $name }}: {{ kindIs "string" $value | ternary $value (toJson $value) | quote }}
{{- end }}
{{- end }}

{{- define "kvrelay.resources" -}}
{{- if eq .Values.profile "cpu" -}}
requests: {cpu: "2", memory: 4Gi}
limits: {cpu: "2", memory: 4Gi}
{{- else -}}
requests: {cpu: "4", memory: 32Gi}
limits:
  memory: 32Gi
  nvidia.com/gpu: {{ .Values.settings.KVRELAY_TENSOR_PARALLEL | default 1 | quote }}
  {{- if eq .Values.profile "gpu-rdma" }}
  {{ .Values.rdmaResource }}: "1"
  {{- end }}
{{- end }}
{{- end }}
