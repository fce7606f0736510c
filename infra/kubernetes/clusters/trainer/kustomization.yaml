apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: swe-events-trainer
resources: [../../base/trainer]
components: [../../run]
