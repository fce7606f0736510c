apiVersion: apps/v1
kind: Deployment
metadata:
  name: controller
spec:
  replicas: 1
  strategy: {type: Recreate}  # Never two at once.
  selector:
    matchLabels: {app.kubernetes.io/name: controller}
  template:
    metadata:
      labels: {app.kubernetes.io/name: controller}
    spec:
      containers:
        - name: service
          args: [swe-events, controller, /etc/swe-events/services.toml, --set=controller.cluster=$(NAMESPACE)]
          env:
            - {name: NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
            - {name: SGLANG_ADMIN_API_KEY, valueFrom: {secretKeyRef: {name: engines, key: admin-key}}}
            - name: SWE_EVENTS_ENGINE_KEY
              valueFrom: {secretKeyRef: {name: engines, key: engine-key, optional: true}}
          ports: [{name: health, containerPort: 8700}]
          startupProbe: {httpGet: {path: /livez, port: health}, periodSeconds: 2, failureThreshold: 60}
          livenessProbe: {httpGet: {path: /livez, port: health}, timeoutSeconds: 5, failureThreshold: 12}
          readinessProbe: {httpGet: {path: /readyz, port: health}, timeoutSeconds: 5}
          resources:
            requests: {cpu: 250m, memory: 512Mi}
