"""A trajectory joined with its keep-sets: all the trainer needs to score it as the engine did."""

from dataclasses import dataclass

import numpy as np

from swe_events.events import KeepSets, Trajectory


@dataclass(frozen=True)
class Episode:
    trajectory: Trajectory
    keep_sets: KeepSets

    def sampled_tokens(self) -> list[int]:
        return [
            token
            for segment in self.trajectory.segments
            for token, sampled in zip(segment.token_ids, segment.loss_mask, strict=True)
            if sampled
        ]

    def tokens_by_version(self) -> list[tuple[int, int]]:
        spans = [span for segment in self.trajectory.segments for span in segment.versions]
        return [(span.version, span.end - span.start) for span in spans if span.end > span.start]

    def fault(self, vocab_size: int, context_length: int) -> str | None:
        """Why a record that is well-formed still cannot be trained on."""
        sampled, sizes, kept = self.sampled_tokens(), self.keep_sets.sizes, self.keep_sets.ids
        sequences = [segment.token_ids for segment in self.trajectory.segments]
        if self.trajectory.sampling.temperature < 0.01:
            return "it was decoded greedily"
        if max(map(len, sequences), default=0) > context_length:
            return f"it is longer than the model's context of {context_length}"
        if max([kept.max(initial=0), *map(max, sequences)]) >= vocab_size:
            return f"it has a token id outside the vocabulary of {vocab_size}"
        if len(sampled) != len(sizes):
            return f"it has {len(sampled)} sampled tokens but {len(sizes)} keep-sets"
        rows = np.repeat(np.arange(len(sizes)), sizes)
        if not np.array_equal(rows[kept == np.repeat(sampled, sizes)], np.arange(len(sizes))):
            return "a sampled token is not in its keep-set exactly once"
        return None
