apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [trainer.yaml, feeder.yaml, monitor.yaml, doctor.yaml]
components: [../pod]
configMapGenerator:
  - name: config
    files: [services.toml]
