# For repository tasks and harnesses, in a rollout cluster.
# bubblewrap makes namespaces and mounts a /proc, which a runtime's default profiles forbid. In exchange, these pods
# get a user namespace of their own.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: Namespace}
    patch: |-
      - {op: replace, path: /metadata/labels/pod-security.kubernetes.io~1enforce, value: privileged}
  - target: {kind: Deployment|Job, name: workers|doctor}
    patch: |-
      apiVersion: apps/v1
      kind: Deployment
      metadata: {name: any}
      spec:
        template:
          spec:
            hostUsers: false
            containers:
              - name: service
                securityContext:
                  procMount: Unmasked
                  seccompProfile: {type: Unconfined}
                  appArmorProfile: {type: Unconfined}
