apiVersion: apps/v1
kind: Deployment
metadata:
  name: any
spec:
  template:
    spec:
      serviceAccountName: swe-events
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: service
          image: swe-events
          envFrom:
            - secretRef: {name: store, optional: true}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/swe-events, readOnly: true}
            - {name: kafka, mountPath: /etc/swe-events-kafka, readOnly: true}
            - {name: home, mountPath: /home/swe-events}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: config, configMap: {name: config}}
        - {name: kafka, secret: {secretName: kafka, optional: true, defaultMode: 0440}}
        - {name: home, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
