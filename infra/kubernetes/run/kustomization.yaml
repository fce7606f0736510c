# What all clusters of one run share.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
configMapGenerator:
  - name: config
    behavior: merge
    # Small files that run.toml names, such as tasks, a reward function or ca.pem, go in this list too.
    files: [run.toml]
images:
  - {name: swe-events, newName: registry.example.com/swe-events, newTag: 0.1.0}
  - {name: swe-events-sglang, newName: registry.example.com/swe-events-sglang, newTag: 0.1.0}
patches:
  - path: scaler.yaml
    target: {kind: ScaledObject}
