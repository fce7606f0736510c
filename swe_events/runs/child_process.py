"""Start, restart and stop child processes, and find free ports for them."""

import os
import random
import socket
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import anyio
import orjson

from swe_events.errors import REFUSED_EXIT_CODE, RunError

_PDEATHSIG = Path(__file__).with_name("pdeathsig.py")
MAX_RESTARTS = 8
RESTART_WINDOW_S = 600


class ChildProcess:
    """A subprocess that starts on construction, appends its output to `log`, and can be restarted.

    The kernel kills it when this process dies, even by SIGKILL. `env` is added to this process's environment.
    """

    def __init__(
        self, name: str, command: Sequence[str | Path], log: Path, env: Mapping[str, str] = {}, cwd: Path | None = None
    ) -> None:
        self.name = name
        self._command = [sys.executable, "-I", "-S", _PDEATHSIG, str(os.getpid()), *command]
        self._log = log
        self._cwd = cwd
        self._env = {**os.environ, **env}
        self._restarts: list[float] = []
        self._start()

    @property
    def exit_code(self) -> int | None:
        """The exit code, or None while the process is running."""
        return self._process.poll()

    @property
    def pid(self) -> int:
        return self._process.pid

    def reset_restarts(self) -> None:
        """Reset the restart counter."""
        self._restarts.clear()

    def restart(self) -> None:
        """Start the process again after it has exited.

        Raises `RunError` instead if the process reported an error that a retry cannot fix, or has already been
        restarted `MAX_RESTARTS` times within `RESTART_WINDOW_S`.
        """
        self._restarts = [at for at in self._restarts if time.monotonic() - at < RESTART_WINDOW_S]
        self._restarts.append(time.monotonic())
        if (
            self.exit_code == REFUSED_EXIT_CODE
            or self._exit_reason().get("refused")
            or len(self._restarts) > MAX_RESTARTS
        ):
            raise self.failure()
        self._start()

    def cause(self) -> str:
        """Why the process stopped, if it logged that."""
        return str(self._exit_reason().get("cause", ""))

    def failure(self) -> RunError:
        """An error that says why the process stopped: the cause that it logged, or else its exit code."""
        if cause := self.cause():
            return RunError(f"the {self.name} stopped: {cause}")
        return RunError(f"the {self.name} stopped with exit code {self.exit_code}; see {self._log}")

    def _exit_reason(self) -> dict[str, Any]:
        """The JSON log entry that says why the process stopped, or {} if it wrote none since it was last started.

        There may be several entries: under `torchrun`, one rank's failure makes the other ranks log errors too. Return
        the first entry marked `refused` (a retry cannot help), or else the first entry.
        """
        with self._log.open("rb") as log:
            log.seek(max(self._log_start, self._log.stat().st_size - (1 << 16)))
            lines = log.read().splitlines()
        stops = []
        for line in lines:
            with suppress(orjson.JSONDecodeError, TypeError, ValueError):
                entry = dict(orjson.loads(line))
                if "cause" in entry:
                    stops.append(entry)
        return max(stops, key=lambda entry: bool(entry.get("refused")), default={})

    def ask_to_stop(self) -> None:
        """Send SIGTERM, without waiting."""
        self._process.terminate()

    async def stop(self, grace_s: float) -> None:
        """Send SIGTERM, and SIGKILL after `grace_s`. The wait is shielded from cancellation."""
        self.ask_to_stop()
        with anyio.move_on_after(grace_s, shield=True):
            while self.exit_code is None:
                await anyio.sleep(0.05)
        self.kill()

    def kill(self) -> None:
        """Send SIGKILL, and wait for the process to end."""
        self._process.kill()
        self._process.wait()

    def _start(self) -> None:
        """Spawn the process. Call this from the main thread: PDEATHSIG fires when the spawning thread exits."""
        self._log.parent.mkdir(exist_ok=True)
        with self._log.open("ab") as log:
            self._log_start = log.tell()
            # A new session keeps the terminal's Ctrl-C from the child, so that we can stop children in order.
            self._process = subprocess.Popen(
                self._command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=self._env,
                cwd=self._cwd,
                start_new_session=True,
            )


def free_ports(count: int) -> list[int]:
    """Find `count` free TCP ports on loopback.

    They lie below the kernel's ephemeral range, so no outgoing connection takes one before it is bound.
    """
    ports: list[int] = []
    for port in random.SystemRandom().sample(range(10_000, 30_000), 1000):
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            ports.append(port)
        if len(ports) == count:
            return ports
    raise RunError("no port on 127.0.0.1 is free; is the loopback interface up?")
