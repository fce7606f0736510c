apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
# It is also the cluster's name in `status`, so no two clusters may share it.
namespace: swe-events-west
resources: [../../base/rollout]
components: [../../run]
replicas:
  - {name: engines, count: 4}
