"""The workspace in which an agent works: a copy of the task's starting files (its snapshot), in a sandbox.

    async with open_workspace(task, config) as workspace:
        result = await workspace.run("cat calc.py", timeout_s=30)
        diff, score = await grade_workspace(workspace, grader, commands_in_tool_calls)  # From grading.rewards.

Files and background processes last from one command to the next. Shell variables and the current folder do not.
HOME is /tmp, except in an image. A cancelled command is killed, and the workspace can still be used and graded.
A task without a repository gets an empty folder. `SandboxError` is an infrastructure failure, never the agent's doing.
`RunError` means that this machine cannot run such a task at all.
"""

import os
import re
import shlex
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import anyio
import anyio.to_thread

from swe_events import tasks
from swe_events.config import Config
from swe_events.config.task_settings import SandboxConfig
from swe_events.errors import RunError, one_line
from swe_events.events.repository import Files, Repository
from swe_events.events.task import Task
from swe_events.files import cache_folder
from swe_events.rollout.workspace.capacity import command_slot, workspace_slot
from swe_events.rollout.workspace.changes import LINK, Changes, UnusableChanges, as_changes
from swe_events.rollout.workspace.runtime import Access, Command, CommandResult, Runtime, WorkspaceSpec, open_runtime
from swe_events.rollout.workspace.snapshots import RepoSnapshot, snapshot_of
from swe_events.tasks.sandbox import SandboxError

MAX_COMMAND_BYTES = 120_000
_ERRORS = "/tmp/.harness-stderr"
_TEMPLATE = re.compile(r"\$\{([^}:]+)(?::-(.*))?\}")


class Workspace:
    """One episode's working directory, and the means to run sandboxed commands in it, one at a time."""

    def __init__(self, task: Task, config: Config, snapshot: RepoSnapshot, runtime: Runtime, access: Access) -> None:
        self.task = task
        self.config = config
        self.snapshot = snapshot
        self.runtime = runtime
        self.access = access
        self.repository = task.repository or Repository()
        self.commands: list[str] = []
        """Every command that `run` was given, in order. Grading scans them for cheating."""
        self._one_at_a_time = anyio.Lock()

    async def run(self, command: str, timeout_s: float = 60) -> CommandResult:
        """Run an agent's shell command."""
        self.commands.append(command)
        if "\0" in command or len(command.encode(errors="replace")) > MAX_COMMAND_BYTES:
            note = f"not run: a command has at most {MAX_COMMAND_BYTES:,} bytes, and no NUL"
            return CommandResult("", 126, 0, (note,))
        return await self.run_script(command.encode(errors="replace").decode(), timeout_s)

    async def run_program(
        self, arguments: Sequence[str], timeout_s: float, env: Mapping[str, str] | None = None
    ) -> CommandResult:
        """Run a harness (an external agent program). The end of its stderr is returned separately, as `errors`.

        Exit code 127 means there is no such program.
        """
        result = await self.run_script(f"exec {shlex.join(arguments)} 2>{_ERRORS}", timeout_s, env=env or {})
        stderr = await self.read(_ERRORS) or b""
        return replace(result, errors=stderr[-self.config.sandbox.output_bytes :].decode(errors="replace"))

    async def run_script(
        self, script: str, timeout_s: float, keep_bytes: int | None = None, **options: Any
    ) -> CommandResult:
        """Run a script of ours after the task's `setup`. Unlike `run`, this does not record it as the agent's command.

        `options` are the other fields of `Command`.
        """
        if self.repository.setup:
            script = f"{self.repository.setup}\n{script}"
        command = Command(script, timeout_s, keep_bytes or self.config.sandbox.output_bytes, **options)
        # Take the slot by the worker's config, as a task's own limits do not change what the machine has.
        async with self._one_at_a_time, command_slot(self.config.sandbox):
            return await self.runtime.exec(command)

    async def wait_until_healthy(self) -> str | None:
        """Repeat the task's health check until it passes, as Docker does. If it never does, say so."""
        check = self.repository.health_check
        counts_from = anyio.current_time() + (check.start_period_s if check else 0)
        failures = 0
        while check:
            counts = anyio.current_time() >= counts_from
            result = await self.run_script(check.command, check.timeout_s)
            if not result.exit_code:
                break
            failures += counts
            if failures >= check.retries:
                return f"the task's health check failed {failures} times: {result.text().strip()[-300:]}"
            await anyio.sleep(check.interval_s if counts else check.start_interval_s)
        return None

    async def mount(self, folder: str, files: Files) -> None:
        """Give later commands a writable folder at this absolute path, holding only these files."""
        await self.runtime.add_folder(folder)
        await self.runtime.write(as_changes(files), folder)

    async def read(self, path: str) -> bytes | None:
        """Read a regular file that a command wrote, by its path inside the sandbox. None if there is none."""
        try:
            entry = await self.runtime.read(path)
        except PermissionError:
            return None
        return entry.content if entry and entry.mode != LINK else None

    async def changes(self) -> Changes:
        """What differs from the snapshot. Raises `UnusableChanges` if that is too large or cannot be read."""
        async with self._one_at_a_time:
            try:
                return await self.runtime.changes()
            except UnusableChanges:
                if self.repository.in_image:  # The whole container is graded, so they would only have been shown.
                    return {}
                raise


@asynccontextmanager
async def open_workspace(task: Task, config: Config, access: Access | None = None) -> AsyncIterator[Workspace]:
    """Create an agent's workspace for the task, and delete it afterwards. First waits until the disk has room for it.

    `access` is what an external agent program needs. The task and the config decide about the network.
    """
    repository = task.repository or Repository()
    access = replace(access or Access(), network=repository.network and config.sandbox.agent_network)
    async with _open(task, config, access, repository.user, repository.in_image) as workspace:
        if repository.in_image:
            await workspace.runtime.write(as_changes(repository.files))
        outside = [path for path in repository.hidden if path.startswith("/")]
        for path in outside + (["/logs/agent", "/logs/artifacts", "/logs/verifier"] if repository.in_image else []):
            await workspace.runtime.add_folder(path)
        if problem := await workspace.wait_until_healthy():
            raise SandboxError(problem)
        yield workspace


@asynccontextmanager
async def open_for_grading(task: Task, config: Config, image: str | None = None) -> AsyncIterator[Workspace]:
    """Create a workspace for the task's tests, with its hidden files. It may start from a saved `image`."""
    assert task.repository
    verifier = task.repository.verifier
    task = task.model_copy(update={"repository": task.repository.model_copy(update={"hidden": []})})
    access = Access(network=verifier.network and config.sandbox.grading_network)
    assert task.repository
    async with _open(task, config, access, verifier.user, task.repository.in_image or verifier.in_image, image) as new:
        problem = await new.wait_until_healthy()
        if problem and not image:  # In a saved image, the agent may be the cause. The tests will tell.
            raise SandboxError(problem)
        yield new


@asynccontextmanager
async def _open(
    task: Task, config: Config, access: Access, user: str | None, is_in_image: bool, image: str | None = None
) -> AsyncIterator[Workspace]:
    repository = task.repository or Repository()
    for path in access.read_only:
        if not path.exists():
            raise RunError(f"the harness is to read {path}, which does not exist; check the path")
    async with workspace_slot(config.sandbox), AsyncExitStack() as stack:
        try:
            snapshot = await anyio.to_thread.run_sync(snapshot_of, task.repository, config, abandon_on_cancel=True)
            if image and snapshot.image:
                snapshot = replace(snapshot, image=snapshot.image._replace(id=image))
            spec = WorkspaceSpec(
                snapshot,
                repository.workdir,
                _with_limits(config.sandbox, repository),
                _paths_with_answers(config),
                access,
                user,
                is_in_image,
                repository.runs_entrypoint,
                repository.cpus,
                resolved(repository.env, config.sandbox.pass_env),
            )
            runtime = await stack.enter_async_context(open_runtime(spec))
        except OSError as error:
            raise SandboxError(f"cannot make a workspace: {one_line(error)}") from error
        yield Workspace(task, config, snapshot, runtime, access)


def resolved(variables: Mapping[str, str], allowed: Sequence[str]) -> dict[str, str]:
    """A task's variables, with each `${NAME}` or `${NAME:-default}` replaced. Only `allowed` names are looked up."""
    values = dict(variables)
    for key, value in variables.items():
        if template := _TEMPLATE.fullmatch(value):
            name, default = template.groups()
            found = os.environ.get(name, default) if name in allowed else default
            if found is None:
                raise SandboxError(f"the task needs the variable {name}; set it, and list it in sandbox.pass_env")
            values[key] = found
    return values


def _with_limits(config: SandboxConfig, repository: Repository) -> SandboxConfig:
    """The config, with the task's own limits. The worker reserves only `workspace_memory_mb` for a command."""
    memory_mb = repository.memory_mb or config.workspace_memory_mb
    if memory_mb > config.workspace_memory_mb:
        raise SandboxError(f"the task needs {memory_mb} MiB of memory; raise sandbox.workspace_memory_mb")
    limits = {"workspace_memory_mb": memory_mb, "workspace_disk_mb": repository.disk_mb or config.workspace_disk_mb}
    return config.model_copy(update=limits)


def _paths_with_answers(config: Config) -> list[Path]:
    """The paths to hide, as they hold solutions: the built-in tasks, the cache, the task files and the run's store."""
    files = [task_set.file for task_set in config.tasks.each_set() if task_set.file]
    return [Path(tasks.__file__).parent, cache_folder(), *files, Path(config.store.url)]
