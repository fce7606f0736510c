"""The text of each token, from the tokenizer that version 0 carries."""

from functools import cached_property

import structlog
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from swe_events.errors import one_line
from swe_events.store import MissingObject, Store
from swe_events.weights.chain import fetch_from, read_manifest

log = structlog.get_logger(__name__)


class Vocabulary:
    def __init__(self, store: Store) -> None:
        self._store = store

    def texts(self, ids: list[int]) -> list[str]:
        """A character that spans tokens goes with its last. A token that cannot be named is shown by its id."""
        tokenizer, stream, texts = self._tokenizer, DecodeStream(skip_special_tokens=False), []
        size = tokenizer.get_vocab_size() if tokenizer else 0
        for token in ids:
            try:
                texts.append((stream.step(tokenizer, token) or "") if tokenizer and token < size else f"[{token}]")
            except Exception:  # It is this library's only kind, for a token that changes the text before it.
                stream = DecodeStream(skip_special_tokens=False)
                texts.append(f"[{token}]")
        return texts

    @cached_property
    def _tokenizer(self) -> Tokenizer | None:
        try:
            snapshot = read_manifest(self._store, 0).snapshot
            blob = snapshot and snapshot.files.get("tokenizer.json")
            return Tokenizer.from_buffer(fetch_from(self._store)(blob)) if blob else None
        except (MissingObject, ValueError) as error:
            log.warning("no tokenizer; tokens are shown by id", reason=one_line(error))
            return None
