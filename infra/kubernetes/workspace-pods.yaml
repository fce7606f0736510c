# For sandbox.runtime = "kubernetes": a namespace for the episodes' pods, and the workers' right to run them.
# Name your workers' service account below. The cluster's network plugin must enforce NetworkPolicy.
apiVersion: v1
kind: Namespace
metadata:
  name: swe-events-workspaces
  labels: {pod-security.kubernetes.io/enforce: baseline}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: offline, namespace: swe-events-workspaces}
spec:
  podSelector: {}
  policyTypes: [Ingress, Egress]
---
# For tasks that may use the network. Narrow it to your package mirrors.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: online, namespace: swe-events-workspaces}
spec:
  podSelector:
    matchLabels: {swe-events/workspace: online}
  policyTypes: [Egress]
  egress:
    - to: [{ipBlock: {cidr: 0.0.0.0/0, except: [10.0.0.0/8, 172.16.0.0/12, 192.168.0.0/16, 169.254.0.0/16]}}]
    - ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: workers, namespace: swe-events-workspaces}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [create, get, list, watch, delete]}
  - {apiGroups: [""], resources: [pods/exec, pods/attach], verbs: [create, get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: workers, namespace: swe-events-workspaces}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: workers}
subjects:
  - {kind: ServiceAccount, name: workers, namespace: swe-events-east}
