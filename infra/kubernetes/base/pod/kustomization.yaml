# What every pod has, and the namespace around it.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [namespace.yaml]
patches:
  - path: pod.yaml
    target: {kind: Deployment|Job}
