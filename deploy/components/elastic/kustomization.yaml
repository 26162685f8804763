# Lets each role take the other's work. Without KVRELAY_TARGET_TTFT and KVRELAY_TARGET_ITL in the
# ConfigMap, each prefill pod derives the targets from its own speed, and logs them.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: Deployment, name: kvrelay-prefill}
    patch: |
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --split=elastic}
