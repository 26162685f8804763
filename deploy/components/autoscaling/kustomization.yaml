apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [scalers.yaml]
patches:
  - target: {kind: Deployment}  # With `replicas` set, each apply would undo the scaling.
    patch: |
      - {op: remove, path: /spec/replicas}
