"""A store in a folder, on a local disk or a shared file system."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from swe_events.store.interface import MissingObject, StoreUnavailable, checked_key, holds


class FolderStore:
    """A `Store` that keeps each object as a file under `root`. Writes are fsynced unless `is_durable` is False."""

    def __init__(self, root: Path, *, is_durable: bool = True) -> None:
        self._flush = _flush if is_durable else lambda _: None
        self._root = root
        self.url = str(root)

    def check(self) -> None:
        nearest = next(folder for folder in (self._root, *self._root.absolute().parents) if folder.exists())
        if not nearest.is_dir():
            raise StoreUnavailable(f"the store cannot lie at {self.url}, as {nearest} is a file; choose a folder")

    def get(self, key: str, start: int = 0, stop: int | None = None) -> bytes:
        try:
            with self._path(key).open("rb") as file:
                size = os.fstat(file.fileno()).st_size
                file.seek(start)
                return file.read(max(0, (size if stop is None else min(stop, size)) - start))
        except (FileNotFoundError, IsADirectoryError, NotADirectoryError) as error:
            raise MissingObject(f"{key} is not in the store at {self.url}") from error

    def size(self, key: str) -> int | None:
        path = self._path(key)
        return path.stat().st_size if path.is_file() else None

    def put(self, key: str, data: bytes) -> None:
        with self._scratch_file(key, data) as scratch:
            scratch.replace(self._path(key))

    def put_if_absent(self, key: str, data: bytes) -> bool:
        with self._scratch_file(key, data) as scratch:
            try:
                # Use a hard link: unlike a rename, it fails if the key's file already exists.
                self._path(key).hardlink_to(scratch)
            except FileExistsError:
                return holds(self, key, data)
        return True

    def keys(self, folder: str) -> list[str]:
        found = (path for path in self._path(folder).rglob("[!.]*") if path.is_file())
        return sorted(path.relative_to(self._root).as_posix() for path in found)

    def delete(self, key: str) -> None:
        path = self._path(key)
        path.unlink(missing_ok=True)
        if path.parent != self._root:
            with suppress(OSError):
                path.parent.rmdir()

    def _path(self, key: str) -> Path:
        return self._root / checked_key(key)

    @contextmanager
    def _scratch_file(self, key: str, data: bytes) -> Iterator[Path]:
        """Write `data` to a hidden file in the key's folder, for the block to move into place, then fsync."""
        folder = self._path(key).parent
        is_new_folder = not folder.exists()
        folder.mkdir(parents=True, exist_ok=True)
        scratch = folder / f".{secrets.token_hex(8)}.partial"
        try:
            scratch.write_bytes(data)
            self._flush(scratch)
            yield scratch
            self._flush(folder)
            if is_new_folder:
                self._flush(folder.parent)
        finally:
            scratch.unlink(missing_ok=True)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
