"""A worker's progress through one partition of a shared topic, and the note that it commits for the next owner."""

from collections import Counter
from contextlib import suppress
from typing import Literal

from pydantic import BaseModel, ValidationError

_MAX_NOTE_BYTES = 4096
"""Kafka's default limit on the metadata of a committed offset."""


class Note(BaseModel):
    """The metadata of a committed offset."""

    schema_version: Literal[1] = 1
    done: list[int] = []
    """The offsets of finished records that lie beyond the committed offset."""
    tries: dict[int, int] = {}
    """For each unfinished offset, how many workers started the record and are still running it or have died."""


class PartitionProgress:
    """Tracks which records of a partition are waiting, running and done.

    Records finish in any order, but the committed offset stops at the first unfinished one. A `Note` lists the
    finished records after that offset.
    """

    def __init__(self) -> None:
        self._committed = self._delivered_up_to = 0
        self._waiting: set[int] = set()
        self._running: set[int] = set()
        self._done: set[int] = set()
        self.deaths = Counter[int]()
        """By offset, how many earlier workers died while running the record."""

    def adopt(self, committed: int, note: str) -> None:
        """Take over the partition from its committed offset and `Note` JSON. Kafka redelivers from that offset."""
        self._committed = self._delivered_up_to = max(0, committed)
        self._waiting.clear()
        with suppress(ValidationError):
            previous = Note.model_validate_json(note)
            self._done.update(previous.done)
            for offset in previous.tries.keys() - self._running:
                self.deaths[offset] = previous.tries[offset]

    def deliver(self, offset: int) -> bool:
        """Mark a fetched record as waiting. Return False instead if it is done, or already running on this worker."""
        self._delivered_up_to = offset + 1
        if offset in self._running or offset in self._done:
            return False
        self._waiting.add(offset)
        return True

    def start(self, offset: int) -> None:
        self._waiting.remove(offset)
        self._running.add(offset)

    def finish(self, offset: int) -> None:
        self._running.remove(offset)
        self._done.add(offset)
        del self.deaths[offset]

    def abandon(self, offset: int) -> None:
        """Stop counting a record as running here, though it is not done."""
        self._running.remove(offset)

    def checkpoint(self, *, clean_stop: bool = False) -> tuple[int, str]:
        """Return the offset and note to commit. The note is cut down until it fits the broker's limit.

        Unless `clean_stop` is set, each running record adds 1 to its count in `Note.tries`, in case this worker dies.
        """
        first = max(self._committed, min([self._delivered_up_to, *self._waiting, *self._running]))
        self._done = {offset for offset in self._done if offset >= self._committed}
        tries = self.deaths + Counter(() if clean_stop else self._running)
        done = sorted(offset for offset in self._done if offset >= first)
        tried = sorted(offset for offset in tries if offset >= first)
        kept = max(len(done), len(tried))
        while True:
            note = Note(done=done[:kept], tries={offset: tries[offset] for offset in tried[:kept]}).model_dump_json()
            if len(note) <= _MAX_NOTE_BYTES:
                return first, note
            kept //= 2

    def note_commit(self, offset: int) -> None:
        """Record that the broker has accepted a commit of this offset."""
        self._committed = offset
