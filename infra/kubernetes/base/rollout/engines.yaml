# Each pod is an SGLang server and the node that stages its weights. If one goes, workers go on at the others.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: engines
spec:
  replicas: 1
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}  # There may be no spare GPU.
  progressDeadlineSeconds: 3600
  selector:
    matchLabels: {app.kubernetes.io/name: engines}
  template:
    metadata:
      labels: {app.kubernetes.io/name: engines}
    spec:
      tolerations: [{key: nvidia.com/gpu, operator: Exists}]
      initContainers:
        # The server starts on the run's own weights, so this cluster needs neither the model's name nor a hub.
        - name: weights
          image: swe-events
          args:
            - sh
            - -c
            - >-
              until test -d /models/start || swe-events weights export /etc/swe-events/services.toml -o /models/start;
              do sleep 10; done
          envFrom:
            - secretRef: {name: store, optional: true}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/swe-events, readOnly: true}
            - {name: home, mountPath: /home/swe-events}
            - {name: tmp, mountPath: /tmp}
            - {name: models, mountPath: /models}
      containers:
        - name: service
          args:
            - sh
            - -c
            # A node that was killed has left its copy of the model. `status` tells engines apart by their address.
            - >-
              rm -rf /staging/swe-events-*;
              exec swe-events node /etc/swe-events/services.toml '--set=engine.urls=["http://$(POD_IP):30000"]'
          env:
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            - {name: SGLANG_ADMIN_API_KEY, valueFrom: {secretKeyRef: {name: engines, key: admin-key}}}
            - name: SWE_EVENTS_ENGINE_KEY
              valueFrom: {secretKeyRef: {name: engines, key: engine-key, optional: true}}
          ports: [{name: health, containerPort: 8700}, {name: node, containerPort: 30100}]
          startupProbe: {httpGet: {path: /livez, port: health}, periodSeconds: 2, failureThreshold: 60}
          livenessProbe: {httpGet: {path: /livez, port: health}, timeoutSeconds: 5, failureThreshold: 12}
          readinessProbe: {httpGet: {path: /readyz, port: health}, timeoutSeconds: 5}
          resources:
            requests: {cpu: 8, memory: 128Gi}
          volumeMounts:
            - {name: staging, mountPath: /staging}
        - name: engine
          image: swe-events-sglang
          args:
            # SGLang takes the key for sampling only as a flag. If the secret has none, it is empty, and sampling is open.
            - sh
            - -c
            - exec "$0" "$@" --api-key="$SWE_EVENTS_ENGINE_KEY"
            - python3
            - -m
            - sglang.launch_server
            - --model-path=/models/start
            - --host=0.0.0.0
            - --port=30000
            - --dtype=bfloat16
            - --tp-size=2
            - --context-length=16384
            # These two are for a mixture of experts.
            - --enable-return-routed-experts
            - --disable-shared-experts-fusion
          env:
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            - {name: SGLANG_ADMIN_API_KEY, valueFrom: {secretKeyRef: {name: engines, key: admin-key}}}
            - name: SWE_EVENTS_ENGINE_KEY
              valueFrom: {secretKeyRef: {name: engines, key: engine-key, optional: true}}
          ports: [{name: engine, containerPort: 30000}]
          # Not /ready or /health: both fail in a pause, and a pod that left the Service would never be told to go on.
          # Not httpGet, which cannot send a secret.
          startupProbe:
            exec:
              command: [sh, -c, 'curl -fsS -H "Authorization: Bearer $SWE_EVENTS_ENGINE_KEY" "$POD_IP:30000/model_info"']
            timeoutSeconds: 5
            failureThreshold: 360
          livenessProbe:
            exec:
              command: [sh, -c, 'curl -fsS -H "Authorization: Bearer $SWE_EVENTS_ENGINE_KEY" "$POD_IP:30000/model_info"']
            timeoutSeconds: 10
            failureThreshold: 12
          resources:
            requests: {cpu: 8, memory: 32Gi}
            limits: {nvidia.com/gpu: 2}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: home, mountPath: /home/swe-events}
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
            - {name: models, mountPath: /models, readOnly: true}
            - {name: staging, mountPath: /staging, readOnly: true}
      volumes:
        - {name: models, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory}}
        - {name: staging, emptyDir: {medium: Memory}}
---
# Its name has an address for each pod, which is how workers find engines and the controller finds nodes.
apiVersion: v1
kind: Service
metadata:
  name: engines
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: engines}
  ports:
    - {name: engine, port: 30000}
    - {name: node, port: 30100}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: engines
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: engines}
