"""Where a node gathers pieces until their shards are whole."""

import os
import shutil
from pathlib import Path

from swe_events.cluster.pieces import Piece
from swe_events.weights.manifest import Blob
from swe_events.weights.tensors import BadWeights, digest


class Shelf:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def put(self, piece: Piece, data: bytes) -> None:
        if len(data) != piece.size:
            raise BadWeights(f"{piece.key} is truncated: it ends before byte {piece.start + piece.size:,}")
        self._folder.mkdir(parents=True, exist_ok=True)
        with os.fdopen(os.open(self._path(piece.key), os.O_CREAT | os.O_WRONLY, 0o600), "wb") as file:
            file.seek(piece.start)
            file.write(data)

    def get(self, piece: Piece) -> bytes:
        with self._path(piece.key).open("rb") as file:
            file.seek(piece.start)
            return file.read(piece.size)

    def fetch(self, blob: Blob) -> bytes:
        return blob.verified(self._path(blob.key).read_bytes())

    def clear(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def _path(self, key: str) -> Path:
        return self._folder / digest(key.encode()).hex()
