"""Finding the stored objects that are missing, or that no longer match their checksums."""

from collections.abc import Iterable

from swe_events.errors import Outage, RunError, one_line
from swe_events.store import Store
from swe_events.weights.chain import fetch_from
from swe_events.weights.manifest import Blob
from swe_events.weights.tensors import in_parallel

_READS_AT_ONCE = 4


def is_damage(error: BaseException) -> bool:
    """Whether an error from reading the store is about what it holds, and not about reaching it."""
    return isinstance(error, RunError) and not isinstance(error, Outage)


def first_damage(store: Store, blobs: Iterable[Blob]) -> str | None:
    """What is wrong with the first of these objects that is damaged or missing. None if all are intact."""

    def check(blob: Blob) -> str | None:
        try:
            fetch_from(store)(blob)
        except RunError as error:
            if not is_damage(error):
                raise
            return one_line(error)
        return None

    return next(filter(None, in_parallel(check, blobs, _READS_AT_ONCE)), None)
