"""Find, apply and diff the changes between a snapshot and a working copy. No link is ever followed.

The snapshot is the folder of a task's starting files, and the working copy is the one that an agent has edited.
"""

import difflib
import os
import re
import shutil
import stat
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from swe_events.events.repository import Blob, Files, content_of
from swe_events.rollout.workspace.host import ProgramFailed, git

MAX_CHANGED_BYTES = 256 << 20
MAX_CHANGED_FILES = 20_000
MAX_DEPTH = 64
PLAIN, EXECUTABLE, LINK = 0o100644, 0o100755, 0o120000
LEFTOVERS = {".git", "__pycache__", ".pytest_cache", ".mypy_cache", ".ruff_cache", ".hypothesis"}
"""Folders that tools write by themselves, which do not count as changes."""
_MAX_DIFFED_LINES = 20_000


@dataclass(frozen=True)
class Entry:
    """A file or a symbolic link, with its git mode."""

    content: bytes
    """The file's bytes, or the link's target."""
    mode: int = PLAIN

    def lines(self) -> list[str]:
        """The lines with their endings, split only at line feeds, as git splits them."""
        return re.findall(r"[^\n]*\n|[^\n]+", self.content.decode(errors="replace"))

    @property
    def is_text(self) -> bool:
        return b"\0" not in self.content and self.content.decode(errors="ignore").encode() == self.content


Changes = dict[str, Entry | None]
"""The new entry for each relative path. None deletes a file."""


class UnusableChanges(Exception):
    """The changes cannot be read or applied, or are too large. The agent caused that, so the episode scores 0."""


def as_changes(files: Files) -> Changes:
    """The changes that write a task's `files`."""
    return {
        path: Entry(content_of(file), EXECUTABLE if isinstance(file, Blob) and file.executable else PLAIN)
        for path, file in files.items()
    }


def touched_paths(snapshot: Path, listing: bytes) -> tuple[list[str], list[str]]:
    """The files that may have changed since `snapshot`, and those that are gone. New git-ignored ones are left out.

    `listing` has a line for each file and link of the working copy, as `stat -c '%f %s %Y %n//'` prints it.
    """
    before = _listing(snapshot)
    after = set(listing.split(b"//\n")[:-1])
    sizes = dict(map(_path_and_size, after - before))
    replaced = {_path_and_size(line)[0] for line in before - after}
    touched = sizes.keys() - _ignored(snapshot, sizes.keys() - replaced)
    if len(touched) > MAX_CHANGED_FILES or sum(sizes[path] for path in touched) > MAX_CHANGED_BYTES:
        raise UnusableChanges(f"changed over {MAX_CHANGED_FILES:,} files or {MAX_CHANGED_BYTES >> 20} MiB")
    return sorted(touched), sorted(replaced - touched)


def without_unchanged(entries: Changes, snapshot: Path) -> Changes:
    """The entries that differ from the snapshot's, sorted by path."""
    return {path: entries[path] for path in sorted(entries) if entries[path] != read_entry(snapshot, path)}


def changes_of_diffs(snapshot: Path, *diffs: str, keep_ignored: bool = False) -> Changes:
    """The changes that the diffs, in turn, make to `snapshot`. Raises `UnusableChanges` if one does not apply.

    Caches and new git-ignored files are left out, unless `keep_ignored`.
    """
    patches = [diff.encode(errors="replace") + (b"" if diff.endswith("\n") else b"\n") for diff in diffs]
    with tempfile.TemporaryDirectory(prefix="swe-events-diff-") as scratch:
        work = Path(scratch).resolve()
        git(work, "init", "--quiet", "--template=")  # Or git would take a repository above this folder for ours.
        try:
            paths = {path for patch in patches for path in _paths_in(patch, work)}
            originals = {path: read_entry(snapshot, path) for path in paths}
            apply_changes({path: entry for path, entry in originals.items() if entry}, work)
            for patch in patches:
                git(work, "apply", "--ignore-whitespace", "--whitespace=nowarn", "-", given=patch)
        except ProgramFailed as error:
            raise UnusableChanges(f"the diff does not apply ({error})") from error
        if not keep_ignored:
            paths -= _ignored(snapshot, {path for path in paths if not originals[path]})
            paths = {path for path in paths if not LEFTOVERS.intersection(path.split("/"))}
        return without_unchanged({path: read_entry(work, path) for path in paths}, snapshot)


def read_entry(folder: Path, path: str) -> Entry | None:
    """Read a file or link in `folder`. None if it is missing, of another type, too large or behind a link."""
    file = folder / path
    if os.path.realpath(file.parent) != str(folder.resolve() / Path(path).parent) or not os.path.lexists(file):
        return None
    status = file.lstat()
    if stat.S_ISLNK(status.st_mode):
        return Entry(os.fsencode(os.readlink(file)), LINK)  # noqa: PTH115  Path would normalise it.
    if not stat.S_ISREG(status.st_mode) or status.st_size > MAX_CHANGED_BYTES:
        return None
    return Entry(file.read_bytes(), EXECUTABLE if status.st_mode & stat.S_IXUSR else PLAIN)


def apply_changes(changes: Changes, folder: Path) -> None:
    """Write the changes into `folder`, deletions first. Anything in the way is replaced, links to folders included."""
    for path, entry in sorted(changes.items(), key=lambda change: change[1] is not None):
        for parent in reversed(Path(path).parents[:-1]):
            if (folder / parent).is_symlink() or not (folder / parent).is_dir():
                remove_tree(folder / parent)
                (folder / parent).mkdir()
        file = folder / path
        remove_tree(file)
        if entry and entry.mode == LINK:
            file.symlink_to(os.fsdecode(entry.content))
        elif entry:
            file.write_bytes(entry.content)
            file.chmod(stat.S_IMODE(entry.mode))


def remove_tree(path: Path) -> None:
    """Remove a file, link or folder, if it exists."""
    if path.is_symlink() or not path.is_dir():
        path.unlink(missing_ok=True)
        return
    try:
        shutil.rmtree(path)
    except (OSError, RecursionError):  # Fall back to `rm` for read-only or very deeply nested folders.
        subprocess.run(["chmod", "-R", "u+rwX", path], capture_output=True)
        subprocess.run(["rm", "-rf", path], capture_output=True)


def to_patch(changes: Changes, snapshot: Path) -> str:
    """The changes as a diff for `git apply`. Files that are not UTF-8 text, or have unprintable names, are left out."""
    parts = []
    for path, new in changes.items():
        old = read_entry(snapshot, path)
        if path.isprintable() and all(entry.is_text for entry in (old, new) if entry):
            retyped = old and new and (old.mode == LINK) != (new.mode == LINK)
            if retyped:  # A file that became a link, or the reverse, is written as a deletion and a creation.
                parts += [_diff(path, old, None), _diff(path, None, new)]
            else:
                parts.append(_diff(path, old, new))
    return "".join(parts)


def to_reverse_patch(changes: Changes, snapshot: Path) -> str:
    """The diff that undoes changes to plain text files."""
    return "".join(_diff(path, new, read_entry(snapshot, path)) for path, new in changes.items())


def diff_lines(old: Entry | None, new: Entry | None) -> list[str]:
    """The hunks of a unified diff."""
    before = old.lines() if old else []
    after = new.lines() if new else []
    # Write a huge file as one hunk that replaces every line, since difflib could take minutes.
    if before and after and len(before) + len(after) > _MAX_DIFFED_LINES:
        header = f"@@ -1,{len(before)} +1,{len(after)} @@\n"
        return [header, *(f"-{line}" for line in before), *(f"+{line}" for line in after)]
    return list(difflib.unified_diff(before, after))[2:]


def _diff(path: str, old: Entry | None, new: Entry | None) -> str:
    text = f"diff --git a/{path} b/{path}\n"
    hunks = diff_lines(old, new)
    if old and new:
        if old.mode != new.mode:
            text += f"old mode {old.mode:o}\nnew mode {new.mode:o}\n"
    elif entry := old or new:
        text += f"{'deleted' if old else 'new'} file mode {entry.mode:o}\n"
    if hunks:
        text += f"--- {f'a/{path}' if old else os.devnull}\n+++ {f'b/{path}' if new else os.devnull}\n"
    return text + "".join(line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n" for line in hunks)


def _paths_in(patch: bytes, folder: Path) -> Iterator[str]:
    """The paths that a diff reads or writes. Only the reverse of a rename lists the old one."""
    for direction in ([], ["--reverse"]):
        for line in git(folder, "apply", "--numstat", "-z", *direction, "-", given=patch).split(b"\0")[:-1]:
            yield _checked(os.fsdecode(line.split(b"\t", 2)[2]))


def _path_and_size(line: bytes) -> tuple[str, int]:
    found = re.fullmatch(rb"\w+ (\d{1,20}) -?\d+ \./(.*)", line, re.DOTALL)
    if not found:
        raise UnusableChanges("made the repository's files unreadable")
    return _checked(os.fsdecode(found[2])), int(found[1])


def _checked(path: str) -> str:
    parts = path.split("/")
    if len(parts) > MAX_DEPTH or len(os.fsencode(path)) > 2000 or any(len(os.fsencode(part)) > 255 for part in parts):
        raise UnusableChanges("nested folders too deeply, or made a name too long")
    if "\0" in path or {"", ".", "..", ".git"}.intersection(parts):
        raise UnusableChanges(f"named {path[:100]!r}, which is outside the repository's files")
    return path


@lru_cache(maxsize=16)
def _listing(snapshot: Path) -> frozenset[bytes]:
    """A line for each of a snapshot's files and links, with its mode, size and time. Equal lines mean equal files."""
    lines = set()
    pending = ["."]
    while pending:
        parent = pending.pop()
        with os.scandir(snapshot / parent) as entries:
            for entry in entries:
                path = f"{parent}/{entry.name}"
                if entry.name in LEFTOVERS:
                    continue
                if entry.is_dir(follow_symlinks=False):
                    pending.append(path)
                elif entry.is_symlink() or entry.is_file():
                    status = entry.stat(follow_symlinks=False)
                    lines.add(
                        b"%x %d %d %s" % (status.st_mode, status.st_size, status[stat.ST_MTIME], os.fsencode(path))
                    )
    return frozenset(lines)


def _ignored(snapshot: Path, paths: set[str]) -> set[str]:
    """Those of `paths` that the snapshot's .gitignore ignores."""
    if paths and (snapshot / ".gitignore").exists():
        with suppress(ProgramFailed):  # `git check-ignore` exits with 1 when no path is ignored.
            given = b"".join(os.fsencode(f"./{path}\0") for path in paths)
            listed = git(snapshot, "check-ignore", "-z", "--stdin", given=given)
            return {path.removeprefix("./") for path in os.fsdecode(listed).split("\0")}
    return set()
