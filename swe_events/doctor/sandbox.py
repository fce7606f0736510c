"""Check the sandboxes that this config's tasks need, by starting or querying each.

Code from a single model reply is graded in a process sandbox. A repository task or an external agent runs in a
workspace: a file tree isolated by bubblewrap, or by a container if the task needs one.
"""

import subprocess
import tempfile
from contextlib import suppress
from functools import partial
from pathlib import Path

import anyio

from swe_events.config import Config
from swe_events.config.task_settings import SandboxConfig, TasksConfig
from swe_events.doctor.blocking import in_thread
from swe_events.doctor.findings import Findings
from swe_events.events.repository import Repository
from swe_events.rollout.workspace.host import call, container_engine, installed
from swe_events.rollout.workspace.pods import kubectl
from swe_events.rollout.workspace.runtime import Command, WorkspaceSpec, open_runtime
from swe_events.rollout.workspace.snapshots import RepoSnapshot
from swe_events.tasks.sandbox import SandboxError, open_sandbox
from swe_events.tasks.splits import load_tasks

_USER_NAMESPACES_FIX = "allow user namespaces, which in a container takes the `workspaces` option of docs/deployment.md"


async def check_sandbox(config: Config, findings: Findings) -> None:
    """Check the sandbox that runs the model's code, and bubblewrap and the container engine if they are needed."""
    with findings.check("answers", "use Linux 6.2 or later with Landlock, or install bubblewrap") as check:
        if not any(tasks.runs_tests for tasks in config.tasks.each_set()):
            check.skip("tasks.reward scores the answers")
        else:
            async with open_sandbox(config.sandbox) as sandbox:
                check.ok(f"{sandbox.backend} keeps code from files, the network and new processes")
    repositories = await _repositories(config.tasks, findings.timeout_s)
    needs_container = [repository.needs_container for repository in repositories]
    if not all(needs_container) or (config.programs() and not repositories):
        with findings.check("workspaces", _USER_NAMESPACES_FIX) as check:
            installed("git")
            await _run_in_workspace(config.sandbox, findings.timeout_s)
            check.ok("git is installed, and bubblewrap runs a command")
    else:
        findings.skip("no task or harness needs bubblewrap", "workspaces")
    if any(needs_container) and config.sandbox.runtime == "kubernetes":
        with findings.check(
            "containers", "apply infra/kubernetes/workspace-pods.yaml, and set sandbox.kubectl"
        ) as check:
            for request in (["create", "pods"], ["create", "pods", "--subresource=exec"], ["delete", "pods"]):
                await in_thread(partial(call, [*kubectl(config.sandbox), "auth", "can-i", *request]))
            check.ok("this user may run pods; none was tried")
    elif any(needs_container):
        with findings.check("containers", "start the container engine, and let this user use it") as check:
            installed("git")
            engine = container_engine(config.sandbox)
            info = await anyio.run_process([engine, "info"], check=False, stdin=subprocess.DEVNULL)
            if info.returncode:
                raise SandboxError(f"{engine} info: {info.stderr.decode(errors='replace')[-200:]}")
            check.ok(f"{engine} answers; no image was tried")


async def _repositories(config: TasksConfig, timeout_s: float) -> list[Repository]:
    """The repositories of all tasks, or none if the tasks do not load in time."""
    with anyio.move_on_after(timeout_s), suppress(Exception):  # The `tasks` check reports any loading error.
        tasks = await in_thread(lambda: load_tasks(config))
        return [task.repository for task in tasks.train + tasks.held_out + tasks.unseen if task.repository]
    return []


async def _run_in_workspace(config: SandboxConfig, timeout_s: float) -> None:
    """Run a command in an empty workspace. Using a real task would leave a copy of its repository in the cache."""
    with tempfile.TemporaryDirectory(prefix="swe-events-doctor-") as empty:
        spec = WorkspaceSpec(RepoSnapshot(Path(empty), image=None), "/repo", config)
        async with open_runtime(spec) as runtime:
            result = await runtime.exec(Command("touch written", timeout_s, keep_bytes=1000))
            if not await runtime.stat("written"):
                raise SandboxError(f"a command in a workspace did not run: {result.text()}")
