"""The base of all built-in runtimes. A subclass starts a sandbox and processes in it, and shell scripts do the rest."""

import itertools
import os
import shlex
import shutil
import subprocess
import time
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path

import anyio
import anyio.to_thread

from swe_events.rollout.workspace.changes import MAX_CHANGED_BYTES
from swe_events.rollout.workspace.commands import RUNNER, STOPPED, Drains, SandboxProcess, kill_session
from swe_events.rollout.workspace.folders import WorkspaceFolder
from swe_events.rollout.workspace.host import GIT_ENVIRONMENT, call, complaint
from swe_events.rollout.workspace.runtime import MAX_OUTPUT_BYTES, Command, CommandResult, WorkspaceSpec
from swe_events.rollout.workspace.sandbox_files import SandboxFiles, emptied
from swe_events.rollout.workspace.usage import MAX_FILES
from swe_events.tasks.sandbox import SandboxError

ENVIRONMENT = {
    **{"LANG": "C.UTF-8", "TERM": "dumb", "PAGER": "cat"},
    **{"PYTHONHASHSEED": "0", "PYTHONDONTWRITEBYTECODE": "1"},
    **{key: value for key, value in GIT_ENVIRONMENT.items() if key.endswith(("_NAME", "_EMAIL"))},
}
"""Variables for every command, unless the image sets them, or is used as it is."""
_WITHOUT_NETWORK = {"PIP_RETRIES": "0"}
"""Most SWE-bench scripts run pip, which would try for half a minute."""
_START_TIMEOUT_S = 120
_OWN_SCRIPT_TIMEOUT_S = 900
_MAX_OWN_OUTPUT_BYTES = 2 * MAX_CHANGED_BYTES
_FIND_ANOTHER_SESSION = (
    'for p in /proc/[0-9]*; do read -r s <$p/stat && set -- ${s##*") "} && '
    "[ $1 != Z ] && [ $4 -gt 1 ] && [ $4 != $$ ] && exit 0; done; exit 1"
)
_RUN_STDIN = """shell=sh; command -v bash >/dev/null && shell=bash; exec $shell -c 'eval "$(cat)" </dev/null'"""


class ShellRuntime(SandboxFiles):
    """A `Runtime` whose sandbox lives until it is closed."""

    def __init__(self, spec: WorkspaceSpec) -> None:
        self.spec = spec
        self.folder = WorkspaceFolder()
        self.requests = self.folder.path / "control"
        """Where each request is written, in a folder of its own."""
        self.requests.mkdir()
        self.requests.chmod(0o755)
        self._numbers = itertools.count()
        self._drains = Drains()
        self._clients: list[subprocess.Popen[bytes]] = []
        self._has_run_commands = False

    @abstractmethod
    async def start(self) -> None:
        """Start the sandbox, with the snapshot in its working directory."""

    @abstractmethod
    def spawn(self, request: Path, user: str | None) -> int:
        """Start `sh -c RUNNER` in the sandbox, with this file as its stdin. Returns the pipe of its output."""

    @abstractmethod
    async def is_running(self) -> bool:
        """Whether the sandbox still runs. Nothing inside it can end it."""

    async def kill(self, session: int, user: str | None) -> None:
        """Kill one command's processes."""
        await self._run(SandboxProcess(kill_session(session), 1000), b"", _START_TIMEOUT_S, user, is_killable=False)

    async def exec(self, command: Command) -> CommandResult:
        ours = {} if self.spec.is_in_image else ENVIRONMENT
        if not self.spec.access.network:
            ours = ours | _WITHOUT_NETWORK
        defaults = "".join(f'[ "${{{key}-}}" ] || export {key}={value}\n' for key, value in ours.items())
        enter = f'export IMAGE_WORKDIR="$PWD"; cd {shlex.quote(self.spec.workdir)}\n'
        process = SandboxProcess(
            defaults + exports({**self.spec.env, **command.env}) + enter + _RUN_STDIN, command.keep_bytes
        )
        started_at = time.monotonic()
        limit = await self._run(process, command.script.encode(), command.timeout_s, command.user, MAX_OUTPUT_BYTES)
        self._has_run_commands = True
        text, notes = process.output.as_text()
        limit = limit or self.exceeded_limit()
        if limit:
            notes.append(f"the command was stopped: it {self.excess(limit, command.timeout_s)}")
        elif process.exit_code is None:
            notes.append("the command broke its sandbox" if process.session else "an earlier command broke the sandbox")
        exit_code = STOPPED if limit or process.exit_code is None else process.exit_code
        return CommandResult(text, exit_code, time.monotonic() - started_at, tuple(notes), limit)

    async def shell(self, script: str, given: bytes | Path = b"", *, as_root: bool = False) -> tuple[int, bytes]:
        process = SandboxProcess(f"exec 2>/dev/null\n{script}", _MAX_OWN_OUTPUT_BYTES)
        await self._run(process, given, _OWN_SCRIPT_TIMEOUT_S, "0" if as_root else None, _MAX_OWN_OUTPUT_BYTES)
        return STOPPED if process.exit_code is None else process.exit_code, process.output.as_bytes()

    async def has_processes(self) -> bool:
        code, _ = await self.shell(_FIND_ANOTHER_SESSION)
        return code == 0

    async def save_image(self) -> str | None:
        return None

    async def close(self) -> None:
        self._drains.close()
        await anyio.to_thread.run_sync(self.folder.remove)
        for client in self._clients:
            client.kill()
            client.wait()

    def exceeded_limit(self) -> str | None:
        """The limit for which this runtime has stopped all processes, since it was last asked."""
        return None

    def excess(self, limit: str, timeout_s: float = 0) -> str:
        """What a process did to exceed a limit, in words for the agent."""
        config = self.spec.config
        return {
            "time": f"ran for over {timeout_s:g} s",
            "output": f"printed over {MAX_OUTPUT_BYTES >> 20} MiB",
            "memory": f"used over {config.workspace_memory_mb} MiB of memory",
            "processes": f"started over {config.workspace_processes} processes",
            "disk": f"filled the disk ({config.workspace_disk_mb} MiB, or {MAX_FILES:,} files)",
        }[limit]

    def spawn_through(self, client: Sequence[str], request: Path) -> int:
        """`spawn` by a program, such as `podman exec`, that runs its further arguments in the sandbox."""
        self._clients = [earlier for earlier in self._clients if earlier.poll() is None]
        pipe, output = os.pipe()
        os.set_blocking(pipe, False)
        with request.open("rb") as given, os.fdopen(output, "wb") as printed:
            arguments = [*client, "sh", "-c", RUNNER]
            started = subprocess.Popen(arguments, stdin=given, stdout=printed, stderr=printed, start_new_session=True)
        self._clients.append(started)
        return pipe

    async def upload_snapshot(self) -> None:
        """Replace the working directory with a copy of the snapshot, which belongs to the commands' user."""
        workdir = shlex.quote(self.spec.workdir)
        archive = self.folder.path / "snapshot.tar"
        await anyio.to_thread.run_sync(call, ["tar", "-cf", str(archive), "-C", str(self.spec.snapshot.folder), "."])
        _, owner = await self.shell("stat -L -c %u:%g /proc/self")
        give_away = f"chown {shlex.quote(owner.decode().strip())} {workdir}"
        await self.shell(f"{emptied(self.spec.workdir)} && {give_away}", as_root=True)
        code, printed = await self.shell(f"exec 2>&1; cd {workdir} && tar -xopf - ./", archive)
        archive.unlink()
        # tar also fails if it cannot set the times of a mount point.
        if code and not await self.list_folder("."):
            raise SandboxError(f"cannot copy the snapshot into the sandbox: {complaint(printed)}")

    async def _run(
        self,
        process: SandboxProcess,
        given: bytes | Path,
        timeout_s: float,
        user: str | None,
        max_bytes: int = MAX_OUTPUT_BYTES,
        *,
        is_killable: bool = True,
    ) -> str | None:
        """Run a request to its end. Returns `time` or `output` if it was stopped for that limit."""
        request = self.requests / str(next(self._numbers)) / "request"
        await _write_request(request, process.request, given)
        pipe = self.spawn(request, user)
        try:
            with anyio.move_on_after(_START_TIMEOUT_S, shield=True):  # Only a process that has started can be killed.
                await process.wait_for_start(pipe)
            shutil.rmtree(request.parent)
            with anyio.move_on_after(timeout_s) as clock:
                if process.session:
                    await process.follow(pipe, max_bytes)
        finally:
            self._drains.add(pipe)
            if is_killable and process.session and process.exit_code is None:
                with anyio.CancelScope(shield=True):
                    await self.kill(process.session, user)
        if process.exit_code is not None:
            return None
        if not (process.session or self._has_run_commands):
            raise SandboxError(f"the sandbox did not start: {complaint(process.unread)}")
        if not await self.is_running():
            raise SandboxError("the sandbox was killed from outside")
        if clock.cancelled_caught:
            return "time"
        return "output" if process.output.size > max_bytes else None


def exports(variables: Mapping[str, str]) -> str:
    """Shell code that sets these variables."""
    return "".join(f"export {shlex.quote(f'{key}={value}')}\n" for key, value in variables.items())


async def _write_request(path: Path, line: bytes, given: bytes | Path) -> None:
    path.parent.mkdir()
    path.parent.chmod(0o755)
    path.write_bytes(line + given if isinstance(given, bytes) else line)
    path.chmod(0o644)
    if isinstance(given, Path):
        await anyio.to_thread.run_sync(call, ["sh", "-c", 'cat "$0" >> "$1"', str(given), str(path)])
