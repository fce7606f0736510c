"""The base of runtimes whose sandbox runs on the worker's own machine: bubblewrap and containers.

The sandbox's first process is a shell, which starts commands at the worker's request. They talk over named pipes in a
shared folder, which takes a millisecond where `podman exec` takes a hundred.
"""

import asyncio
import os
import select
import shlex
import shutil
import signal
import subprocess
import time
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import anyio
import anyio.to_thread

from swe_events.rollout.workspace.commands import RUNNER, kill_session
from swe_events.rollout.workspace.environments import base_pythons, own_python
from swe_events.rollout.workspace.folders import CONTROL
from swe_events.rollout.workspace.host import complaint
from swe_events.rollout.workspace.port_forwarding import PortForwarder
from swe_events.rollout.workspace.runtime import Command, CommandResult, WorkspaceSpec
from swe_events.rollout.workspace.shell_runtime import ShellRuntime
from swe_events.rollout.workspace.usage import folders_exceed, process_usage
from swe_events.tasks.sandbox import SandboxError
from swe_events.tasks.sandbox.pool import PYTHON

Mounts = dict[str, Path]
"""A path on the worker for each path inside the sandbox."""

_LAUNCH_TIMEOUT_S = 600
_INIT_TIMEOUT_S = 30
_WATCH_INTERVAL_S = 0.1
_IDLE_WATCH_INTERVAL_S = 1
_CHEAP_CHECK_S = 0.01
_PROCESSES_OF_A_REQUEST = 4
_GRACE_S = 0.5
"""How long a command may run on a full disk, in which to remove files."""

# Process 1 reaps orphans, and restarts the reader of requests if a command kills it. The pipe closes when the worker
# dies, and the sandbox then ends. One request is `kill -9 -1`, which outside a PID namespace would kill all of the
# user's processes, so the script runs only as process 1.
_INIT = f"""
[ $$ = 1 ] || {{ echo "refusing to run outside a PID namespace of its own" >&2; exit 125; }}
exec <{CONTROL}/requests >/dev/null 2>&1
until (while read -r request; do eval "$request"; done; exit 0); do :; done
"""


class _Polls:
    """Spaces out the polls of all sandboxes' processes, so that they take a twentieth of a core however many run."""

    cost_s = 0.001
    """A moving average of what one takes."""
    _next_at = 0.0

    async def wait_for_turn(self) -> None:
        now = time.monotonic()
        turn_at = max(now, self._next_at)
        self._next_at = turn_at + 20 * self.cost_s
        await anyio.sleep(turn_at - now)


_polls = _Polls()


class LocalRuntime(ShellRuntime):
    """A `Runtime` on this machine. A subclass says how to start the sandbox."""

    own_processes = 3
    """How many processes there are under `root_pid` when no command has any."""

    def __init__(self, spec: WorkspaceSpec) -> None:
        super().__init__(spec)
        self.counted: list[Path] = []
        """The worker's folders that count towards the disk limit."""
        self.forwards_ports = bool(spec.access.reachable) and not spec.access.network
        self.disk_check_due = 0.0
        self._launcher: subprocess.Popen[bytes] | None = None
        self._pipe: int | None = None
        self._tasks: list[asyncio.Task[None]] = []
        self._commands = 0
        self._command_began = asyncio.Event()
        self._has_processes = False
        self._exceeded: str | None = None
        self._is_full = False
        self._command_started_at = 0.0

    @abstractmethod
    async def launch(self, read_only: Mounts) -> list[str]:
        """The command line that runs its further arguments as process 1 of a new sandbox, with these mounts."""

    async def root_pid(self) -> int:
        """The process of this machine under which all of the sandbox's run."""
        assert self._launcher
        return self._launcher.pid

    def python(self) -> str:
        """The Python, inside the sandbox, that runs `netns_init.py`."""
        return str(PYTHON)

    def other_disk_bytes(self) -> int:
        """What the sandbox has written outside the `counted` folders. It may block."""
        return 0

    async def start(self) -> None:
        paths = self.spec.access.read_only
        read_only = {str(mounted): mounted for path in paths for mounted in (path, *base_pythons(path))}
        read_only[CONTROL] = self.requests
        program = ["sh", "-c", _INIT]
        if self.forwards_ports:
            forwarder = PortForwarder(self.spec.access.reachable)
            (self.requests / "hosts").write_text(forwarder.hosts_file())
            shutil.copy(Path(__file__).with_name("netns_init.py"), self.requests)
            read_only |= own_python() | {"/etc/hosts": self.requests / "hosts"}
            program = [*forwarder.netns_init(self.python()), *program]
            self._tasks.append(asyncio.create_task(forwarder.serve(self.requests)))
            await anyio.sleep(0)  # Let it open its socket.
        requests = _named_pipe(self.requests / "requests")
        arguments = [*await self.launch(read_only), *program]
        _keep_ignored_signals_from_children()
        with (self.folder.path / "log").open("wb") as log:
            self._launcher = subprocess.Popen(
                arguments, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, stderr=log, start_new_session=True
            )
        await self._connect(requests, self._launcher)
        self._tasks.append(asyncio.create_task(self._watch()))

    def spawn(self, request: Path, user: str | None) -> int:
        output = _named_pipe(request.with_name("output"))
        pipe = os.open(output, os.O_RDONLY | os.O_NONBLOCK)
        inside = f"{CONTROL}/{request.parent.name}"
        # The first setsid makes the second fork, which unlike `&` leaves SIGINT usable in the command.
        if not self._send(f"setsid setsid sh -c {shlex.quote(RUNNER)} >{inside}/output 2>&1 <{inside}/request"):
            os.close(pipe)
            raise SandboxError("the sandbox was killed from outside")
        return pipe

    async def is_running(self) -> bool:
        assert self._pipe is not None
        poll = select.poll()
        poll.register(self._pipe, select.POLLERR)  # Which it reports once nobody reads the pipe.
        return not poll.poll(100)

    async def kill(self, session: int, user: str | None) -> None:
        self._send(kill_session(session))

    async def exec(self, command: Command) -> CommandResult:
        notes = []
        if limit := self.exceeded_limit():
            notes.append(f"all background processes were stopped: one {self.excess(limit)}")
        # If the disk limit is already exceeded, forbid writes: short commands end before `_watch` checks the disk.
        if await self._is_overfull(force=self._is_full):
            command = replace(command, script=f"ulimit -f 0\n{command.script}")
            notes.append("the disk was full, so nothing could be written")
        self._commands += 1
        self._command_started_at = time.monotonic()
        self._command_began.set()
        try:
            result = await super().exec(command)
        finally:
            self._commands -= 1
        return replace(result, notes=(*result.notes, *notes))

    def exceeded_limit(self) -> str | None:
        limit = self._exceeded
        self._exceeded = None
        return limit

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        if self._pipe is not None:
            os.close(self._pipe)
            self._pipe = None
        if self._launcher:
            self._launcher.kill()
            self._launcher.wait()
        await super().close()

    def covers(self, mounts: Mounts) -> Iterator[tuple[str, Path]]:
        """Yield extra mounts that hide the tasks' solutions (`spec.hidden`) wherever `mounts` would expose them.

        Each is the path inside the sandbox, and the empty file or folder to mount over it.
        """
        (self.requests / "empty-folder").mkdir(exist_ok=True)
        (self.requests / "empty-file").touch()
        secrets = [path.resolve() for path in self.spec.hidden if path.exists()]
        for inside, outside in mounts.items():
            real = os.path.realpath(outside)
            for secret in secrets:
                if str(secret) == real or str(secret).startswith(f"{real}/"):
                    cover = self.requests / ("empty-folder" if secret.is_dir() else "empty-file")
                    yield str(inside / secret.relative_to(real)), cover

    def overlay(self) -> tuple[Path, Path]:
        """New folders for an overlay mount: the one that takes its changes, and its scratch folder."""
        folder = self.folder.path / f"overlay-{len(self.counted)}"
        for name in ("changes", "scratch"):
            (folder / name).mkdir(parents=True)
        self.counted.append(folder / "changes")
        return folder / "changes", folder / "scratch"

    async def _connect(self, requests: Path, launcher: subprocess.Popen[bytes]) -> None:
        """Wait until process 1 has opened the pipe of requests. A launcher may exit with 0 once it has started it."""
        started_at = time.monotonic()
        deadline = started_at + _LAUNCH_TIMEOUT_S
        while True:
            with suppress(OSError):  # Nobody reads it yet.
                self._pipe = os.open(requests, os.O_WRONLY | os.O_NONBLOCK)
                break
            now = time.monotonic()
            if launcher.poll() == 0:
                deadline = min(deadline, now + _INIT_TIMEOUT_S)
            if launcher.returncode or now > deadline:
                printed = (self.folder.path / "log").read_bytes() or b"it needs sh, and for a harness Python"
                raise SandboxError(f"the sandbox did not start: {complaint(printed)}")
            await anyio.sleep(0.001 + (now - started_at) / 50)
        requests.unlink()

    def _send(self, line: str) -> bool:
        """Have process 1 run a line of shell code. Returns False if it is gone."""
        if self._pipe is None:
            return False
        try:
            os.write(self._pipe, f"{line}\n".encode())
        except BlockingIOError:  # A command has stopped the reader. The request will time out.
            pass
        except BrokenPipeError:
            return False
        return True

    async def _watch(self) -> None:
        """Poll the sandbox's total usage while it has processes, and kill them all if it exceeds a limit.

        The kernel's rlimits are not enough: they apply per process or per file, and root ignores the process limit.
        """
        config = self.spec.config
        pid = None
        while True:
            with anyio.move_on_after(_IDLE_WATCH_INTERVAL_S if self._has_processes else None):
                await self._command_began.wait()
            await anyio.sleep(_WATCH_INTERVAL_S)
            await _polls.wait_for_turn()
            if not self._commands:
                self._command_began.clear()
            pid = pid or await self.root_pid()
            started_s = time.thread_time()
            usage = process_usage(pid, config.workspace_processes)
            _polls.cost_s += 0.1 * (time.thread_time() - started_s - _polls.cost_s)
            self._has_processes = usage.threads > self.own_processes
            # Background processes must leave room for the next command.
            if usage.threads > config.workspace_processes - (0 if self._commands else _PROCESSES_OF_A_REQUEST):
                self._stop_all("processes")
            elif usage.memory_bytes > config.workspace_memory_mb << 20:
                self._stop_all("memory")
            elif self._has_processes and time.monotonic() > self._command_started_at + _GRACE_S:
                command_started_at = self._command_started_at
                is_overfull = await self._is_overfull(sum(usage.unlinked_files.values()))
                if is_overfull and command_started_at == self._command_started_at:
                    self._stop_all("disk")

    def _stop_all(self, limit: str) -> None:
        self._exceeded = limit
        self._send("kill -9 -1")

    async def _is_overfull(self, unlinked_bytes: int = 0, *, force: bool = False) -> bool:
        """Whether the disk limit is exceeded. A slow check is repeated seldom, to take a twentieth of the time."""
        started_at = time.monotonic()
        if force or started_at >= self.disk_check_due:
            check = partial(self._check_disk, unlinked_bytes)
            self._is_full, cost_s = await anyio.to_thread.run_sync(check, abandon_on_cancel=True)
            self.disk_check_due = started_at + (20 * cost_s if cost_s > _CHEAP_CHECK_S else 0)
        return self._is_full

    def _check_disk(self, unlinked_bytes: int) -> tuple[bool, float]:
        """Whether the disk limit is exceeded, and the seconds that it cost to find out.

        The walk counts by its CPU time. By the clock, any walk on a busy machine would seem slow, and put off the next.
        """
        asked_at = time.monotonic()
        allowed = (self.spec.config.workspace_disk_mb << 20) - unlinked_bytes - self.other_disk_bytes()
        asking_s = time.monotonic() - asked_at
        cpu_before_s = time.thread_time()
        is_full = folders_exceed(self.counted, allowed)
        return is_full, asking_s + time.thread_time() - cpu_before_s


def _named_pipe(path: Path) -> Path:
    os.mkfifo(path)
    path.chmod(0o666)  # For any user of an image. Other users of this machine cannot enter the workspace's folder.
    return path


def _keep_ignored_signals_from_children() -> None:
    """A worker started with `&` or `nohup` ignores signals, and so would every command. A handler is not inherited."""
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
        if signal.getsignal(number) == signal.SIG_IGN:
            with suppress(ValueError):  # Only the main thread may do this.
                signal.signal(number, lambda *_: None)
