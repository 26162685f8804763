{{- $name := .Release.Name }}
{{- $splits := ne .Values.split "never" }}
{{- $gpu := ne .Values.profile "cpu" }}
{{- $rdma := eq .Values.profile "gpu-rdma" }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}
data:
  {{- include "kvrelay.settings" . | nindent 2 }}
{{- range $role := include "kvrelay.roles" . | splitList " " }}
{{- $own := get $.Values $role }}
{{- $selector := include "kvrelay.selector" (list $ $role) }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}-{{ $role }}
spec:
  {{- if not $.Values.autoscaling.enabled }}
  replicas: {{ $own.replicas }}
  {{- end }}
  selector:
    matchLabels: {{ $selector }}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  template:
    metadata:
      labels: {{ $selector }}
      annotations:
        checksum/settings: {{ include "kvrelay.settings" $ | sha256sum | quote }}
    spec:
      {{- if eq $role "prefill" }}
      serviceAccountName: {{ $name }}-prefill
      {{- end }}
      {{- if not (and $splits (eq $role "prefill")) }}
      automountServiceAccountToken: false
      {{- end }}
      enableServiceLinks: false
      terminationGracePeriodSeconds: 85
      securityContext:
        runAsNonRoot: {{ not $rdma }}
        runAsUser: {{ ternary 0 10001 $rdma }}
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      {{- with $.Values.image.pullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ quote . }}
        {{- end }}
      {{- end }}
      {{- with $own.nodeSelector }}
      nodeSelector: {{ toJson . }}
      {{- end }}
      {{- if or $gpu $own.tolerations }}
      tolerations:
        {{- if $gpu }}
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
        {{- end }}
        {{- range $own.tolerations }}
        - {{ toJson . }}
        {{- end }}
      {{- end }}
      containers:
        - name: kvrelay
          image: "{{ $.Values.image.repository }}:{{ $.Values.image.tag | default (ternary "cuda" "cpu" $gpu) }}"
          args:
            - {{ $role }}
            {{- if eq $role "prefill" }}
            - {{ ternary (printf "--decode=k8s:$(POD_NAMESPACE)/%s-decode" $name) "--local-only" $splits }}
            - --host=0.0.0.0
            - --grace-period=60
            - --max-connection-age=10
            - --node-wait=300
            {{- else }}
            - --host=0.0.0.0
            - --data-port=50053
            - --grace-period=60
            {{- end }}
            {{- if $gpu }}
            - --device=cuda
            {{- end }}
            {{- if $rdma }}
            - --require-lane=rdma
            {{- end }}
            {{- if and (eq $role "prefill") (eq $.Values.split "elastic") }}
            - --split=elastic
            {{- end }}
            {{- range $own.args }}
            - {{ quote . }}
            {{- end }}
          {{- if eq $role "prefill" }}
          lifecycle:
            preStop:
              sleep: {seconds: 15}
          env:
            - name: POD_NAMESPACE
              valueFrom:
                fieldRef: {fieldPath: metadata.namespace}
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: http, containerPort: 8000}
          {{- else }}
          lifecycle:
            preStop:
              sleep: {seconds: 5}
          ports:
            - {name: grpc, containerPort: 50052}
            - {name: data, containerPort: 50053}
            - {name: http, containerPort: 8001}
          {{- end }}
          envFrom:
            - configMapRef: {name: {{ $name }}}
            {{- with $.Values.secretName }}
            - secretRef: {name: {{ quote . }}}
            {{- else }}
            - secretRef: {name: {{ $name }}-secrets, optional: true}
            {{- end }}
          resources:
            {{- $usual := include "kvrelay.resources" $ | fromYaml }}
            {{- mergeOverwrite $usual $own.resources | toYaml | nindent 12 }}
          startupProbe:
            httpGet: {path: /live, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /live, port: http}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 3
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]{{ if $rdma }}, add: [IPC_LOCK]{{ end }}}
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: shm, mountPath: /dev/shm}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {{ $.Values.cacheVolume | default (dict "emptyDir" dict) | merge (dict "name" "cache") | toJson }}
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 1Gi}}
        - {name: tmp, emptyDir: {}}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}-{{ $role }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{ $selector }}
{{- end }}
