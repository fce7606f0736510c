"""The object store's interface and errors."""

import re
from typing import Protocol

from swe_events.errors import Outage, RunError

_KEY = re.compile(r"\w[\w.-]*(/\w[\w.-]*)*", re.ASCII)


class MissingObject(RunError):
    """The store has no object under a key."""


class StoreUnavailable(Outage):
    """The store does not answer, or refuses the request."""


class Store(Protocol):
    """An object store: bytes under keys that look like paths. Its methods block, so services call them in threads."""

    url: str

    def check(self) -> None:
        """Raise `StoreUnavailable` if the store cannot be used. Unlike the other calls, this never retries."""

    def get(self, key: str, start: int = 0, stop: int | None = None) -> bytes:
        """Read the bytes from `start` up to `stop`, or up to the object's end if sooner. Raises `MissingObject`."""

    def size(self, key: str) -> int | None:
        """The object's size, or None if there is none."""

    def put(self, key: str, data: bytes) -> None:
        """Write durably and atomically: a reader sees the whole object or none of it."""

    def put_if_absent(self, key: str, data: bytes) -> bool:
        """Like `put`, but never overwrite, even in a race. Return True if the key now holds `data`."""

    def keys(self, folder: str) -> list[str]:
        """Every key below `folder`, sorted."""

    def delete(self, key: str) -> None:
        """Remove the object, if there is one."""


def holds(store: Store, key: str, data: bytes) -> bool:
    """Whether the key holds exactly `data`. Its object may have been deleted a moment ago."""
    try:
        return store.get(key, 0, len(data) + 1) == data
    except MissingObject:
        return False


def checked_key(key: str) -> str:
    """Return the key if it is valid, or raise `MissingObject`.

    Keys arrive in events and manifests, so one such as `../x` must not lead out of the store.
    """
    if len(key) > 512 or not _KEY.fullmatch(key):
        raise MissingObject(f"{key[:80]!r} is not a valid store key")
    return key
