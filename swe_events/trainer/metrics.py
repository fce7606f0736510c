"""A step's statistics: summed over micro-batches and ranks, then turned into the metrics of its `steps` event."""

import json
import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from swe_events.events import Metrics, StepSettings
from swe_events.rl.losses import kl_mismatch
from swe_events.trainer.distributed import Ranks
from swe_events.trainer.episode import Episode, tokens_by_version

_SAMPLED_LOG_RATIOS = 10_000
_SUMS = ("loss", "kl_mismatch", "reference_kl", "scored_tokens", "computed_tokens", "routed_tokens", "rerouted_tokens")


class EpisodeSummary(NamedTuple):
    """What advantages and metrics need of an episode."""

    group: int
    reward: float
    log_prob_sum: float
    tokens_by_version: list[tuple[int, int]]
    keep_set_sizes: dict[int, int]
    """How many sampled tokens have a keep-set of each size."""
    task_set: str | None
    reward_parts: dict[str, float]

    @classmethod
    def of(cls, episode: Episode) -> Self:
        trajectory = episode.trajectory
        log_prob_sum = math.fsum(value for segment in trajectory.segments for value in segment.log_probs)
        sizes, counts = np.unique(episode.keep_sets.sizes, return_counts=True)
        histogram = dict(zip(sizes.tolist(), counts.tolist(), strict=True))
        return cls(
            group=trajectory.group,
            reward=trajectory.reward or 0.0,
            log_prob_sum=log_prob_sum,
            tokens_by_version=tokens_by_version(trajectory),
            keep_set_sizes=histogram,
            task_set=trajectory.task_set,
            reward_parts=trajectory.reward_parts,
        )

    @property
    def sampled_tokens(self) -> int:
        return sum(self.keep_set_sizes.values())


@dataclass
class StepStats:
    """Running sums over the micro-batches of one step."""

    loss: float = 0
    scored_tokens: float = 0
    """Sampled tokens whose log-probability the trainer computed."""
    computed_tokens: float = 0
    """Tokens that went through the model, prompts included. A shared prefix counts once."""
    unique_tokens: int = 0
    """The fewest that could have: the distinct tokens of all ranks' prefix trees together."""
    kl_mismatch: float = 0
    """The estimate of KL(engine, trainer), summed over the scored tokens."""
    reference_kl: float = 0
    routed_tokens: float = 0
    rerouted_tokens: float = 0
    """Of the `routed_tokens` of an MoE model, those where the trainer would not choose the engine's experts."""
    max_log_ratio: float = 0
    log_ratios: list[float] = field(default_factory=list)
    loss_metrics: Counter[str] = field(default_factory=Counter)
    """The loss function's own metrics, such as `clipped_tokens`, summed by name."""

    def add_log_ratios(self, log_ratios: Tensor) -> None:
        """Record some tokens' log importance ratios."""
        log_ratios = log_ratios.cpu().double()
        largest = log_ratios.abs().nan_to_num(torch.inf, torch.inf).max().item()
        self.max_log_ratio = max(largest, self.max_log_ratio)
        self.scored_tokens += len(log_ratios)
        self.kl_mismatch += kl_mismatch(log_ratios).item() * len(log_ratios)
        self.log_ratios += log_ratios.tolist()

    def summed_over(self, ranks: Ranks) -> "StepStats":
        """All ranks' statistics together. Of `log_ratios`, an evenly spaced sample is kept."""
        numbers = ranks.gather_numbers(self.max_log_ratio, *(getattr(self, name) for name in _SUMS))
        sample = np.array(self.log_ratios[:: 1 + len(self.log_ratios) * ranks.size // _SAMPLED_LOG_RATIOS], np.float64)
        loss_metrics = Counter[str]()
        for encoded in ranks.gather(json.dumps(self.loss_metrics).encode()):
            loss_metrics.update(json.loads(encoded))
        return StepStats(
            **dict(zip(_SUMS, numbers[:, 1:].sum(0).tolist(), strict=True)),
            max_log_ratio=numbers[:, 0].max().item(),
            log_ratios=np.frombuffer(b"".join(ranks.gather(sample.tobytes()))).tolist(),
            loss_metrics=loss_metrics,
        )


def step_metrics(
    batch: Sequence[EpisodeSummary],
    settings: StepSettings,
    staleness: Mapping[int, int],
    stats: StepStats,
    grad_norm: float,
    train_s: float,
) -> Metrics:
    """The metrics of a step's `steps` event. `staleness` maps each weight version to how many steps old it is."""
    ages = [(staleness[version], count) for episode in batch for version, count in episode.tokens_by_version]
    sizes = Counter[int]()
    for episode in batch:
        sizes.update(episode.keep_set_sizes)
    tokens = max(1, sizes.total())
    with np.errstate(all="ignore"):
        ratios = np.exp(np.quantile(stats.log_ratios or [math.nan], [0.01, 0.5, 0.99])).tolist()
    clipped_tokens = stats.loss_metrics.get("clipped_tokens")
    spans = (span for episode in batch for span in episode.tokens_by_version)
    stale_tokens = sum(count for version, count in spans if version < settings.oldest_version)
    set_sizes = Counter(episode.task_set for episode in batch)
    return Metrics(
        reward=statistics.fmean(episode.reward for episode in batch),
        reward_by_set=_means_by_name((episode.task_set, episode.reward) for episode in batch if episode.task_set),
        share_by_set={name: size / len(batch) for name, size in set_sizes.items() if name},
        reward_parts=_means_by_name(part for episode in batch for part in episode.reward_parts.items()),
        entropy=-math.fsum(episode.log_prob_sum for episode in batch) / tokens,
        kl_mismatch=_mean(stats.kl_mismatch, stats.scored_tokens),
        max_log_ratio=_if_finite(stats.max_log_ratio) if stats.scored_tokens else None,
        staleness=sum(age * count for age, count in ages) / tokens,
        max_staleness=max((age for age, _ in ages), default=0),
        stale_share=stale_tokens / tokens if stale_tokens else None,
        loss=_if_finite(stats.loss),
        grad_norm=_if_finite(grad_norm),
        sampled_tokens=sizes.total(),
        scored_tokens=int(stats.scored_tokens),
        computed_tokens=int(stats.computed_tokens),
        unique_tokens=stats.unique_tokens,
        mean_keep_set=sum(size * count for size, count in sizes.items()) / tokens,
        median_keep_set=_median(sizes) if sizes else None,
        max_keep_set=max(sizes, default=0),
        ratio_p01=_if_finite(ratios[0]),
        ratio_p50=_if_finite(ratios[1]),
        ratio_p99=_if_finite(ratios[2]),
        clipped_share=None if clipped_tokens is None else _mean(clipped_tokens, stats.scored_tokens),
        rerouted_share=_mean(stats.rerouted_tokens, stats.routed_tokens),
        reference_kl=_mean(stats.reference_kl, stats.scored_tokens) if settings.kl_weight else None,
        train_s=train_s,
    )


def _means_by_name(values: Iterable[tuple[str, float]]) -> dict[str, float]:
    by_name = defaultdict(list)
    for name, value in values:
        by_name[name].append(value)
    return {name: statistics.fmean(by_name[name]) for name in sorted(by_name)}


def _median(counts: Counter[int]) -> float:
    """The median of values that each occur `counts[value]` times."""
    values = np.array(sorted(counts))
    ends = np.cumsum([counts[value] for value in values])
    middle = [(ends[-1] - 1) // 2, ends[-1] // 2]
    return float(values[ends.searchsorted(middle, side="right")].mean())


def _mean(total: float, count: float) -> float | None:
    return _if_finite(total / count) if count else None


def _if_finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
