# `kubectl logs job/doctor` says what to fix. It tries again while the rest starts.
apiVersion: batch/v1
kind: Job
metadata:
  name: doctor
spec:
  backoffLimit: 8
  ttlSecondsAfterFinished: 3600
  template:
    metadata:
      labels: {app.kubernetes.io/name: doctor}
    spec:
      restartPolicy: Never
      containers:
        - name: service
          args: [swe-events, doctor, /etc/swe-events/services.toml, "--only=broker,store,engines,sandbox"]
          env:
            - {name: SGLANG_ADMIN_API_KEY, valueFrom: {secretKeyRef: {name: engines, key: admin-key}}}
            - name: SWE_EVENTS_ENGINE_KEY
              valueFrom: {secretKeyRef: {name: engines, key: engine-key, optional: true}}
          resources:
            requests: {cpu: 500m, memory: 1Gi}
