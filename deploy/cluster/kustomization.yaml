# deploy/shared in front of a Redis Cluster, with a port for each node. Set it up as that folder says, with
# the upstream in this folder's respguard.toml, then:
#
#   kubectl apply --kustomize deploy/cluster
#
# If the cluster has a password, the secret must have `user` and `password`, so that every proxy can
# list the nodes.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../shared
patches:
  - path: ports.yaml
configMapGenerator:
  - name: respguard
    behavior: replace
    files:
      - respguard.toml
generatorOptions:
  disableNameSuffixHash: true
