"""The interface of a workspace runtime: where an episode's files live, and where its commands run.

It assumes no file system shared with the worker. A path is one inside the sandbox, absolute or relative to the working
directory. No method follows a symbolic link, since the agent may have made it. A method raises `SandboxError` if the
runtime itself fails, and `PermissionError` for a file that the agent has made unreadable.
"""

import pkgutil
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple, Protocol

import anyio

from swe_events.config.task_settings import SandboxConfig
from swe_events.errors import RunError
from swe_events.rollout.workspace.changes import Changes, Entry
from swe_events.rollout.workspace.snapshots import RepoSnapshot

RUNTIMES = {
    "bubblewrap": "swe_events.rollout.workspace.bubblewrap:Bubblewrap",
    "container": "swe_events.rollout.workspace.container:Container",
    "kubernetes": "swe_events.rollout.workspace.kubernetes:Pod",
}
"""Each runtime's class, by its name in `sandbox.runtime`. It is constructed from a `WorkspaceSpec`."""
MAX_OUTPUT_BYTES = 64 << 20
"""A command that prints more than this is stopped."""


@dataclass(frozen=True)
class Access:
    """What a sandbox's processes may reach outside it. By default, nothing."""

    network: bool = False
    reachable: Sequence[str] = ()
    """Each `host:port` that they can connect to without `network`. `localhost` is the worker's machine."""
    read_only: Sequence[Path] = ()
    """Paths on the worker to mount read-only at the same place. A virtual environment's base Python is mounted too."""


@dataclass(frozen=True)
class WorkspaceSpec:
    """What a workspace starts from, and its limits."""

    snapshot: RepoSnapshot
    """The task's starting files, and its container image or virtual environment."""
    workdir: str
    """Where the snapshot's files appear inside the sandbox."""
    config: SandboxConfig
    hidden: Sequence[Path] = ()
    """Paths on the worker that no command may see, because they hold tasks' solutions."""
    access: Access = Access()
    user: str | None = None
    """The user of the image who runs the commands. If None, the image's own."""
    is_in_image: bool = False
    """Whether to leave the image's working directory as it is, and not put the snapshot there."""
    runs_entrypoint: bool = False
    cpus: float | None = None
    env: Mapping[str, str] = field(default_factory=dict)
    """Variables for the entrypoint and every command."""


@dataclass(frozen=True)
class Command:
    """A shell script to run in the working directory."""

    script: str
    """Run by bash, or by sh where there is no bash."""
    timeout_s: float
    keep_bytes: int
    """How much output to keep. If there is more, its middle is left out."""
    env: Mapping[str, str] = field(default_factory=dict)
    user: str | None = None
    """Another user than the workspace's."""


@dataclass(frozen=True)
class CommandResult:
    """How a sandboxed command ended, and what it printed."""

    output: str
    """Standard output and error together, as printable text."""
    exit_code: int
    seconds: float
    notes: tuple[str, ...] = ()
    """Sentences that tell the agent what was cut from the output, or stopped."""
    limit: str | None = None
    """`time`, `output`, `memory`, `processes` or `disk`, if the command was stopped for exceeding it."""
    errors: str = ""
    """The end of standard error, which only `Workspace.run_program` keeps apart from `output`."""

    def text(self) -> str:
        """The output, then each note on a line of its own."""
        gap = "\n" if self.notes and self.output and not self.output.endswith("\n") else ""
        return self.output + gap + "".join(f"[{note}]\n" for note in self.notes)


class FileInfo(NamedTuple):
    """What is at a path, and its size in bytes."""

    kind: Literal["file", "folder", "link", "other"]
    size: int


class Runtime(Protocol):
    """One workspace's sandbox. Its files and background processes last until it is closed."""

    async def start(self) -> None:
        """Start the sandbox, with the snapshot in its working directory."""

    async def exec(self, command: Command) -> CommandResult:
        """Run a command. Cancelling this kills it, and the processes that it started."""

    async def stat(self, path: str) -> FileInfo | None:
        """What is at the path. None if there is nothing, or the path goes through a link or `..`."""

    async def list_folder(self, path: str) -> dict[str, FileInfo]:
        """A folder's contents by name. Empty if `stat` finds no folder there."""

    async def read(self, path: str) -> Entry | None:
        """A file's contents or a link's target. None for anything else, or for a file over `MAX_CHANGED_BYTES`."""

    async def write(self, changes: Changes, folder: str = ".") -> None:
        """Write and delete files under the working directory, or under a folder from `add_folder`."""

    async def add_folder(self, path: str) -> None:
        """Make an empty folder at this absolute path, which every user may write, in place of anything there."""

    async def changes(self) -> Changes:
        """How the working directory differs from the snapshot. Raises `UnusableChanges` if that cannot be read."""

    async def has_processes(self) -> bool:
        """Whether a process that a command or the entrypoint started is still running."""

    async def save_image(self) -> str | None:
        """Save the whole file system as an image, which lasts until `close`. None if this runtime cannot."""

    async def close(self) -> None:
        """End the sandbox, and delete its files. It is called even if `start` failed."""


@asynccontextmanager
async def open_runtime(spec: WorkspaceSpec) -> AsyncIterator[Runtime]:
    """Start the runtime that `sandbox.runtime` names, and close it afterwards."""
    name = spec.config.runtime
    if name == "auto":
        name = "container" if spec.snapshot.image else "bubblewrap"
    if name not in RUNTIMES:
        raise RunError(f'sandbox.runtime is "{name}"; choose one of: auto, {", ".join(RUNTIMES)}')
    runtime: Runtime = pkgutil.resolve_name(RUNTIMES[name])(spec)
    try:
        await runtime.start()
        yield runtime
    finally:
        with anyio.CancelScope(shield=True):
            await runtime.close()
