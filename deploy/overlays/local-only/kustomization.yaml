apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../cpu]
patches:
  - target: {labelSelector: kvrelay/split-only=true}
    patch: |
      $patch: delete
      kind: Any
      metadata: {name: any}
  - target: {kind: Deployment, name: kvrelay-prefill}
    patch: |
      - {op: replace, path: /spec/template/spec/containers/0/args/1, value: --local-only}
      - {op: add, path: /spec/template/spec/automountServiceAccountToken, value: false}
  - target: {kind: NetworkPolicy, name: kvrelay-prefill}
    patch: |
      - {op: remove, path: /spec/ingress/1}
