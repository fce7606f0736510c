"""Start a pod of a task's image, by kubectl. The pod ends when its worker does."""

import io
import subprocess
import tarfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import orjson

from swe_events.config.task_settings import SandboxConfig
from swe_events.errors import one_line
from swe_events.events.repository import Repository
from swe_events.rollout.workspace.folders import WorkspaceFolder
from swe_events.rollout.workspace.host import ProgramFailed, call, installed
from swe_events.rollout.workspace.images import Image, qualified
from swe_events.tasks.sandbox import SandboxError

LABEL = "swe-events/workspace"
"""Its value is `offline` or `online`. A NetworkPolicy must cut off the pods with the first."""
_START_TIMEOUT_S = 900
_MAX_LIFE_S = 24 * 3600
_UNTIL_STDIN_CLOSES = ["sh", "-c", "until (while read -r line; do :; done; exit 0); do :; done"]
_SCRATCH_FOLDERS = ("logs", "tests", "solution")


def kubectl(config: SandboxConfig) -> list[str]:
    return [installed(config.kubectl[0]), *config.kubectl[1:]]


def pod_manifest(
    name: str,
    image: str,
    config: SandboxConfig,
    *,
    has_network: bool = False,
    user: str | None = None,
    runs_entrypoint: bool = False,
    cpus: float | None = None,
    env: Mapping[str, str] = {},
) -> dict[str, Any]:
    """A pod that waits until the one connection to its stdin closes."""
    if user not in (None, "root") and not str(user).isdecimal():
        raise SandboxError(f'a pod takes its user by number, not as "{user}"; change the task')
    limits = {"memory": f"{config.workspace_memory_mb}Mi", "ephemeral-storage": f"{config.workspace_disk_mb}Mi"}
    container = {
        "name": "workspace",
        "image": image,
        "imagePullPolicy": "IfNotPresent",
        "args" if runs_entrypoint else "command": _UNTIL_STDIN_CLOSES,
        "stdin": True,
        "stdinOnce": True,
        "env": [{"name": key, "value": value} for key, value in env.items()],
        "resources": {"limits": limits | ({"cpu": str(cpus)} if cpus else {})},
        "securityContext": {"allowPrivilegeEscalation": False, "seccompProfile": {"type": "RuntimeDefault"}}
        | ({"runAsUser": int(user.replace("root", "0"))} if user else {}),
        # No command can become root to make these folders.
        "volumeMounts": [{"name": folder, "mountPath": f"/{folder}"} for folder in _SCRATCH_FOLDERS],
    }
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "labels": {LABEL: "online" if has_network else "offline"}},
        "spec": {
            "restartPolicy": "Never",
            "activeDeadlineSeconds": _MAX_LIFE_S,
            "terminationGracePeriodSeconds": 0,
            "automountServiceAccountToken": False,
            "enableServiceLinks": False,
            "containers": [container],
            "volumes": [{"name": folder, "emptyDir": {}} for folder in _SCRATCH_FOLDERS],
        },
    }


def start_pod(config: SandboxConfig, folder: WorkspaceFolder, manifest: dict[str, Any]) -> subprocess.Popen[bytes]:
    """Create the pod, which is deleted with `folder`, and wait for it. Returns the process that holds its stdin."""
    client = kubectl(config)
    folder.at_removal([*client, "delete", "pod", folder.name, "--ignore-not-found", "--wait=false"])
    call([*client, "create", "--filename=-"], given=orjson.dumps(manifest), name="kubectl create")
    try:
        call([*client, "wait", "--for=condition=Ready", f"--timeout={_START_TIMEOUT_S}s", f"pod/{folder.name}"])
    except ProgramFailed as error:
        raise SandboxError(f"the pod did not start: {pod_state(config, folder.name)}") from error
    attach = [*client, "attach", "--stdin", "--quiet", folder.name]
    return subprocess.Popen(attach, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def pod_state(config: SandboxConfig, name: str) -> str:
    """The pod's phase, and any reasons for it, as words. Empty if there is no such pod, or it is being deleted."""
    found = call([*kubectl(config), "get", "pod", name, "--ignore-not-found", "--output=json"], name="kubectl get")
    pod = orjson.loads(found or b"{}")
    if not pod or pod["metadata"].get("deletionTimestamp"):
        return ""
    status = pod["status"]
    states = [state for container in status.get("containerStatuses", ()) for state in container["state"].values()]
    reasons = [part.get(key) for part in (status, *states, *status["conditions"]) for key in ("reason", "message")]
    return " ".join([status["phase"], *filter(None, reasons)])


def remove_ended_pods(config: SandboxConfig) -> None:
    """Delete the pods that dead workers left, on whichever machine those ran."""
    ended = ["--selector", LABEL, "--field-selector=status.phase=Succeeded"]
    with suppress(SandboxError):
        call([*kubectl(config), "delete", "pods", *ended, "--wait=false"])


class PodImages:
    """The images of a cluster, whose nodes pull and evict them by themselves. Every method blocks."""

    def __init__(self, config: SandboxConfig) -> None:
        self._config = config

    def fetch(self, repository: Repository) -> Image:
        if not repository.image:
            raise SandboxError("a pod cannot build a task's Dockerfile; push the image, and name it in the task")
        return Image(qualified(repository.image))

    def copy_out(self, image: Image, workdir: str, folder: Path) -> None:
        """Copy the image's `workdir` into `folder`. Copies nothing if the image has no such folder."""
        scratch = WorkspaceFolder()
        try:
            with start_pod(self._config, scratch, pod_manifest(scratch.name, image.id, self._config)):
                script = ["sh", "-c", 'cd "$0" 2>/dev/null || exit 0; tar -cf - .', workdir]
                archive = call([*kubectl(self._config), "exec", scratch.name, "--", *script], name="kubectl exec")
            if archive:
                with tarfile.open(fileobj=io.BytesIO(archive), mode="r:") as files:
                    files.extractall(folder, filter=_as_ours)
        except tarfile.TarError as error:
            raise SandboxError(f"cannot copy {workdir} out of {image.id}: {one_line(error)}") from error
        finally:
            scratch.remove()


def _as_ours(member: tarfile.TarInfo, folder: str) -> tarfile.TarInfo | None:
    """tarfile's `data` filter, except that a symbolic link may point anywhere, as a virtual environment's do."""
    return (tarfile.tar_filter if member.issym() else tarfile.data_filter)(member, folder)
