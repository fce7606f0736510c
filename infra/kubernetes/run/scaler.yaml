# KEDA cannot read run.toml, so this repeats what it needs.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: workers
spec:
  # Workers of all clusters share one group, and KEDA starts no more than there are partitions.
  maxReplicaCount: 6
  triggers:
    - type: kafka
      authenticationRef: {name: kafka}
      metadata:
        bootstrapServers: kafka.example.com:9093
        tls: enable
        sasl: scram_sha512
        topic: nightly.tasks
        consumerGroup: nightly.rollout
        offsetResetPolicy: earliest
        # Every cluster sees the whole lag, so this is rollout.concurrent_groups times the number of clusters.
        lagThreshold: "64"
