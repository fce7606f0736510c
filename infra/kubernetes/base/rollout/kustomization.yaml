apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [engines.yaml, controller.yaml, workers.yaml, doctor.yaml]
components: [../pod]
configMapGenerator:
  - name: config
    files: [services.toml]
