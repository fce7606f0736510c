"""One forward pass over the nodes of many prefix trees, packed end to end with no padding.

It plugs into `transformers` as an attention function, so the model's own code does the rest.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, PreTrainedModel

from swe_events.models.prefix_tree import NewNodes

IMPLEMENTATION = "swe_events_tree"


class KVCache:
    """One slot for each node, in every layer. It grows on demand."""

    def __init__(self) -> None:
        self._layers: dict[int, Tensor] = {}
        self._free: list[int] = []
        self._capacity = 0

    def allocate(self, count: int) -> list[int]:
        if count > len(self._free):
            extra = max(count, self._capacity // 2, 256)
            self._free = [*reversed(range(self._capacity, self._capacity + extra)), *self._free]
            self._capacity += extra
        return [self._free.pop() for _ in range(count)]

    def release(self, slots: list[int]) -> None:
        self._free += slots

    def write(self, layer: int, slots: Tensor, new: Tensor) -> Tensor:
        stored = self._layers.get(layer, new[:0])
        if len(stored) < self._capacity:
            stored = torch.cat([stored, new.new_zeros(self._capacity - len(stored), *new.shape[1:])])
        self._layers[layer] = stored.index_copy_(0, slots, new)
        return stored


class _Bucket(NamedTuple):
    """Trees of like size, padded to attend in one call."""

    queries: Tensor  # [trees, queries], rows of the packed input
    keys: Tensor  # [trees, keys], cache slots
    mask: Tensor  # [trees, 1, queries, keys]


@dataclass
class _Layout:
    buckets: list[_Bucket]
    unpadded: Tensor
    """Where each packed row lies in the buckets' outputs."""
    new_slots: Tensor
    cache: KVCache | None


def forward_trees(
    model: PreTrainedModel, trees: Sequence[NewNodes], cache: KVCache | None = None, slots: Sequence[list[int]] = ()
) -> Tensor:
    """The last hidden state of each new node, [nodes, hidden], in order.

    With a cache, `slots` has the slot of every node of every tree, old and new. Without, all nodes must be new.
    """
    rows, start = [], 0
    for tree in trees:
        rows.append(list(range(start, start + len(tree.tokens))))
        start += len(tree.tokens)
    layout = _lay_out(trees, rows, slots if cache else rows, cache, model.device)
    tokens = torch.tensor([[token for tree in trees for token in tree.tokens]], device=model.device)
    positions = torch.tensor([[place for tree in trees for place in tree.positions]], device=model.device)
    output = model.base_model(input_ids=tokens, position_ids=positions, use_cache=False, tree_layout=layout)
    hidden: Tensor = output.last_hidden_state[0]
    return hidden


def _lay_out(
    trees: Sequence[NewNodes],
    rows: list[list[int]],
    slots: Sequence[list[int]],
    cache: KVCache | None,
    device: torch.device,
) -> _Layout:
    by_size = defaultdict(list)
    for number, tree in enumerate(trees):
        by_size[tuple(max(size, 8).bit_length() // 2 for size in tree.visible.shape)].append(number)
    buckets, unpadded, start = [], torch.empty(sum(map(len, rows)), dtype=torch.long), 0
    for members in by_size.values():
        height, width = (max(trees[number].visible.shape[axis] for number in members) for axis in (0, 1))
        mask = torch.zeros(len(members), 1, height, width, dtype=torch.bool)
        mask[..., 0] = True  # Every node sees the first. So must padding, or its softmax is NaN.
        for place, number in enumerate(members):
            visible = torch.from_numpy(trees[number].visible)
            mask[place, 0, : visible.shape[0], : visible.shape[1]] = visible
            unpadded[rows[number]] = torch.arange(start, start + len(visible))
            start += height
        queries = torch.tensor([_padded(rows[number], height) for number in members], device=device)
        keys = torch.tensor([_padded(slots[number], width) for number in members], device=device)
        buckets.append(_Bucket(queries, keys, mask.to(device)))
    new_slots = [slot for owned, new in zip(slots, rows, strict=True) for slot in owned[-len(new) :]]
    return _Layout(buckets, unpadded.to(device), torch.tensor(new_slots, device=device), cache)


def _padded(indices: list[int], length: int) -> list[int]:
    return indices + indices[:1] * (length - len(indices))


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    tree_layout: _Layout,
    scaling: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """query, key, value: [1, heads, nodes, head size]. Returns [1, nodes, heads, value size]."""
    queries, pairs = query[0].transpose(0, 1), torch.cat([key[0].transpose(0, 1), value[0].transpose(0, 1)], dim=-1)
    if tree_layout.cache:
        pairs = tree_layout.cache.write(module.layer_idx, tree_layout.new_slots, pairs)
    outputs = []
    for bucket in tree_layout.buckets:
        keys, values = _gather(pairs, bucket.keys).split([key.shape[-1], value.shape[-1]], dim=-1)
        attended = scaled_dot_product_attention(
            _gather(queries, bucket.queries), keys, values, bucket.mask, scale=scaling, enable_gqa=True
        )
        outputs.append(attended.transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs).index_select(0, tree_layout.unpadded)[None], None


def _gather(rows: Tensor, indices: Tensor) -> Tensor:
    """[rows, heads, size] and [trees, n] to [trees, heads, n, size]."""
    return rows.index_select(0, indices.flatten()).view(*indices.shape, *rows.shape[1:]).transpose(1, 2)


AttentionInterface.register(IMPLEMENTATION, _attend)
