"""Episodes into micro-batches of prefix trees, and those into logits."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from swe_events.events import KeepSets, Segment
from swe_events.events.routing import ExpertIds
from swe_events.models.policy import head_logits
from swe_events.models.prefix_tree import ROOT, NewNodes, PrefixTree
from swe_events.models.tree_attention import forward_trees
from swe_events.rl.episode import Episode


class _Row(NamedTuple):
    """A segment, with its part of its episode's arrays."""

    segment: Segment
    keep_sets: KeepSets
    experts: ExpertIds | None
    routes: list[bytes]


class KeptLogits(NamedTuple):
    logits: Tensor
    """[tokens, keep], after temperature, padded with -inf."""
    sampled: Tensor
    """[tokens], an index into keep."""


@dataclass
class MicroBatch:
    """One tree for each group. The lists have an entry for each sampled token."""

    trees: dict[int, PrefixTree] = field(default_factory=dict)
    predictors: list[tuple[int, int]] = field(default_factory=list)
    """Group and node whose output predicts the token."""
    tokens: list[int] = field(default_factory=list)
    engine_log_probs: list[float] = field(default_factory=list)
    advantages: list[float] = field(default_factory=list)
    temperatures: list[float] = field(default_factory=list)
    keep_sets: list[KeepSets] = field(default_factory=list)
    _experts: defaultdict[int, list[ExpertIds]] = field(default_factory=lambda: defaultdict(list))

    @classmethod
    def filler(cls) -> Self:
        """For a rank that must keep step with the others. A keep-set of one has no gradient."""
        tree = PrefixTree()
        return cls({0: tree}, [(0, tree.extend(ROOT, [0])[0])], [0], [0.0], [0.0], [1.0], [KeepSets.from_lists([[0]])])

    @cached_property
    def nodes(self) -> list[NewNodes]:
        return [tree.take_new() for tree in self.trees.values()]

    def sequences(self, device: torch.device) -> Tensor:
        """The number of each sampled token's segment."""
        return torch.repeat_interleave(torch.tensor([len(each.sizes) for each in self.keep_sets])).to(device)

    def experts(self, device: torch.device) -> Tensor | None:
        """The engine's choices at every node: [nodes, layers, k]."""
        rows = [each for group in self.trees for each in self._experts[group]]
        return torch.from_numpy(np.concatenate(rows).astype(np.int16)).to(device) if rows else None

    def size_with(self, group: int, row: _Row) -> int:
        added = self.trees.get(group, PrefixTree()).count_new(row.segment.token_ids[:-1], row.routes)
        return added + sum(map(len, self.trees.values()))

    def add(self, episode: Episode, row: _Row, advantage: float) -> None:
        group, segment = episode.trajectory.group, row.segment
        tree = self.trees.setdefault(group, PrefixTree())
        size_before = len(tree)
        path = tree.extend(ROOT, segment.token_ids[:-1], row.routes)
        if row.experts is not None:
            self._experts[group].append(row.experts[len(path) - (len(tree) - size_before) :])
        places = [place for place, sampled in enumerate(segment.loss_mask) if sampled]
        self.predictors += [(group, path[place - 1]) for place in places]
        self.tokens += [segment.token_ids[place] for place in places]
        self.engine_log_probs += segment.log_probs
        self.advantages += [advantage] * len(places)
        self.temperatures += [episode.trajectory.sampling.temperature] * len(places)
        self.keep_sets.append(row.keep_sets)


def pack(episodes: Sequence[Episode], advantages: Sequence[float], max_tokens: int) -> Iterator[MicroBatch]:
    batch = MicroBatch()
    for episode, advantage in zip(episodes, advantages, strict=True):
        for row in _rows(episode):
            if batch.tokens and batch.size_with(episode.trajectory.group, row) > max_tokens:
                yield batch
                batch = MicroBatch()
            batch.add(episode, row, advantage)
    if batch.tokens:
        yield batch


def kept_logits(batch: MicroBatch, model: PreTrainedModel) -> KeptLogits:
    hidden = forward_trees(model, batch.nodes)
    first_rows = dict(zip(batch.trees, np.cumsum([0, *map(len, batch.trees.values())]).tolist(), strict=False))
    predictors = torch.tensor([first_rows[group] + node for group, node in batch.predictors], device=model.device)

    sizes = np.concatenate([keep_sets.sizes for keep_sets in batch.keep_sets])
    kept = np.concatenate([keep_sets.ids for keep_sets in batch.keep_sets])
    vocabulary, columns = np.unique(kept, return_inverse=True)
    is_kept = np.arange(sizes.max()) < sizes[:, None]
    padded = np.zeros(is_kept.shape, np.int64)
    padded[is_kept] = columns
    sampled = (is_kept & (vocabulary[padded] == np.array(batch.tokens)[:, None])).argmax(1)

    def tensor(values: object) -> Tensor:
        return torch.as_tensor(values, device=model.device)

    # Only the rows that some keep-set names are computed, never tokens x vocabulary.
    logits = head_logits(model, hidden.index_select(0, predictors), tensor(vocabulary))
    tempered = logits.gather(1, tensor(padded)) / tensor(batch.temperatures)[:, None]
    return KeptLogits(tempered.masked_fill(~tensor(is_kept), -torch.inf), tensor(sampled))


def _rows(episode: Episode) -> Iterator[_Row]:
    sizes, ids, first_input = episode.keep_sets.sizes, episode.keep_sets.ids, 0
    for segment in episode.trajectory.segments:
        inputs = len(segment.token_ids) - 1
        experts = episode.experts.ids[first_input : first_input + inputs] if episode.experts else None
        first_input += inputs
        if count := len(segment.log_probs):
            total = int(sizes[:count].sum())
            # Kernels list the same experts in any order.
            routes = [] if experts is None else [each.tobytes() for each in np.sort(experts).astype(np.uint16)]
            yield _Row(segment, KeepSets(sizes[:count], ids[:total]), experts, routes)
            sizes, ids = sizes[count:], ids[total:]
