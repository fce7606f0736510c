"""The sandbox for tasks with a container image: Podman or Docker."""

import os
import resource
import shlex
import time
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import anyio.to_thread
import orjson

from swe_events.errors import RunError
from swe_events.rollout.workspace.environments import own_python
from swe_events.rollout.workspace.host import call, container_engine
from swe_events.rollout.workspace.local_runtime import LocalRuntime, Mounts
from swe_events.rollout.workspace.rlimits import within_hard_limit
from swe_events.rollout.workspace.runtime import Command, WorkspaceSpec
from swe_events.rollout.workspace.shell_runtime import ShellRuntime
from swe_events.tasks.sandbox import SandboxError

_ULIMITS = (("nofile", resource.RLIMIT_NOFILE, 1 << 20), ("nproc", resource.RLIMIT_NPROC, 1 << 15))
"""Each ulimit's name, its `resource` constant, and the value to set unless our own hard limit is lower."""
_ROOT = ("", "0", "0:0", "root", "root:root")
_FIRST_DISK_CHECK_S = 5


class _Abilities(NamedTuple):
    """What an engine can do on this machine."""

    limits: frozenset[str]
    """The cgroup controllers that it has. Rootless Podman has none under cgroups v1, and often no `cpu` under v2."""
    mounts_overlays: bool


class Container(LocalRuntime):
    """One container of the task's image, which is writable, and has the image's user, HOME and variables."""

    own_processes = 2

    def __init__(self, spec: WorkspaceSpec) -> None:
        if spec.snapshot.image is None:
            raise RunError('a task without an image cannot run in a container; set sandbox.runtime = "auto"')
        self._engine = container_engine(spec.config)
        super().__init__(spec)
        self._image = spec.snapshot.image
        self._user = spec.user or self._image.user
        self._is_podman = Path(self._engine).name == "podman"
        self._mounts_snapshot = False
        # On a network of its own, a container cannot reach the worker's loopback either.
        shares_network = spec.access.network and spec.config.container_network == "host"
        self.forwards_ports = bool(spec.access.reachable) and not shares_network
        self.disk_check_due = time.monotonic() + _FIRST_DISK_CHECK_S

    async def start(self) -> None:
        at_once = ["--time=0"] if self._is_podman else []
        self.folder.at_removal([self._engine, "rm", "--force", "--volumes", *at_once, self.folder.name])
        await super().start()
        if self.spec.is_in_image:
            await self.shell(f"mkdir -p {shlex.quote(self.spec.workdir)}", as_root=True)
        elif not self._mounts_snapshot:
            await self.upload_snapshot()
        if self.spec.runs_entrypoint and self._image.entrypoint:
            entrypoint = shlex.join([*self._image.entrypoint, "sh", "-c", "sleep infinity"])
            script = f'cd "$IMAGE_WORKDIR"; setsid setsid {entrypoint} >/dev/null 2>&1; sleep 0.2'
            await self.exec(Command(script, 60, 1000, user=self._image.user or "0"))

    async def launch(self, read_only: Mounts) -> list[str]:
        config = self.spec.config
        abilities = await anyio.to_thread.run_sync(_abilities, self._engine)
        line = [self._engine, "run", "--rm", "--detach", f"--name={self.folder.name}", "--label=swe-events"]
        line += ["--pull=never", "--log-driver=none", "--no-healthcheck"]
        line += ["--security-opt=no-new-privileges", "--security-opt=label=disable"]
        # Make our shell process 1 of a private PID namespace. Docker makes the namespace private by itself.
        line += ["--init=false", *(["--pid=private"] if self._is_podman else [])]
        line.append(f"--user={self._user or 0}")
        limits = {
            "memory": f"--memory={config.workspace_memory_mb}m",
            "pids": f"--pids-limit={config.workspace_processes}",
            "cpu": self.spec.cpus and f"--cpus={min(self.spec.cpus, os.cpu_count() or 1)}",
        }
        line += [option for controller, option in limits.items() if option and controller in abilities.limits]
        # Set the ulimits explicitly: if Podman's defaults exceed our own hard limits, no container starts.
        for label, kind, enough in _ULIMITS:
            line.append(f"--ulimit={label}={within_hard_limit(kind, enough)}")
        line.append(f"--network={config.container_network if self.spec.access.network else 'none'}")
        if self.forwards_ports:
            line.append("--cap-add=NET_ADMIN")
        # The snapshot's files are root's in the container, so any other user gets a copy.
        self._mounts_snapshot = abilities.mounts_overlays and self._user in _ROOT and not self.spec.is_in_image
        if self._mounts_snapshot:
            changes, scratch = self.overlay()
            options = f"O,upperdir={changes},workdir={scratch}"
            line.append(f"--volume={self.spec.snapshot.folder}:{self.spec.workdir}:{options}")
            if os.getuid():  # Files that other users of the container own can be removed only in its user namespace.
                self.folder.if_files_remain([self._engine, "unshare", "rm", "-rf", str(changes.parent)])
        for inside, outside in [*read_only.items(), *self.covers(read_only)]:
            line.append(f"--volume={outside}:{inside}:ro")
        return [*line, "--entrypoint=", self._image.id]

    def spawn(self, request: Path, user: str | None) -> int:
        if self._is_own(user):
            return super().spawn(request, user)
        client = [self._engine, "exec", "--interactive", f"--user={user}", self.folder.name]
        return self.spawn_through(client, request)

    async def kill(self, session: int, user: str | None) -> None:
        await (super().kill(session, user) if self._is_own(user) else ShellRuntime.kill(self, session, user))

    async def save_image(self) -> str:
        name = f"localhost/swe-events-saved:{self.folder.name}"
        self.folder.at_removal([self._engine, "rmi", "--force", name])
        await anyio.to_thread.run_sync(call, [self._engine, "commit", self.folder.name, name])
        return name

    async def root_pid(self) -> int:
        return await anyio.to_thread.run_sync(self._inspect, "{{.State.Pid}}")

    def other_disk_bytes(self) -> int:
        return self._inspect("{{.SizeRw}}", "--size")

    def python(self) -> str:
        """The worker's Python if it can be mounted in the container (one in /usr cannot), else the image's Python."""
        return super().python() if own_python() else "python3"

    def _is_own(self, user: str | None) -> bool:
        """Whether process 1 runs as this user."""
        return user in (None, self._user) or (user in _ROOT and self._user in _ROOT)

    def _inspect(self, template: str, *options: str) -> int:
        """A number about the container. 0 if it is gone, which the next command will report."""
        with suppress(SandboxError, ValueError):
            return int(call([self._engine, "container", "inspect", *options, f"--format={template}", self.folder.name]))
        return 0


@cache
def _abilities(engine: str) -> _Abilities:
    if Path(engine).name != "podman":
        return _Abilities(frozenset({"memory", "pids", "cpu"}), mounts_overlays=False)
    info = orjson.loads(call([engine, "info", "--format=json"]))
    limits = frozenset(info["host"].get("cgroupControllers") or ())
    return _Abilities(limits, mounts_overlays=info["store"]["graphDriverName"] == "overlay")
