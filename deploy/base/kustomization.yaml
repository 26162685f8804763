apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: kvrelay
resources: [namespace.yaml, discovery.yaml, prefill.yaml, decode.yaml]
patches:
  - path: server.yaml
    target: {kind: Deployment}
configMapGenerator:
  # A flag that is not in the args can be set here, for both roles. A change restarts the pods.
  - name: kvrelay
    literals:
      - KVRELAY_MODEL=HuggingFaceTB/SmolLM2-135M-Instruct
      - KVRELAY_LOG_FORMAT=json
