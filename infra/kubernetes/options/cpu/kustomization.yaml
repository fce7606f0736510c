# For a trial with a small model and no GPU: one trainer rank, and the local engine in place of SGLang.
# List it before ../../run, which names the images.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: Job, name: trainer}
    patch: |-
      apiVersion: batch/v1
      kind: Job
      metadata: {name: trainer}
      spec:
        template:
          spec:
            containers:
              - name: service
                env: [{name: PET_NPROC_PER_NODE, value: "1"}]
                resources:
                  requests: {cpu: 1, memory: 6Gi}
                  limits: null
  - target: {kind: Deployment, name: workers}
    patch: |-
      - {op: replace, path: /spec/template/spec/containers/0/resources/requests, value: {cpu: 250m, memory: 1Gi}}
  - target: {kind: Deployment, name: engines}
    patch: |-
      apiVersion: apps/v1
      kind: Deployment
      metadata: {name: engines}
      spec:
        template:
          spec:
            containers:
              - name: service
                resources:
                  requests: {cpu: 250m, memory: 1Gi}
              - name: engine
                image: swe-events
                args: [swe-events, engine, --set=model.name=/models/start, --set=engine.host=0.0.0.0]
                resources:
                  requests: {cpu: 1, memory: 3Gi}
                  limits: null
