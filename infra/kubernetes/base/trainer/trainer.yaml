# A Job, since the trainer exits after the last step. It has one pod for each machine.
apiVersion: batch/v1
kind: Job
metadata:
  name: trainer
spec:
  completionMode: Indexed
  # For more machines, raise these two and PET_NNODES.
  completions: 1
  parallelism: 1
  backoffLimit: 100
  # A pod that is leaving writes its checkpoint before the next one starts.
  podReplacementPolicy: Failed
  template:
    metadata:
      labels: {app.kubernetes.io/name: trainer}
    spec:
      subdomain: trainer
      # A container that restarts in its pod finds its local checkpoint.
      restartPolicy: OnFailure
      # To finish the step and write a checkpoint. It must exceed torchrun's --shutdown-timeout.
      terminationGracePeriodSeconds: 930
      tolerations: [{key: nvidia.com/gpu, operator: Exists}]
      containers:
        - name: service
          args:
            - torchrun
            - --master-addr=trainer-0.trainer
            - --master-port=29400
            - --shutdown-timeout=900
            - --no-python
            - swe-events
            - trainer
            - /etc/swe-events/services.toml
          env:
            # torchrun reads PET_X as --x.
            - {name: PET_NNODES, value: "1"}
            - {name: PET_NPROC_PER_NODE, value: gpu}
            - name: PET_NODE_RANK
              valueFrom: {fieldRef: {fieldPath: "metadata.annotations['batch.kubernetes.io/job-completion-index']"}}
            - {name: HF_TOKEN, valueFrom: {secretKeyRef: {name: hub, key: token, optional: true}}}
          ports: [{name: health, containerPort: 8700}]
          # The port opens once every machine has arrived.
          startupProbe: {httpGet: {path: /livez, port: health}, failureThreshold: 180}
          livenessProbe: {httpGet: {path: /livez, port: health}, timeoutSeconds: 5, failureThreshold: 60}
          readinessProbe: {httpGet: {path: /readyz, port: health}, timeoutSeconds: 5}
          resources:
            requests: {cpu: 32, memory: 640Gi}
            limits: {nvidia.com/gpu: 8}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: shm, emptyDir: {medium: Memory}}
---
apiVersion: v1
kind: Service
metadata:
  name: trainer
spec:
  clusterIP: None
  # Ranks must find each other before any of them is ready.
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: trainer}
  ports: [{name: rendezvous, port: 29400}]
