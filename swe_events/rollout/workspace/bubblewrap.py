"""The sandbox for tasks without a container image: bubblewrap (`bwrap`), using the worker's own installed programs."""

import resource
import shutil
import tempfile
from functools import cache
from pathlib import Path

import anyio.to_thread

from swe_events.errors import RunError
from swe_events.rollout.workspace.environments import base_pythons, own_python
from swe_events.rollout.workspace.folders import CONTROL
from swe_events.rollout.workspace.host import ProgramFailed, call
from swe_events.rollout.workspace.local_runtime import LocalRuntime, Mounts
from swe_events.rollout.workspace.rlimits import within_hard_limit
from swe_events.rollout.workspace.usage import require_process_tree
from swe_events.tasks.sandbox.pool import PYTHON

_SYSTEM = ["/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64"]
_ETC_FILES = ["alternatives", "ld.so.cache", "passwd", "group", "nsswitch.conf", "ssl/certs", "java*", "os-release"]


class Bubblewrap(LocalRuntime):
    """New namespaces, in which the system's programs and `sandbox.tools` are read-only, and all else is its own."""

    async def launch(self, read_only: Mounts) -> list[str]:
        config = self.spec.config
        snapshot = self.spec.snapshot
        if snapshot.image:
            raise RunError('bubblewrap cannot run a task\'s image; set sandbox.runtime = "auto"')
        bwrap = shutil.which("bwrap")
        if bwrap is None:
            raise RunError("a workspace needs bubblewrap; install it, and allow user namespaces")
        require_process_tree()
        tools = self._tools()
        read_only = _system_mounts(tools, self.spec.access.network) | read_only
        search = [*(f"{tool}/bin" for tool in tools), f"{CONTROL}/bin", "/usr/local/bin:/usr/bin:/bin"]
        mounts = {inside: ["--ro-bind", str(outside), inside] for inside, outside in read_only.items()}
        root = self._make_root()
        if await anyio.to_thread.run_sync(_has_overlays, bwrap, self.folder.path.parent):
            mounts[self.spec.workdir] = self._overlay_options(snapshot.folder, self.spec.workdir)
            if snapshot.environment:  # So that packages can be added to it.
                inside = str(snapshot.environment)
                mounts[inside] = self._overlay_options(snapshot.environment, inside)
        else:
            work = self.folder.path / "work"
            await anyio.to_thread.run_sync(snapshot.copy_to, work)
            self.counted.append(work)
            mounts[self.spec.workdir] = ["--bind", str(work), self.spec.workdir]

        line = [bwrap, "--unshare-all", "--unshare-user", "--uid", "0", "--gid", "0", "--hostname", "sandbox"]
        line += ["--as-pid-1", "--die-with-parent", "--new-session", "--cap-drop", "ALL"]
        line += ["--share-net"] if self.spec.access.network else ["--cap-add", "CAP_NET_BIND_SERVICE"]
        if self.forwards_ports:
            line += ["--cap-add", "CAP_NET_ADMIN"]
        line += ["--bind", str(root), "/", "--proc", "/proc"]
        line += ["--dev", "/dev", "--size", str(64 << 20), "--tmpfs", "/dev/shm"]
        for inside in sorted(mounts):
            line += mounts[inside]
        for inside, cover in self.covers(read_only):
            line += ["--ro-bind", str(cover), inside]
        line += ["--remount-ro", "/dev", "--chdir", self.spec.workdir, "--clearenv"]
        line += ["--setenv", "HOME", "/tmp", "--setenv", "PATH", ":".join(search)]
        processes = within_hard_limit(resource.RLIMIT_NPROC, config.workspace_processes)
        memory = within_hard_limit(resource.RLIMIT_DATA, config.workspace_memory_mb << 20)
        file_size = within_hard_limit(resource.RLIMIT_FSIZE, config.workspace_disk_mb << 20)
        return [*line, "prlimit", f"--nproc={processes}", f"--data={memory}", f"--fsize={file_size}", "--core=0"]

    def _make_root(self) -> Path:
        """Make the sandbox's root folder, and the links that give it our Python."""
        root = self.folder.path / "root"
        (root / "tmp").mkdir(parents=True)
        (root / "tmp").chmod(0o1777)
        self.counted.append(root)
        (self.requests / "bin").mkdir()
        for name in ("python", "python3"):
            (self.requests / "bin" / name).symlink_to(PYTHON)
        return root

    def _overlay_options(self, lower: Path, inside: str) -> list[str]:
        return ["--overlay-src", str(lower), "--overlay", *map(str, self.overlay()), inside]

    def _tools(self) -> list[Path]:
        """The installations whose `bin` is on PATH: the task's own environment, and then `sandbox.tools`."""
        tools = self.spec.config.tools
        for tool in tools:
            if not tool.exists():
                raise RunError(f"sandbox.tools names {tool}, which does not exist; check the path")
        environment = self.spec.snapshot.environment
        return [environment, *tools] if environment else tools


def _system_mounts(tools: list[Path], has_network: bool) -> Mounts:
    etc_files = _ETC_FILES + (["resolv.conf", "hosts"] if has_network else [])
    shown = [Path(folder) for folder in _SYSTEM]
    shown += [path for name in etc_files for path in Path("/etc").glob(name)]
    shown += [path for tool in tools for path in (tool, *base_pythons(tool))]
    return {str(path): path for path in shown if path.exists()} | own_python()


@cache
def _has_overlays(bwrap: str, parent: Path) -> bool:
    """Whether bubblewrap can keep an overlay's changes in this folder. It takes version 0.11, and Linux 5.11."""
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        lower, changes, scratch = (tempfile.mkdtemp(dir=folder) for _ in range(3))
        Path(lower, "folder").mkdir()
        Path(lower, "folder", "file").touch()
        overlay = ["--overlay-src", lower, "--overlay", changes, scratch, lower]
        replace_folder = ["sh", "-c", 'rm -r "$0" && mkdir "$0"', f"{lower}/folder"]
        try:
            call([bwrap, "--unshare-user", "--ro-bind", "/", "/", *overlay, *replace_folder])
        except ProgramFailed:
            return False
    return True
