apiVersion: apps/v1
kind: Deployment
metadata:
  name: feeder
spec:
  replicas: 1
  strategy: {type: Recreate}  # Never two at once.
  selector:
    matchLabels: {app.kubernetes.io/name: feeder}
  template:
    metadata:
      labels: {app.kubernetes.io/name: feeder}
    spec:
      containers:
        - name: service
          args: [swe-events, feeder, /etc/swe-events/services.toml]
          ports: [{name: health, containerPort: 8700}]
          startupProbe: {httpGet: {path: /livez, port: health}, periodSeconds: 2, failureThreshold: 60}
          livenessProbe: {httpGet: {path: /livez, port: health}, timeoutSeconds: 5, failureThreshold: 12}
          readinessProbe: {httpGet: {path: /readyz, port: health}, timeoutSeconds: 5}
          resources:
            requests: {cpu: 500m, memory: 1Gi}
