"""Generation requests, their results, and partial rollouts, which join the results of several requests.

A completion is sampled in slices, each a request for a limited number of tokens, so that an engine failure loses at
most one slice. Streaming is no substitute, as SGLang sends weight versions (which of the trainer's published weights
sampled each token) and MoE expert choices only with a request's last token.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np

from swe_events.events import KeepSets, Sampling, VersionSpan
from swe_events.events.routing import ExpertIds

UNFINISHED = "abort"
"""The finish reason of a generation that must be continued. SGLang gives it to an aborted request."""


class GenerationRequest(NamedTuple):
    """A prompt to complete, with its sampling settings."""

    prompt: list[int]
    sampling: Sampling
    routed_inputs: int = 0
    """How many of the prompt's tokens we already have expert choices for."""
    end_tokens: Sequence[int] = ()
    """Tokens that end the completion. By itself an engine knows only those in the model's configs."""


@dataclass(frozen=True)
class Generation:
    """The tokens sampled for one request, with what the trainer needs to score them as the engine did."""

    token_ids: list[int]
    log_probs: list[float]
    """Each token's log-probability after temperature, renormalised over its keep-set."""
    keep_sets: KeepSets
    """For each token, the ids that top-p and top-k left to sample from."""
    versions: list[VersionSpan]
    """Which weight version sampled which tokens."""
    finish_reason: str
    experts: ExpertIds | None = None
    """[inputs, layers, k]: the experts chosen for each input token, prompt included, from `routed_inputs` on."""

    @classmethod
    def empty(cls) -> Self:
        """An unfinished generation with no tokens."""
        return cls([], [], KeepSets.from_lists([]), [], UNFINISHED)

    @classmethod
    def joined(cls, parts: Sequence["Generation"]) -> Self:
        """Concatenate generations, merging adjacent spans of one version. The finish reason is the last part's."""
        parts = [cls.empty(), *parts]
        spans: list[VersionSpan] = []
        for part in parts:
            offset = spans[-1].end if spans else 0
            for span in part.versions:
                start = span.start + offset
                if spans and spans[-1].version == span.version:
                    start = spans.pop().start
                spans.append(VersionSpan(version=span.version, start=start, end=span.end + offset))
        sizes = np.concatenate([part.keep_sets.sizes for part in parts])
        ids = np.concatenate([part.keep_sets.ids for part in parts])
        experts = [part.experts for part in parts if part.experts is not None]
        return cls(
            [token for part in parts for token in part.token_ids],
            [log_prob for part in parts for log_prob in part.log_probs],
            KeepSets(sizes, ids),
            spans,
            parts[-1].finish_reason,
            np.concatenate(experts) if experts else None,
        )

    def stopped_at(self, length: int) -> "Generation":
        """The first `length` tokens, with the finish reason "stop"."""
        sizes = self.keep_sets.sizes[:length]
        removed = len(self.token_ids) - length
        return Generation(
            self.token_ids[:length],
            self.log_probs[:length],
            KeepSets(sizes, self.keep_sets.ids[: sizes.sum()]),
            [span.model_copy(update={"end": min(span.end, length)}) for span in self.versions if span.start < length],
            "stop",
            None if self.experts is None else self.experts[: len(self.experts) - removed],
        )

    def shift_version_boundaries(self) -> "Generation":
        """Move each change of weight version one token later.

        SGLang's overlap scheduler labels the step in flight during an update with the new version, though it ran on the
        old weights.
        """
        ends = [min(span.end + 1, len(self.token_ids)) for span in self.versions]
        spans = zip(self.versions, [0, *ends], ends, strict=False)
        moved = [VersionSpan(version=span.version, start=start, end=end) for span, start, end in spans if end > start]
        return replace(self, versions=moved)


@dataclass
class PartialRollout:
    """One completion in progress, sampled by a series of requests of at most `slice_tokens` tokens each."""

    prompt: list[int]
    sampling: Sampling
    stop: list[str]
    decode: Callable[[list[int]], str]
    slice_tokens: int
    routed_inputs: int = 0
    """How many of the prompt's tokens already have their expert choices on record."""
    end_tokens: Sequence[int] = ()
    so_far: Generation = field(default_factory=Generation.empty)

    @property
    def is_finished(self) -> bool:
        return self.so_far.finish_reason != UNFINISHED

    def next_request(self) -> GenerationRequest:
        """The request for the next slice.

        Sampling noise depends only on the seed and the position, so slicing does not change which tokens are sampled.
        """
        remaining = self.sampling.max_new_tokens - len(self.so_far.token_ids)
        sampling = self.sampling.model_copy(update={"max_new_tokens": min(remaining, self.slice_tokens)})
        routed = self.routed_inputs + (0 if self.so_far.experts is None else len(self.so_far.experts))
        return GenerationRequest(self.prompt + self.so_far.token_ids, sampling, routed, self.end_tokens)

    def next_total_tokens(self) -> int:
        """The context length that the next request needs: its prompt plus its new tokens."""
        request = self.next_request()
        return len(request.prompt) + request.sampling.max_new_tokens

    def shrink_slice(self) -> bool:
        """Halve the slice after a context overflow, and finish the completion as cut off if no token fits.

        Returns False if no token fits and none has been sampled yet, which means that the prompt itself is too long.
        """
        self.slice_tokens = self.next_request().sampling.max_new_tokens // 2
        if not self.slice_tokens:
            self._cut_off()
        return bool(self.slice_tokens or self.so_far.token_ids)

    def extend(self, generation: Generation) -> None:
        """Append a sampled slice, and decide whether the completion is finished."""
        boundary = len(self.so_far.token_ids)
        self.so_far = Generation.joined([self.so_far, generation])
        stop_length = self._length_at_split_stop_string(boundary) if boundary else None
        if stop_length:
            self.so_far = self.so_far.stopped_at(stop_length)
        elif len(self.so_far.token_ids) >= self.sampling.max_new_tokens:
            self._cut_off()
        elif generation.finish_reason == "length":  # The slice hit its token limit, but the completion has not.
            self.so_far = replace(self.so_far, finish_reason=UNFINISHED)

    def _cut_off(self) -> None:
        if not self.is_finished:
            self.so_far = replace(self.so_far, finish_reason="length")

    def _length_at_split_stop_string(self, boundary: int) -> int | None:
        """Find a stop string that spans two slices, and return the completion's length up to its end, or else None.

        An engine misses such a string, as it looks for stop strings only in the tokens of the current request.
        """
        tokens = self.so_far.token_ids
        reach = max((len(stop.encode()) for stop in self.stop), default=0)  # At worst, one token for each byte.
        for length in range(boundary + 1, min(boundary + reach, len(tokens)) + 1):
            tail = self.decode(tokens[max(0, boundary - reach) : length])
            if any(stop in tail for stop in self.stop):
                return length
        return None
