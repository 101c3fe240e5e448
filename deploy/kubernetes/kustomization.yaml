apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [gateway.yaml, batches.yaml, vllm.yaml, redis.yaml, autoscaling.yaml]

images:
  - {name: kvgate, newTag: 0.1.0}  # add newName: where you pushed it

configMapGenerator:
  - name: kvgate-contract
    files: [contract.yaml]
generatorOptions:
  disableNameSuffixHash: true  # so that a new contract is reloaded, and no pod restarts
