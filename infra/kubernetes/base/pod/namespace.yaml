apiVersion: v1
kind: Namespace
metadata:
  name: swe-events
  labels:
    pod-security.kubernetes.io/enforce: restricted
---
# Annotate it to reach the store with a cloud's workload identity instead of keys.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: swe-events
automountServiceAccountToken: false
---
# Engines, nodes and ranks speak without TLS, and sampling needs no key.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: only-from-this-namespace
spec:
  podSelector: {}
  policyTypes: [Ingress]
  ingress:
    - from: [{podSelector: {}}]
