"""The three ways to compute a model on a prefix tree, behind one interface. `self_check.py` chooses among them."""

import sys
from collections.abc import Callable, Mapping, Sequence
from enum import StrEnum
from typing import Any

import numpy as np
from torch import Tensor
from transformers import PreTrainedModel

from swe_events.models.attention import Attention, run_layers
from swe_events.models.prefix_tree import ChunkedRuns, ChunkedTree, PrefixTree, TokenSequence, TreeChunk, Weights
from swe_events.models.stock_cache import CachedChunk
from swe_events.models.tree_attention import TreeAttention

CACHE_ALIGNMENT = 16
"""The least length of a chunk that others continue. It keeps a group whose answers start alike to few passes."""


class Method(StrEnum):
    """How a model is computed, from the fastest to the most general."""

    TREE = "tree attention"
    """Our attention in the model's layers. One pass takes many branches of a tree, or many requests."""
    CACHE = "own cache"
    """The model as it is, on one run of tokens a pass, continuing from its own cache."""
    WHOLE = "whole sequences"
    """The model as it is, from the first token in every pass."""

    def chunked(
        self, sequences: Sequence[TokenSequence], max_tokens: int, weights: Weights = np.ones_like
    ) -> ChunkedTree:
        """The sequences' prefix tree, in chunks that this method can compute."""
        if self is Method.TREE:
            return ChunkedTree(PrefixTree(sequences), max_tokens, weights)
        return ChunkedRuns(PrefixTree(sequences, CACHE_ALIGNMENT if self is Method.CACHE else sys.maxsize), max_tokens)

    def start(
        self,
        chunk: TreeChunk,
        earlier: Mapping[int, Any],
        distribute: Callable[[Attention, int], Attention] = lambda attention, _: attention,
    ) -> "ChunkPass":
        """A chunk's pass, after the `earlier` ones on its path. `distribute` spreads attention over ranks."""
        if self is Method.TREE:
            return TreePass(chunk, earlier, distribute)
        parent = None if chunk.parent is None else earlier[chunk.parent]
        return CachedChunk(parent, has_children=chunk.last_reader > chunk.number)


class TreePass:
    """One chunk of a prefix tree, computed with tree attention. Its graph is kept until its backward pass."""

    owed = 0.0
    """Nothing: the attention's own backward pass adds what later chunks owe to this one's keys and values."""

    def __init__(
        self, chunk: TreeChunk, earlier: Mapping[int, "TreePass"], distribute: Callable[[Attention, int], Attention]
    ) -> None:
        self._own: TreeAttention = TreeAttention(chunk, {number: other._own for number, other in earlier.items()})
        self._distributed = distribute(self._own, chunk.size)

    def __call__(self, model: PreTrainedModel, tokens: Tensor, positions: Tensor) -> Tensor:
        """The head's input for the chunk's tokens, [tokens, hidden]."""
        return run_layers(model, tokens, positions, self._distributed)


ChunkPass = TreePass | CachedChunk
