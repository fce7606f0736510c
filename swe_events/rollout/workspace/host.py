"""Trusted programs that run outside the sandbox: git, pip, the container engine and kubectl."""

import os
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from swe_events.config.task_settings import SandboxConfig
from swe_events.errors import RunError
from swe_events.tasks.sandbox import SandboxError

_TIMEOUT_S = 3600
# Ignore the user's git config, and fix the author and date, so the same files get the same commit hash everywhere.
GIT_ENVIRONMENT = {
    "GIT_CONFIG_GLOBAL": os.devnull,
    "GIT_CONFIG_NOSYSTEM": "1",
    **{f"GIT_{role}_NAME": "swe-events" for role in ("AUTHOR", "COMMITTER")},
    **{f"GIT_{role}_EMAIL": "swe-events@localhost" for role in ("AUTHOR", "COMMITTER")},
    **{f"GIT_{role}_DATE": "2000-01-01T00:00:00Z" for role in ("AUTHOR", "COMMITTER")},
}


class ProgramFailed(SandboxError):
    """The program ran, and exited with a non-zero code."""


def call(
    command: Sequence[str | Path],
    folder: Path | None = None,
    given: bytes = b"",
    env: dict[str, str] | None = None,
    name: str = "",
) -> bytes:
    """Run a program with `given` as its stdin, and return its stdout. `name` labels it in errors."""
    name = name or f"{Path(command[0]).name} {command[1]}"
    try:
        done = subprocess.run(command, cwd=folder, input=given, env=env, capture_output=True, timeout=_TIMEOUT_S)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise SandboxError(f"{name}: {error}") from error
    if done.returncode:
        # A negative code means that a signal killed it.
        error_type = ProgramFailed if done.returncode > 0 else SandboxError
        raise error_type(f"{name}: {complaint(done.stderr)}")
    return done.stdout


def complaint(printed: bytes) -> str:
    """The end of what a failed program printed, on one line."""
    return " ".join(printed.decode(errors="replace").split())[-300:] or "it gave no reason"


def git(folder: Path, *arguments: str, given: bytes = b"") -> bytes:
    """Run git in `folder` with `given` as its stdin, ignoring the user's configuration.

    Never use it on a folder that an agent has worked in: its .git could name programs to run.
    """
    return call([installed("git"), *arguments], folder, given, {"PATH": os.defpath, **GIT_ENVIRONMENT})


def container_engine(config: SandboxConfig) -> str:
    """The path of Podman or Docker, as `sandbox.containers` chooses."""
    return installed("podman", "docker") if config.containers == "auto" else installed(config.containers)


def installed(*choices: str) -> str:
    """The path of the first of these programs that is on PATH. Raises `RunError` if none is."""
    for name in choices:
        if path := shutil.which(name):
            return path
    raise RunError(f"this task needs {' or '.join(choices)}, which is not on PATH; install it")
