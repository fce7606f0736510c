"""Follow one process in a sandbox: its start, its output and its exit code, which all arrive on one pipe.

The process is `sh -c RUNNER`, which leads a session of its own. Its stdin is a request: a line of shell code, and then
that code's input. So neither a script nor a key is ever on a command line, where any user of the machine could read it.
"""

import asyncio
import os
import re
import secrets
import shlex
from contextlib import suppress

import anyio

RUNNER = 'IFS= read -r request; eval "$request"'
STOPPED = 137
"""The exit code reported for a command that was killed, as a shell reports SIGKILL."""
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f]")
_COLOURS = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_READ_BYTES = 1 << 16
_REPORT_BYTES = 32
_MAX_DISCARDED_BYTES = 1 << 30


def kill_session(session: int) -> str:
    """One line of shell code that kills a session's processes. It passes over them thrice, as they may be forking."""
    kill = f'read -r s <$p/stat && set -- ${{s##*") "}} && [ "$4" = {session} ] && kill -9 ${{p#/proc/}}'
    return f"for pass in 1 2 3; do for p in /proc/[0-9]*; do {kill}; done; done 2>/dev/null"


class Output:
    """Keeps the start and the end of a stream."""

    def __init__(self, keep: int) -> None:
        self._half = keep // 2
        self._head = bytearray()
        self._tail = bytearray()
        self.size = 0

    def add(self, data: bytes) -> None:
        room = self._half - len(self._head)
        self._head += data[:room]
        self._tail += data[room:]
        del self._tail[: -self._half]
        self.size += len(data)

    def as_bytes(self) -> bytes:
        return bytes(self._head + self._tail)

    def as_text(self) -> tuple[str, list[str]]:
        """The kept output as printable text, and notes on what was left out or replaced."""
        left_out = self.size - len(self._head) - len(self._tail)
        notes = []
        if left_out:
            text = f"{self._head.decode(errors='replace')}\n...\n{self._tail.decode(errors='replace')}"
            notes.append(f"{left_out:,} bytes in the middle of the output were left out")
        else:
            text = self.as_bytes().decode(errors="replace")
        text = _UNPRINTABLE.sub("\ufffd", _COLOURS.sub("", text))
        unreadable = text.count("\ufffd")
        if unreadable > (6 if left_out else 0):  # Allow for the characters split where the middle was cut out.
            if unreadable > max(32, len(text) // 5):
                return "", [f"{self.size:,} bytes of binary output were left out"]
            notes.append("binary bytes in the output were replaced")
        return text, notes


class SandboxProcess:
    """One request, and what has come of it."""

    def __init__(self, script: str, keep_bytes: int) -> None:
        token = secrets.token_hex(8)
        on_one_line = shlex.quote(script).replace("\n", "'\"$NL\"'")
        self.request = (
            f"""NL=$(printf '\\nx'); NL=${{NL%x}}; echo "{token} $$"; exec 2>/dev/null; """
            f"""(exec 2>&1; eval {on_one_line}); echo "{token} $?"\n"""
        ).encode(errors="surrogateescape")
        self.output = Output(keep_bytes)
        self.session: int | None = None
        """The id of its session in the sandbox, once it has started."""
        self.exit_code: int | None = None
        """None if it was killed, or has not ended."""
        self.unread = b""
        """Bytes that may be the start of a report. If the process never started, they say why."""
        self._report = re.compile(token.encode() + rb" (\d{1,9})\n")

    async def wait_for_start(self, pipe: int) -> None:
        """Read until the process reports its session, or the pipe closes."""
        while not (started := self._report.search(self.unread)):
            data = await _read(pipe)
            if not data:
                return
            self.unread = self.unread[-_READ_BYTES:] + data
        self.session = int(started[1])
        self.unread = self.unread[started.end() :]

    async def follow(self, pipe: int, max_bytes: int) -> None:
        """Read until the process ends, or has printed more than `max_bytes`."""
        try:
            while not (ended := self._report.search(self.unread)):
                self.output.add(self.unread[:-_REPORT_BYTES])
                self.unread = self.unread[-_REPORT_BYTES:]
                data = await _read(pipe)
                self.unread += data
                if not data or self.output.size > max_bytes:
                    return
            self.exit_code = int(ended[1])
            self.unread = self.unread[: ended.start()]
        finally:
            self.output.add(self.unread)


async def _read(pipe: int) -> bytes:
    while True:
        await anyio.wait_readable(pipe)
        with suppress(BlockingIOError):
            return os.read(pipe, _READ_BYTES)


class Drains:
    """Discards what ended commands' background processes print. If nobody read it, they would block or be killed."""

    def __init__(self) -> None:
        self._discarded: dict[int, int] = {}

    def add(self, pipe: int) -> None:
        self._discarded[pipe] = 0
        asyncio.get_running_loop().add_reader(pipe, self._discard, pipe)

    def close(self) -> None:
        for pipe in list(self._discarded):
            self._close(pipe)

    def _discard(self, pipe: int) -> None:
        with suppress(BlockingIOError):
            size = len(os.read(pipe, _READ_BYTES))
            self._discarded[pipe] += size
            if not size or self._discarded[pipe] > _MAX_DISCARDED_BYTES:
                self._close(pipe)

    def _close(self, pipe: int) -> None:
        asyncio.get_running_loop().remove_reader(pipe)
        os.close(pipe)
        del self._discarded[pipe]
