# Three proxies that many apps share, at respguard:6380. Put in your image below, your upstream in
# respguard.toml and a storage class in undo.yaml, then:
#
#   kubectl create secret generic respguard \
#     --from-literal=http-token=$(openssl rand -hex 16) \
#     --from-literal=fleet-password=$(openssl rand -hex 16)
#   kubectl apply --kustomize deploy/shared
#
# For the proxy's own login (docs/managed.md), add `user` and `password` to the secret.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - proxy.yaml
  - store.yaml
  - undo.yaml
images:
  - name: respguard
    newName: registry.example.com/respguard
    newTag: 0.3.0
configMapGenerator:
  - name: respguard
    files:
      - respguard.toml
generatorOptions:
  # The name stays the same, so a changed policy is reloaded and no pod restarts.
  disableNameSuffixHash: true
