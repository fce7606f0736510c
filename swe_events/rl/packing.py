"""Episodes into micro-batches of prefix trees, and those into log-probs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from swe_events.events import KeepSets, Segment
from swe_events.models.policy import head_logits
from swe_events.models.prefix_tree import ROOT, PrefixTree
from swe_events.models.tree_attention import forward_trees
from swe_events.rl.episode import Episode
from swe_events.rl.objective import replayed_log_probs


@dataclass
class MicroBatch:
    """One tree for each group. The other lists have an entry for each sampled token."""

    trees: dict[int, PrefixTree] = field(default_factory=dict)
    predictors: list[tuple[int, int]] = field(default_factory=list)
    """Group and node whose output predicts the token."""
    tokens: list[int] = field(default_factory=list)
    engine_log_probs: list[float] = field(default_factory=list)
    advantages: list[float] = field(default_factory=list)
    temperatures: list[float] = field(default_factory=list)
    keep_sets: list[KeepSets] = field(default_factory=list)

    def size_with(self, group: int, segment: Segment) -> int:
        added = self.trees.get(group, PrefixTree()).count_new(segment.token_ids[:-1])
        return added + sum(map(len, self.trees.values()))

    def add(self, episode: Episode, segment: Segment, keep_sets: KeepSets, advantage: float) -> None:
        group = episode.trajectory.group
        path = self.trees.setdefault(group, PrefixTree()).extend(ROOT, segment.token_ids[:-1])
        places = [place for place, sampled in enumerate(segment.loss_mask) if sampled]
        self.predictors += [(group, path[place - 1]) for place in places]
        self.tokens += [segment.token_ids[place] for place in places]
        self.engine_log_probs += segment.log_probs
        self.advantages += [advantage] * len(places)
        self.temperatures += [episode.trajectory.sampling.temperature] * len(places)
        self.keep_sets.append(keep_sets)


def pack(episodes: Sequence[Episode], advantages: Sequence[float], max_tokens: int) -> Iterator[MicroBatch]:
    batch = MicroBatch()
    for episode, advantage in zip(episodes, advantages, strict=True):
        for segment, keep_sets in _segments(episode):
            if batch.tokens and batch.size_with(episode.trajectory.group, segment) > max_tokens:
                yield batch
                batch = MicroBatch()
            batch.add(episode, segment, keep_sets, advantage)
    if batch.tokens:
        yield batch


def score(model: PreTrainedModel, batch: MicroBatch) -> Tensor:
    """The log-prob of each sampled token under the engine's temperature and keep-set: [tokens]."""
    hidden = forward_trees(model, [tree.take_new() for tree in batch.trees.values()])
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
    kept_logits = logits.gather(1, tensor(padded)) / tensor(batch.temperatures)[:, None]
    return replayed_log_probs(kept_logits.masked_fill(~tensor(is_kept), -torch.inf), tensor(sampled))


def _segments(episode: Episode) -> Iterator[tuple[Segment, KeepSets]]:
    sizes, ids = episode.keep_sets.sizes, episode.keep_sets.ids
    for segment in episode.trajectory.segments:
        if count := len(segment.log_probs):
            total = int(sizes[:count].sum())
            yield segment, KeepSets(sizes[:count], ids[:total])
            sizes, ids = sizes[count:], ids[total:]
