"""Running a model in pieces through its own cache, for the models that tree attention cannot compute.

The model's own code then does windows, sinks, caps, sparse attention and recurrence. Nothing here knows what a cache
holds: it is any structure of tensors that `transformers` returns from one pass and takes in the next.
"""

import copy
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from swe_events.models.head import run_to_head

Cache = dict[str, Any]
"""A model's cache, under the name of the argument that takes it. Empty at the start of a sequence."""
Place = tuple[Any, ...]
"""Where a tensor is in a cache: the keys, indices and attributes that lead to it."""

_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")


def run_piece(model: PreTrainedModel, tokens: Tensor, cache: Cache | None) -> tuple[Tensor, Cache]:
    """The head's input for a sequence's next tokens, [tokens, hidden], and the cache after them.

    `cache` may be changed in place. With None, the tokens are a whole sequence, and no cache is made.
    """
    hidden, output = run_to_head(model, input_ids=tokens[None], use_cache=cache is not None, **cache or {})
    names = [name for name in output if name in _CACHE_NAMES]
    return hidden, {name: output[name] for name in names[:1]}


class _Parts(NamedTuple):
    """A saved tensor: its parts, to be joined along `dim`. All but the last belong to earlier saved caches."""

    parts: tuple[Tensor, ...]
    dim: int = 0

    def joined(self) -> Tensor:
        return torch.cat(self.parts, self.dim) if len(self.parts) > 1 else self.parts[0].clone()


class SavedCache:
    """A cache as it was after some tokens, from which any number of continuations can start.

    A tensor that only grew since `earlier`, as keys and values do, is stored as its new part. So the saved caches along
    a sequence take memory in proportion to its length, and not to the square.
    """

    def __init__(self, cache: Cache, earlier: "SavedCache | None") -> None:
        self._tensors: dict[Place, _Parts] = {}

        def save(place: Place, tensor: Tensor) -> _Parts:
            with torch.no_grad():
                self._tensors[place] = _in_parts(tensor, earlier._tensors.get(place) if earlier else None)
            return self._tensors[place]

        self._structure = _replace(cache, Tensor, save)

    def restore(self) -> Cache:
        """A copy of the cache. Gradients that reach it are kept with the saved caches that own its parts."""
        cache: Cache = _replace(self._structure, _Parts, lambda _, saved: saved.joined())
        return cache

    def owed(self, recomputed: Cache) -> Tensor | float:
        """A number whose backward pass sends this cache's gradients on into `recomputed`, its copy with a graph."""
        terms = []
        for place, tensor in _tensors(recomputed).items():
            parts, dim = self._tensors[place]
            if parts[-1].grad is not None:
                size = parts[-1].shape[dim]
                terms.append((tensor.narrow(dim, -size, size) * parts[-1].grad).sum())
        return sum(terms)


class CachedChunk:
    """One chunk of a prefix tree that has a single run of tokens, computed through the model's own cache.

    Call it twice: without gradients, to give later chunks their cache, and with them once those chunks have gone back.
    Keeping the first call's graph would keep a copy of all earlier keys and values for each chunk.
    """

    def __init__(self, parent: "CachedChunk | None", *, has_children: bool) -> None:
        self._before: SavedCache | None = parent._after if parent else None
        self._after: SavedCache | None = None
        self._has_children = has_children
        self.owed: Tensor | float = 0
        """After the second call, the term to add to the loss for what later chunks owe to this one's cache."""

    def __call__(self, model: PreTrainedModel, tokens: Tensor, positions: Tensor) -> Tensor:
        """The head's input for the chunk's tokens, [tokens, hidden]. The model takes positions from its cache."""
        cache = self._before.restore() if self._before else {}
        with _safe_from_overwriting(cache):
            hidden, cache = run_piece(model, tokens, cache if cache or self._has_children else None)
        if self._after:
            self.owed = self._after.owed(cache)
        elif self._has_children:
            self._after = SavedCache(cache, self._before)
        return hidden


def _in_parts(tensor: Tensor, earlier: _Parts | None) -> _Parts:
    """Save a tensor as an extension of its earlier self if it is one, and otherwise whole."""
    if earlier and earlier.parts[0].dim() == tensor.dim():
        before = earlier.joined()
        grown = [dim for dim in range(tensor.dim()) if tensor.shape[dim] > before.shape[dim]]
        if len(grown) == 1 and (len(earlier.parts) == 1 or grown == [earlier.dim]):
            [dim] = grown
            old, new = tensor.tensor_split([before.shape[dim]], dim)
            if old.dtype == before.dtype and torch.equal(old, before):
                return _Parts((*earlier.parts, _leaf(new)), dim)
    return _Parts((_leaf(tensor),))


def _leaf(tensor: Tensor) -> Tensor:
    """A copy that collects its gradient. That is in fp32, as many chunks add to it."""
    leaf = tensor.detach().clone()
    if leaf.is_floating_point() and leaf.dim() and not leaf.is_inference():
        leaf.requires_grad_().grad_dtype = torch.float32
    return leaf


def _safe_from_overwriting(cache: Cache) -> AbstractContextManager[None]:
    """Make autograd save copies of the cache's tensors, as recurrent layers write their new state over the old one."""
    addresses = {tensor.untyped_storage().data_ptr() for tensor in _tensors(cache).values()}

    def save(tensor: Tensor) -> Tensor:
        return tensor.detach().clone() if tensor.untyped_storage().data_ptr() in addresses else tensor.detach()

    return torch.autograd.graph.saved_tensors_hooks(save, lambda saved: saved)


def _tensors(cache: Cache) -> dict[Place, Tensor]:
    found: dict[Place, Tensor] = {}
    _replace(cache, Tensor, found.setdefault)
    return found


def _replace(value: Any, kind: type, replacement: Callable[[Place, Any], Any], place: Place = ()) -> Any:
    """Copy a structure of containers and objects, with each value of the type `kind` replaced."""
    if isinstance(value, kind):
        return replacement(place, value)
    if isinstance(value, list | tuple):
        return type(value)(_replace(item, kind, replacement, (*place, n)) for n, item in enumerate(value))
    is_object = hasattr(value, "__dict__") and not isinstance(value, PreTrainedConfig | nn.Module | type)
    if not is_object and not isinstance(value, dict):
        return value
    copied = copy.copy(value)
    entries = copied if isinstance(copied, dict) else vars(copied)
    for key, item in entries.items():
        entries[key] = _replace(item, kind, replacement, (*place, key))
    return copied
