"""Each workspace's private folder on the worker, and the removal of what dead workers left behind.

A worker holds a lock on the folder, which the kernel releases however the worker ends.
"""

import fcntl
import os
import tempfile
from contextlib import suppress
from pathlib import Path

import structlog
from pydantic import BaseModel

from swe_events.files import write_text
from swe_events.rollout.workspace.changes import remove_tree
from swe_events.rollout.workspace.host import call
from swe_events.tasks.sandbox import SandboxError

log = structlog.get_logger(__name__)

CONTROL = "/.sandbox"
"""The path, inside a sandbox, of the read-only folder with our own scripts and pipes."""
_PREFIX = "swe-events-workspace-"
_CLEAN_UPS = "clean-ups-v1.json"


class _CleanUps(BaseModel):
    """The commands to run before a workspace's folder is removed, and those to run if that fails."""

    first: list[list[str]] = []
    last: list[list[str]] = []


class WorkspaceFolder:
    """A locked temporary folder, which also records how to remove the workspace's container, image or pod."""

    def __init__(self) -> None:
        self.path = Path(tempfile.gettempdir(), _PREFIX + os.urandom(8).hex()).resolve()
        self.path.mkdir(0o700)
        self.name = self.path.name
        """A name for the workspace's container or pod."""
        self._lock = os.open(self.path, os.O_RDONLY)
        fcntl.flock(self._lock, fcntl.LOCK_EX)
        self._clean_ups = _CleanUps()
        self._save()

    def at_removal(self, command: list[str]) -> None:
        """Have a command run before the folder is removed. Give it before making what it removes."""
        self._clean_ups.first.append(command)
        self._save()

    def if_files_remain(self, command: list[str]) -> None:
        """Have a command run if the folder cannot be removed."""
        self._clean_ups.last.append(command)
        self._save()

    def remove(self) -> None:
        if self.path.exists():
            _remove(self.path)
            os.close(self._lock)

    def _save(self) -> None:
        write_text(self.path / _CLEAN_UPS, self._clean_ups.model_dump_json())


def remove_abandoned() -> None:
    """Remove this user's workspaces whose worker has died."""
    for folder in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with suppress(OSError):  # It is in use, or has just been removed.
            lock = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            try:
                # The list of clean-ups is written once the folder is locked.
                if os.fstat(lock).st_uid == os.getuid() and (folder / _CLEAN_UPS).exists():
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    log.info("removing an abandoned workspace", folder=str(folder))
                    _remove(folder)
            finally:
                os.close(lock)


def _remove(folder: Path) -> None:
    clean_ups = _CleanUps.model_validate_json((folder / _CLEAN_UPS).read_bytes())
    _call_all(clean_ups.first)
    for scratch in folder.glob("overlay-*/scratch/work"):
        with suppress(OSError):
            scratch.chmod(0o700)  # The kernel leaves it unreadable.
    remove_tree(folder)
    if folder.exists():
        _call_all(clean_ups.last)
        remove_tree(folder)


def _call_all(commands: list[list[str]]) -> None:
    for command in commands:
        with suppress(SandboxError):  # What it removes may never have been made.
            call(command)
