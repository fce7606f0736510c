"""The sandbox for workers in a Kubernetes cluster: a pod for each workspace, whose commands go through kubectl."""

import shlex
import subprocess
from pathlib import Path

import anyio.to_thread

from swe_events.errors import RunError
from swe_events.rollout.workspace.pods import kubectl, pod_manifest, pod_state, start_pod
from swe_events.rollout.workspace.runtime import WorkspaceSpec
from swe_events.rollout.workspace.shell_runtime import ShellRuntime


class Pod(ShellRuntime):
    """A pod of the task's image. The kubelet enforces its limits, and a NetworkPolicy its lack of a network."""

    def __init__(self, spec: WorkspaceSpec) -> None:
        if spec.snapshot.image is None:
            raise RunError('a task without an image cannot run in a pod; set sandbox.runtime = "auto"')
        if spec.access.reachable or spec.access.read_only:
            raise RunError("a pod cannot run agent.command; use the built-in agent, or a harness that runs elsewhere")
        super().__init__(spec)
        self._image = spec.snapshot.image.id
        self._attached: subprocess.Popen[bytes] | None = None

    async def start(self) -> None:
        spec = self.spec
        manifest = pod_manifest(
            self.folder.name,
            self._image,
            spec.config,
            has_network=spec.access.network,
            user=spec.user,
            runs_entrypoint=spec.runs_entrypoint,
            cpus=spec.cpus,
            env=spec.env if spec.runs_entrypoint else {},
        )
        self._attached = await anyio.to_thread.run_sync(start_pod, spec.config, self.folder, manifest)
        if spec.is_in_image:
            await self.shell(f"mkdir -p {shlex.quote(spec.workdir)}")
        else:
            await self.upload_snapshot()

    def spawn(self, request: Path, user: str | None) -> int:
        """A pod has one user, who runs every command."""
        return self.spawn_through([*kubectl(self.spec.config), "exec", "--stdin", self.folder.name, "--"], request)

    async def is_running(self) -> bool:
        """A pod that was ended for its own use of memory or disk counts as running: the agent broke it, not we."""
        state = await anyio.to_thread.run_sync(pod_state, self.spec.config, self.folder.name)
        return state.startswith("Running") or "OOMKilled" in state or "exceeds the total limit" in state

    async def close(self) -> None:
        if self._attached:
            self._attached.kill()
            self._attached.communicate()
        await super().close()
