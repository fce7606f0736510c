apiVersion: apps/v1
kind: Deployment
metadata:
  name: workers
spec:
  # KEDA sets the replicas.
  selector:
    matchLabels: {app.kubernetes.io/name: workers}
  template:
    metadata:
      labels: {app.kubernetes.io/name: workers}
    spec:
      # On SIGTERM a worker finishes its groups within rollout.drain_s, and then hands the rest back.
      terminationGracePeriodSeconds: 630
      containers:
        - name: service
          args: [swe-events, rollout, /etc/swe-events/services.toml]
          env:
            - name: SWE_EVENTS_ENGINE_KEY
              valueFrom: {secretKeyRef: {name: engines, key: engine-key, optional: true}}
          ports: [{name: health, containerPort: 8700}]
          startupProbe: {httpGet: {path: /livez, port: health}, periodSeconds: 2, failureThreshold: 60}
          livenessProbe: {httpGet: {path: /livez, port: health}, timeoutSeconds: 5, failureThreshold: 12}
          readinessProbe: {httpGet: {path: /readyz, port: health}, timeoutSeconds: 5}
          resources:
            requests: {cpu: 4, memory: 10Gi}
---
# A task counts as lag until its group is published, so the lag is the work waiting plus the work in hand.
# run/scaler.yaml adds the trigger.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: workers
spec:
  scaleTargetRef: {name: workers}
  minReplicaCount: 1
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        # The lag falls and rises with every step, and each change moves partitions, whose groups are sampled twice.
        scaleDown:
          stabilizationWindowSeconds: 900
          policies: [{type: Pods, value: 1, periodSeconds: 300}]
---
apiVersion: keda.sh/v1alpha1
kind: TriggerAuthentication
metadata:
  name: kafka
spec:
  secretTargetRef:
    - {parameter: username, name: kafka, key: username}
    - {parameter: password, name: kafka, key: password}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: workers
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: workers}
