"""Dividing a step's batch among the data-parallel ranks, so that each has about as much arithmetic to do.

A group is the episodes sampled together for one task. They share their prompt, which is computed once on each rank
that has any of them. No rank sees the whole batch: each measures the groups that it holds, all compute the same plan
from those measures, and the holders send each episode to the ranks that train on it.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import safetensors.numpy
from pydantic import TypeAdapter

from swe_events.events import ExpertChoices, KeepSets, Trajectory, wire
from swe_events.events.training import ObjectiveSettings
from swe_events.models.prefix_tree import PrefixTree
from swe_events.rl.normalisation import loss_weights, scaled_advantages
from swe_events.rl.objective import Advantage, group_advantages
from swe_events.trainer.distributed import Ranks
from swe_events.trainer.episode import Episode
from swe_events.trainer.metrics import EpisodeSummary
from swe_events.trainer.work import WorkModel
from swe_events.weights.rank_weights import gather_lists

Held = Mapping[int, Episode]
"""Whole groups of a batch that one rank holds. The keys are the episodes' indices in the batch."""
TreeOf = Callable[[Sequence[Episode]], PrefixTree]
_WHOLE_GROUP_SHARES = (1, 0.75, 0.5, 0)
"""How much of a rank's even share to try filling with whole groups. Less balances better, but repeats more prompts."""


@dataclass(frozen=True)
class RankBatch:
    """One rank's part of a step's batch, with each episode's advantage."""

    episodes: list[Episode]
    advantages: list[float]
    batch_tokens: int
    """The number of sampled tokens in the whole batch, over which the loss is averaged."""
    learning: bool
    """Whether to run the backward pass. False if the whole batch would give no gradient."""
    mean_position: int = 0
    """If not 0, the mean position of the whole batch's tokens. Micro-batches that lie deeper get fewer tokens."""
    loss_weights: list[float] | None = None
    """What each episode's token losses are multiplied by. If None, 1."""


class Selection(NamedTuple):
    """The episodes of a batch that a step scores. The last two fields are those of `RankBatch`."""

    advantages: dict[int, float]
    """By the episode's index in the batch."""
    loss_weights: list[float]
    """One for every episode of the batch."""
    batch_tokens: int
    learning: bool


class GroupWork(NamedTuple):
    """A group's work: its prompt's, which each rank with any of its episodes repeats, and each episode's own."""

    prompt: float
    episodes: dict[int, float]
    """By the episode's index in the batch."""
    tokens: int
    attended_pairs: int

    @classmethod
    def of(cls, group: Held, work: WorkModel, tree_of: TreeOf) -> Self:
        alone = {index: work.of_tree(tree_of([episode])) for index, episode in group.items()}
        tree = tree_of(list(group.values()))
        prompt = (sum(alone.values()) - work.of_tree(tree)) / max(1, len(group) - 1)
        own = {index: amount - prompt for index, amount in alone.items()}
        return cls(prompt, own, len(tree), tree.attended_pairs())

    @property
    def total(self) -> float:
        return self.prompt + sum(self.episodes.values())


_SUMMARIES = TypeAdapter(dict[int, EpisodeSummary])
_SELECTION = TypeAdapter(Selection)
_GROUP_WORKS = TypeAdapter(list[GroupWork])


def gather_summaries(held: Held, ranks: Ranks) -> list[EpisodeSummary]:
    """On rank 0, the summaries of the whole batch, in its order. The other ranks get none."""
    own = _SUMMARIES.dump_json({index: EpisodeSummary.of(episode) for index, episode in held.items()})
    summaries: dict[int, EpisodeSummary] = {}
    for received in filter(None, ranks.exchange([own] + [b""] * (ranks.size - 1))):
        summaries |= _SUMMARIES.validate_json(received)
    return [summaries[index] for index in range(len(summaries))]


def select(
    batch: Sequence[EpisodeSummary],
    rule: Advantage,
    shaped: Sequence[float] | None,
    objective: ObjectiveSettings,
    *,
    score_all: bool,
) -> Selection:
    """Compute advantages within each group. Any `shaped` (length-penalised) rewards replace the grader's.

    Episodes with zero advantage have no gradient and are left out, unless `score_all`.
    """
    groups = [episode.group for episode in batch]
    advantages = group_advantages(shaped or [episode.reward for episode in batch], groups, rule)
    advantages = scaled_advantages(advantages, groups, objective)
    lengths = [episode.sampled_tokens for episode in batch]
    weights = loss_weights(advantages, groups, lengths, objective)
    chosen = [index for index, advantage in enumerate(advantages) if advantage or score_all]
    learning = bool(chosen)
    if not learning:  # Score one group anyway, so that a mismatch between engine and trainer is still measured.
        chosen = [index for index, group in enumerate(groups) if group == groups[0]]
    tokens = max(1, sum(lengths))  # The loss is divided by it.
    return Selection({index: float(advantages[index]) for index in chosen}, weights, tokens, learning)


def partition_batch(
    held: Held, selection: Selection | None, ranks: Ranks, work: WorkModel, tree_of: TreeOf
) -> tuple[RankBatch, int]:
    """This rank's part of the batch, in the batch's order, and the number of distinct tokens in all parts together.

    All ranks call this together, and only rank 0 passes a `selection`.
    """
    selection = _SELECTION.validate_json(ranks.broadcast(_SELECTION.dump_json(selection) if selection else b""))
    scored = {index: episode for index, episode in held.items() if index in selection.advantages}
    parts = dict.fromkeys(scored, 0)
    mean_position = 0
    if ranks.data_parallel_size > 1:
        groups = gather_lists(ranks, _GROUP_WORKS, measure_groups(scored, work, tree_of))
        parts = balance(groups, ranks.data_parallel_size)
        # Ranks wait for each other in every pass, so their passes should be equally long.
        mean_position = mean_position_of(groups)
    own = dict(sorted(_send_to_parts(scored, parts, ranks).items()))
    rank_batch = RankBatch(
        episodes=list(own.values()),
        advantages=[selection.advantages[index] for index in own],
        batch_tokens=selection.batch_tokens,
        learning=selection.learning,
        mean_position=mean_position,
        loss_weights=[selection.loss_weights[index] for index in own],
    )
    return rank_batch, _count_unique(tree_of(list(scored.values())), ranks)


def _send_to_parts(episodes: Held, parts: Mapping[int, int], ranks: Ranks) -> Held:
    """Send each episode to the context-parallel ranks of its part. Returns the episodes of this rank's part."""
    by_part = defaultdict[int, dict[int, Episode]](dict)
    for index, episode in episodes.items():
        by_part[parts[index]][index] = episode
    target_parts = {rank: rank // ranks.context.size for rank in range(ranks.size) if rank != ranks.rank}
    encoded = {part: encode_episodes(by_part[part]) for part in by_part.keys() & target_parts.values()}
    outgoing = [encoded.get(target_parts[rank], b"") if rank in target_parts else b"" for rank in range(ranks.size)]
    own = by_part[ranks.rank // ranks.context.size]
    for received in filter(None, ranks.exchange(outgoing)):
        own |= decode_episodes(received)
    return own


def encode_episodes(episodes: Held) -> bytes:
    """Serialise as safetensors, to send to another rank."""
    arrays: dict[str, Any] = {"indices": np.array(list(episodes), np.int64)}
    for index, episode in episodes.items():
        arrays[f"trajectory/{index}"] = np.frombuffer(wire.encode(episode.trajectory), np.uint8)
        arrays[f"sizes/{index}"] = episode.keep_sets.sizes
        arrays[f"kept/{index}"] = episode.keep_sets.ids
        if episode.experts:
            arrays[f"experts/{index}"] = episode.experts.distinct
        if episode.experts and episode.experts.runs is not None:
            arrays[f"runs/{index}"] = episode.experts.runs
    return safetensors.numpy.save(arrays)


def decode_episodes(data: bytes) -> Held:
    arrays = safetensors.numpy.load(data)
    episodes = {}
    for index in arrays["indices"].tolist():
        trajectory = Trajectory.model_validate_json(arrays[f"trajectory/{index}"].tobytes())
        keep_sets = KeepSets(arrays[f"sizes/{index}"], arrays[f"kept/{index}"])
        distinct = arrays.get(f"experts/{index}")
        experts = None if distinct is None else ExpertChoices(distinct, arrays.get(f"runs/{index}"))
        episodes[index] = Episode(trajectory, keep_sets, experts)
    return episodes


def _count_unique(tree: PrefixTree, ranks: Ranks) -> int:
    """The number of distinct prefixes in all ranks' trees. Each rank counts those whose hashes fall to it."""
    if ranks.size == 1:
        return len(tree)
    hashes = tree.prefix_hashes()
    counters = hashes % np.uint64(ranks.size)
    received = ranks.exchange([hashes[counters == rank].tobytes() for rank in range(ranks.size)])
    distinct = np.unique(np.frombuffer(b"".join(received), np.uint64))
    return int(ranks.gather_numbers(len(distinct)).sum())


def measure_groups(episodes: Held, work: WorkModel, tree_of: TreeOf) -> list[GroupWork]:
    """The work of each group among these episodes."""
    groups = defaultdict[int, dict[int, Episode]](dict)
    for index, episode in episodes.items():
        groups[episode.trajectory.group][index] = episode
    return [GroupWork.of(group, work, tree_of) for group in groups.values()]


def mean_position_of(groups: Sequence[GroupWork]) -> int:
    """The mean position of the groups' tokens in their contexts."""
    return sum(group.attended_pairs for group in groups) // max(1, sum(group.tokens for group in groups))


def balance(groups: Sequence[GroupWork], ranks: int) -> dict[int, int]:
    """Each episode's rank, by the plan whose slowest rank has the least work. The groups' order has no effect."""
    largest_first = sorted(groups, key=lambda group: (-group.total, min(group.episodes)))
    even_share = sum(group.total for group in largest_first) / ranks
    plans = [_assign(largest_first, ranks, share * even_share) for share in _WHOLE_GROUP_SHARES]
    _, owners = min(plans, key=lambda plan: plan[0])
    return owners


def _assign(groups: list[GroupWork], ranks: int, whole_limit: float) -> tuple[float, dict[int, int]]:
    """The slowest rank's work, and each episode's rank.

    Each group in turn goes whole to the least loaded rank, if that stays within `whole_limit`. The episodes of the
    other groups then go one by one, largest first, to the rank that would finish soonest.
    """
    loads = np.zeros(ranks)
    owners: dict[int, int] = {}
    loose = []
    for group in groups:
        rank = int(loads.argmin())
        if loads[rank] + group.total <= whole_limit:
            loads[rank] += group.total
            owners |= dict.fromkeys(group.episodes, rank)
        else:
            prompt_due = np.full(ranks, group.prompt)  # Shared by the group's episodes, and zeroed as ranks compute it.
            loose += [(amount, number, prompt_due) for number, amount in group.episodes.items()]
    for amount, number, prompt_due in sorted(loose, key=lambda episode: -episode[0]):
        rank = int((loads + prompt_due).argmin())
        loads[rank] += amount + prompt_due[rank]
        prompt_due[rank] = 0
        owners[number] = rank
    return loads.max(), owners
