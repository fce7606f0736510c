"""The local engine's forward pass for a model that runs on its own cache: one request at a time.

A node is one token in the prefix cache, and a path is the nodes of a request's tokens. Such a model's state cannot be
cut back to an earlier token, so it is saved at some nodes, and a request goes on from the last of them on its path.
"""

from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from swe_events.engines.local.prefix_cache import CachedToken
from swe_events.models.routers import Routers
from swe_events.models.stock_cache import Cache, SavedCache, run_piece

_PIECE_TOKENS = 512
_MAX_SAVED = 1024
"""The most states to keep. Each holds a whole copy of any recurrent state and window."""


class _Live(NamedTuple):
    """A cache that the next pass may change in place, and the last state that was saved on the way to it."""

    cache: Cache
    saved: SavedCache | None


class SequentialPasses:
    """Computes nodes through the model's own cache, or from their first token if not `use_cache`."""

    def __init__(self, model: PreTrainedModel, routers: Routers, *, use_cache: bool) -> None:
        self.recomputed_tokens = 0
        """How many nodes went through the model again, because no state was saved after them."""
        self._model = model
        self._routers = routers
        self._use_cache = use_cache
        self._live: dict[CachedToken, _Live] = {}
        self._saved: WeakKeyDictionary[CachedToken, SavedCache] = WeakKeyDictionary()
        """Least recently used first. A state goes when the prefix cache evicts its node."""

    def compute(self, path: list[CachedToken], start: int, stop: int) -> tuple[Tensor, Tensor | None]:
        """The head's input and the experts, [nodes, layers, k], for nodes `start` to `stop` of the path."""
        position, (cache, saved) = self._resume(path, start)
        self.recomputed_tokens += start - position
        while self._use_cache and position < start:
            end = min(start, position + _PIECE_TOKENS)
            _, cache = self._run(path[position:end], cache)
            position = end
            saved = self._save(path[end - 1], _Live(cache, saved))
        hidden, cache = self._run(path[position:stop], cache)
        if self._use_cache:
            if stop - start > 1:  # Others are likely to share a prompt.
                saved = self._save(path[stop - 1], _Live(cache, saved))
            self._live[path[stop - 1]] = _Live(cache, saved)
        experts = self._routers.own_choices()[start - position :] if self._routers.layers else None
        return hidden[start - position :], experts

    def save_all_but(self, continued: set[CachedToken]) -> None:
        """Save the live caches that no request is decoding from. A reply's end is where the next turn will start."""
        for node in [node for node in self._live if node not in continued]:
            live = self._live.pop(node)
            if node not in self._saved:
                self._save(node, live)

    def _resume(self, path: list[CachedToken], start: int) -> tuple[int, _Live]:
        """The last position up to `start` that there is a cache for, and that cache."""
        if start and path[start - 1] in self._live:
            return start, self._live.pop(path[start - 1])
        for position in range(start if self._use_cache else 0, 0, -1):
            saved = self._saved.pop(path[position - 1], None)
            if saved:
                self._saved[path[position - 1]] = saved
                return position, _Live(saved.restore(), saved)
        return 0, _Live({}, None)

    def _run(self, nodes: list[CachedToken], cache: Cache) -> tuple[Tensor, Cache]:
        device = self._model.device
        # Nodes that were computed before keep their experts, as those are what the trainer is told.
        known = [node.experts for node in nodes if node.experts is not None]
        forced = torch.tensor(np.array(known, np.int64), device=device) if known else None
        tokens = torch.tensor([node.token for node in nodes], device=device)
        with self._routers.routing(forced):
            return run_piece(self._model, tokens, cache if self._use_cache else None)

    def _save(self, node: CachedToken, live: _Live) -> SavedCache:
        if len(self._saved) >= _MAX_SAVED:
            del self._saved[next(iter(self._saved))]
        self._saved[node] = SavedCache(live.cache, live.saved)
        return self._saved[node]
