apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../cluster]
patches:
  - path: sidecar.yaml
    target: {kind: RayCluster}
configMapGenerator:
  - name: rollyard-verl-picker
    files: [picker.yaml]
    options:
      disableNameSuffixHash: true  # kustomize does not follow the name into a RayCluster
      labels: {app.kubernetes.io/name: rollyard-verl}
