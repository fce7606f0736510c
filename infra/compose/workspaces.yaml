# For repository tasks and harnesses. Add it with `-f compose.yaml -f workspaces.yaml`.
# bubblewrap makes namespaces and mounts a /proc, which Docker's default profiles forbid.
services:
  rollout: &nesting
    security_opt: [seccomp=unconfined, apparmor=unconfined, systempaths=unconfined]
  doctor: *nesting
