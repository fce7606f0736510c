"""A trajectory joined with its keep-sets and expert choices: all the trainer needs to score it as the engine did.

A trajectory is an episode's tokens and reward, in segments that are each one continuous context. A token's keep-set is
the ids that top-p and top-k left to sample it from. A weight version is a numbered set of weights that the trainer
published.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from typing import NamedTuple, Self

import numpy as np

from swe_events.events import Costs, ExpertChoices, KeepSets, Sampling, Segment, Trajectory, VersionSpan
from swe_events.events.episodes import trajectory_id
from swe_events.events.routing import ExpertIds
from swe_events.models.experts import ExpertShape


class ModelLimits(NamedTuple):
    """The model's dimensions, which an episode must fit to be trained on."""

    vocab_size: int
    context_length: int
    experts: ExpertShape | None = None
    routed_layers: Sequence[int] = ()
    """The indices of the layers that have an MoE router."""


@dataclass(frozen=True)
class Episode:
    """A trajectory, the keep-set that each token was sampled from, and for a mixture of experts, the experts chosen."""

    trajectory: Trajectory
    keep_sets: KeepSets
    experts: ExpertChoices | None = None

    @classmethod
    def of_segments(cls, segments: Sequence[Segment], keep_sets: KeepSets, group: int = 0) -> Self:
        """An episode that no worker sampled, alone in its group. It counts as from version 0, at temperature 1."""
        counts = [len(segment.log_probs) for segment in segments]
        labelled = [
            segment.model_copy(update={"versions": [VersionSpan(version=0, start=0, end=count)]})
            for segment, count in zip(segments, counts, strict=True)
        ]
        trajectory = Trajectory(
            id=trajectory_id(group, "local", 0),
            run_id="local",
            group=group,
            attempt="local",
            index=0,
            group_size=1,
            task_id="",
            task_hash="",
            completion="",
            reward=1,
            finish_reason="stop",
            sampling=Sampling(temperature=1, top_p=1, top_k=1, max_new_tokens=1, seed=0),
            costs=Costs(),
            masks_hash=keep_sets.hash,
            segments=labelled,
        )
        return cls(trajectory, keep_sets)

    def sampled_tokens(self) -> list[int]:
        """The ids of the tokens that the policy sampled, in order."""
        segments = self.trajectory.segments
        return [token for segment in segments for token in compress(segment.token_ids, segment.loss_mask)]

    def find_error(self, limits: ModelLimits) -> str | None:
        """Why this episode, though well-formed, cannot be trained on. None if it can."""
        sampled = self.sampled_tokens()
        sizes = self.keep_sets.sizes
        kept = self.keep_sets.ids
        sequences = [segment.token_ids for segment in self.trajectory.segments]
        if self.trajectory.sampling.temperature < 0.01:
            return "it was decoded greedily"
        if max(map(len, sequences), default=0) > limits.context_length:
            return f"it is longer than the model's context of {limits.context_length}"
        if max([kept.max(initial=0), *map(max, sequences)]) >= limits.vocab_size:
            return f"it has a token id outside the vocabulary of {limits.vocab_size}"
        if len(sampled) != len(sizes):
            return f"it has {len(sampled)} sampled tokens but {len(sizes)} keep-sets"
        rows = np.repeat(np.arange(len(sizes)), sizes)
        if not np.array_equal(rows[kept == np.repeat(sampled, sizes)], np.arange(len(sizes))):
            return "a sampled token is not in its keep-set exactly once"
        return self._routing_error(limits, inputs=sum(len(sequence) - 1 for sequence in sequences))

    def _routing_error(self, limits: ModelLimits, inputs: int) -> str | None:
        """Why the expert choices do not fit the model and the episode's `inputs` input tokens. None if they fit."""
        if not limits.experts:
            return "it has expert choices, but the model is dense" if self.experts else None
        if not self.experts:
            return "it has no expert choices"
        expected = (inputs, limits.experts.layers, limits.experts.per_token)
        if self.experts.shape != expected:
            return f"its expert choices have the shape {self.experts.shape}, not {expected}"
        for piece in ExpertChoices(self.experts.distinct).pieces():
            chosen = piece.take(list(limits.routed_layers), axis=1)
            if chosen.max(initial=0) >= limits.experts.per_layer or _repeats_an_expert(chosen):
                return "a token names an expert twice, or one that does not exist"
        return None


def tokens_by_version(trajectory: Trajectory) -> list[tuple[int, int]]:
    """The weight version and the number of tokens of each sampled span. A version may appear more than once."""
    spans = [span for segment in trajectory.segments for span in segment.versions]
    return [(span.version, span.end - span.start) for span in spans if span.end > span.start]


def _repeats_an_expert(chosen: ExpertIds) -> bool:
    """Whether any row of `chosen`, [..., k], names an expert twice.

    Comparing every pair of columns is several times faster than sorting each row.
    """
    columns = np.ascontiguousarray(chosen.reshape(-1, chosen.shape[-1]).T)
    return any((columns[:later] == columns[later]).any() for later in range(1, len(columns)))
