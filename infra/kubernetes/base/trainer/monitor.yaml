apiVersion: apps/v1
kind: Deployment
metadata:
  name: monitor
spec:
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/name: monitor}
  template:
    metadata:
      labels: {app.kubernetes.io/name: monitor}
    spec:
      containers:
        - name: service
          args: [swe-events, monitor, /etc/swe-events/services.toml]
          ports: [{name: http, containerPort: 8600}]
          startupProbe: {httpGet: {path: /healthz, port: http}, periodSeconds: 2, failureThreshold: 60}
          livenessProbe: {httpGet: {path: /healthz, port: http}, timeoutSeconds: 5, failureThreshold: 12}
          readinessProbe: {httpGet: {path: /healthz, port: http}, timeoutSeconds: 5}
          resources:
            requests: {cpu: 500m, memory: 1Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: monitor
  annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8600"}
spec:
  selector: {app.kubernetes.io/name: monitor}
  ports: [{name: http, port: 8600, targetPort: http}]
---
# The monitor shows tasks and answers, and its token travels over plain HTTP.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: monitor-from-prometheus
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: monitor}
  policyTypes: [Ingress]
  ingress:
    - from: [{namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: monitoring}}}]
      ports: [{port: http}]
