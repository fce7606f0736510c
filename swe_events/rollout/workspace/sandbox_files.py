"""Read and write a sandbox's files by shell scripts that run inside it.

Run from outside, such steps could be led onto the worker's own files by a link that a background process swaps in. The
scripts need `cat`, `chmod`, `find`, `mkdir`, `readlink`, `rm`, `stat` and `tar`, from GNU or BusyBox. An agent may
have replaced those, so nothing that they print is trusted.
"""

import errno
import io
import os
import re
import shlex
import stat
import tarfile
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path, PurePosixPath

import anyio.to_thread

from swe_events.rollout.workspace.changes import (
    EXECUTABLE,
    LEFTOVERS,
    LINK,
    MAX_CHANGED_BYTES,
    PLAIN,
    Changes,
    Entry,
    UnusableChanges,
    touched_paths,
    without_unchanged,
)
from swe_events.rollout.workspace.runtime import FileInfo, WorkspaceSpec

_UNREADABLE = 3
_PATHS_A_COMMAND = 200
_LISTED = re.compile(rb"([0-9a-f]+) (\d+) \./(.*)")
_PRUNED = " -o ".join(f"-name {name}" for name in sorted(LEFTOVERS))
# A file that a background process removes meanwhile is no fault.
_LIST_FILES = f"""
exec 3>&1
errors=$(LC_ALL=C find . \\( {_PRUNED} \\) -prune -o \\( -type f -o -type l \\) \\
    -exec stat -c '%f %s %Y %n//' {{}} + 2>&1 >&3)
case $errors in *denied* | *"too long"*) exit 1 ;; "" | *"No such file"*) ;; *) exit 1 ;; esac
"""


class SandboxFiles(ABC):
    """The file methods of a `Runtime`."""

    spec: WorkspaceSpec

    @abstractmethod
    async def shell(self, script: str, given: bytes | Path = b"", *, as_root: bool = False) -> tuple[int, bytes]:
        """Run a script of ours, with `given` as its stdin. Returns its exit code and stdout."""

    async def stat(self, path: str) -> FileInfo | None:
        code, printed = await self.shell(f'{self._located(path)}; stat -c "%f %s ./" "$path"')
        found = _LISTED.match(printed)
        return _info(found) if found and not code else None

    async def list_folder(self, path: str) -> dict[str, FileInfo]:
        script = '[ ! -L "$path" ] && cd "$path" && find . -mindepth 1 -maxdepth 1 -exec stat -c "%f %s %n//" {} +'
        _, printed = await self.shell(f"{self._located(path)}; {script}")
        listed = filter(None, map(_LISTED.fullmatch, printed.split(b"//\n")))
        return {os.fsdecode(found[3]): _info(found) for found in listed}

    async def read(self, path: str) -> Entry | None:
        code, printed = await self.shell(f"""{self._located(path)}
            if [ -L "$path" ]; then echo {LINK}; readlink -n "$path"; exit; fi
            [ -f "$path" ] && [ "$(stat -c %s "$path")" -le {MAX_CHANGED_BYTES} ] || exit 1
            if [ -x "$path" ]; then echo {EXECUTABLE}; else echo {PLAIN}; fi
            cat "$path" || exit {_UNREADABLE}""")
        if code == _UNREADABLE:
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), path)
        mode, _, content = printed.partition(b"\n")
        return Entry(content, int(mode)) if mode.isdigit() and not code else None

    async def write(self, changes: Changes, folder: str = ".") -> None:
        if not changes:
            return
        # A link or a file where a folder should be is replaced. Sorted, a folder comes before what it holds.
        parents = sorted({str(parent) for path in changes for parent in PurePosixPath(path).parents[:-1]})
        steps = [f"cd {shlex.quote(str(PurePosixPath(self.spec.workdir, folder)))}"]
        steps += [f'for p in {some}; do [ ! -L "$p" ] && [ -d "$p" ] || rm -f "$p"; done' for some in _quoted(parents)]
        steps += [f"rm -rf {some}" for some in _quoted(list(changes))]
        steps += ["tar -xmopf -"] if any(changes.values()) else []
        code, printed = await self.shell("set -e; exec 2>&1\n" + "\n".join(steps), _archive(changes))
        if code:
            raise PermissionError(errno.EACCES, printed.decode(errors="replace").partition("\n")[0][:300])

    async def add_folder(self, path: str) -> None:
        code, printed = await self.shell(f"exec 2>&1; {emptied(path)} && chmod 777 {shlex.quote(path)}", as_root=True)
        if code and await self.list_folder(path):
            raise PermissionError(errno.EACCES, printed.decode(errors="replace")[:300], path)

    async def changes(self) -> Changes:
        snapshot = self.spec.snapshot.folder
        enter = f"cd {shlex.quote(self.spec.workdir)} || exit 1"
        code, listing = await self.shell(f"{enter}\n{_LIST_FILES}")
        if code:
            raise UnusableChanges("made the repository's files unreadable")
        touched, removed = await anyio.to_thread.run_sync(touched_paths, snapshot, listing)
        entries: Changes = dict.fromkeys(removed)
        if touched:
            code, archives = await self.shell("\n".join([enter, *(f"tar -cf - {some}" for some in _quoted(touched))]))
            entries |= _entries(archives, touched)
        return await anyio.to_thread.run_sync(without_unchanged, entries, snapshot)

    def _located(self, path: str) -> str:
        """Shell code that sets `$path`, or exits if the path goes through `..` or a link."""
        inside = PurePosixPath(self.spec.workdir, path)
        if ".." in inside.parts:
            return "exit 1"
        own = (parent for parent in inside.parents if not PurePosixPath(self.spec.workdir).is_relative_to(parent))
        checks = "".join(f"[ -L {shlex.quote(str(parent))} ] && exit 1; " for parent in own)
        return f"{checks}path={shlex.quote(str(inside))}"


def emptied(path: str) -> str:
    """Shell code that leaves an empty folder at this path, which may be a mount point."""
    quoted = shlex.quote(path)
    return f"{{ rm -rf {quoted} 2>/dev/null; mkdir -p {quoted}; }}"


def _quoted(paths: Sequence[str]) -> Iterator[str]:
    """The relative paths as shell arguments, in lists that are short enough for one command."""
    for start in range(0, len(paths), _PATHS_A_COMMAND):
        yield shlex.join(f"./{path}" for path in paths[start : start + _PATHS_A_COMMAND])


def _info(listed: re.Match[bytes]) -> FileInfo:
    mode = int(listed[1], 16) & 0xFFFF
    if stat.S_ISREG(mode):
        return FileInfo("file", int(listed[2]))
    if stat.S_ISDIR(mode):
        return FileInfo("folder", 0)
    return FileInfo("link" if stat.S_ISLNK(mode) else "other", 0)


def _archive(changes: Changes) -> bytes:
    """A tar archive of the files and links that `changes` writes."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=tarfile.GNU_FORMAT) as archive:
        for path, entry in changes.items():
            member = tarfile.TarInfo(path)
            if entry and entry.mode == LINK:
                member.type = tarfile.SYMTYPE
                member.linkname = os.fsdecode(entry.content)
                archive.addfile(member)
            elif entry:
                member.mode = stat.S_IMODE(entry.mode)
                member.size = len(entry.content)
                archive.addfile(member, io.BytesIO(entry.content))
    return buffer.getvalue()


def _entries(archives: bytes, paths: Iterable[str]) -> Changes:
    """The files and links at these paths, from tar archives that follow one another."""
    found: Changes = {}
    try:
        with tarfile.open(fileobj=io.BytesIO(archives), mode="r:", ignore_zeros=True) as archive:
            for member in archive:
                if member.issym():
                    found[member.name] = Entry(os.fsencode(member.linkname), LINK)
                elif member.islnk():
                    found[member.name] = found[member.linkname]
                elif member.isreg() and not member.issparse():
                    content = archives[member.offset_data : member.offset_data + member.size]
                    found[member.name] = Entry(content, EXECUTABLE if member.mode & stat.S_IXUSR else PLAIN)
        return {path: found[f"./{path}"] for path in paths}
    except (tarfile.TarError, KeyError) as error:
        raise UnusableChanges(f"made a file unreadable ({error})") from error
