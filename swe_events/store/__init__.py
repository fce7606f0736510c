"""The object store: weights, checkpoints, and payloads too large for a Kafka record."""

from pathlib import Path

from swe_events.config import Config
from swe_events.errors import RunError
from swe_events.store.folder import FolderStore
from swe_events.store.interface import MissingObject, Store

__all__ = ["MissingObject", "Store", "open_store"]


def open_store(config: Config) -> Store:
    if "://" in config.store.url:
        raise RunError(f"store.url {config.store.url} is not supported; give a folder")
    return FolderStore(Path(config.store.url))
