"""Reading text files in the encodings that editors save, and writing files atomically."""

import codecs
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from swe_events.errors import RunError


def read_text(path: Path, max_bytes: int) -> str:
    """Read a UTF-8 or UTF-16 file and normalise its line endings. Raises `RunError` if unreadable or too large."""
    try:
        with path.open("rb") as file:
            data = b"" if os.fstat(file.fileno()).st_size > max_bytes else read_at_most(file, max_bytes + 1)
            if max(len(data), os.fstat(file.fileno()).st_size) > max_bytes:
                raise RunError(f"{path} is larger than the limit of {max_bytes:,} bytes")
    except OSError as error:
        raise RunError(f"cannot read {path}: {error.strerror}; check the path") from error
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise RunError(f"{path} line {line}: not UTF-8 text; save the file as UTF-8") from error
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_at_most(file: IO[bytes], limit: int) -> bytes:
    """Read up to `limit` bytes. Unlike `file.read(limit)`, this takes only as much memory as there is to read."""
    pieces = []
    while piece := file.read(min(limit, 1 << 20)):
        pieces.append(piece)
        limit -= len(piece)
    return b"".join(pieces)


def require_new_or_empty(folder: Path) -> None:
    """Raise `RunError` if the path is a file, or a folder that is not empty."""
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise RunError(f"{folder} already exists; give a new or empty folder")


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a scratch path, for a file or a folder, that becomes `path` only if the block succeeds."""
    path = path.absolute()
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        yield scratch
        scratch.replace(path)
    finally:
        if scratch.is_dir():
            shutil.rmtree(scratch)
        scratch.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Write a UTF-8 file atomically."""
    with atomic_write(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def cache_folder() -> Path:
    """Where downloads shared by all runs are kept."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "swe-events"
