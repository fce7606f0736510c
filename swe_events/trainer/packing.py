"""From a rank's episodes to logits: put their segments in one prefix tree, and split it into micro-batches.

A segment is one continuous token sequence of an episode. A sampled token's predictor is the token before it, whose
output gives its logits. Its keep-set is the set of tokens that the engine sampled it from, after top-p and top-k.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import PreTrainedModel

from swe_events.events import KeepSets
from swe_events.models.head import head_logits, head_logits_at
from swe_events.models.methods import Method
from swe_events.models.prefix_tree import ChunkedTree, Indices, PrefixTree, TokenSequence, TreeChunk, Weights
from swe_events.trainer.episode import Episode, tokens_by_version

_NO_INDICES = np.zeros(0, np.int64)


@dataclass(frozen=True)
class SampledTokens:
    """All of a rank's sampled tokens, in the order of its episodes. Every field has one entry for each token."""

    ids: Indices
    keep_sets: KeepSets
    engine_log_probs: NDArray[np.float32]
    advantages: NDArray[np.float32]
    loss_weights: NDArray[np.float32]
    temperatures: NDArray[np.float32]
    segments: Indices
    """The number of the token's segment."""
    versions: Indices
    """The weight version that sampled it."""

    @classmethod
    def of(
        cls, episodes: Sequence[Episode], advantages: Sequence[float], loss_weights: Sequence[float] | None = None
    ) -> Self:
        segments = [segment for episode in episodes for segment in episode.trajectory.segments]
        counts = [len(episode.keep_sets.sizes) for episode in episodes]
        temperatures = [episode.trajectory.sampling.temperature for episode in episodes]
        spans = np.array([span for episode in episodes for span in tokens_by_version(episode.trajectory)], np.int64)
        versions, span_lengths = spans.reshape(-1, 2).T
        return cls(
            ids=np.array([token for episode in episodes for token in episode.sampled_tokens()], np.int64),
            keep_sets=KeepSets(
                _joined([episode.keep_sets.sizes for episode in episodes]),
                _joined([episode.keep_sets.ids for episode in episodes]),
            ),
            engine_log_probs=np.array([value for segment in segments for value in segment.log_probs], np.float32),
            advantages=np.array(advantages, np.float32).repeat(counts),
            loss_weights=np.array(loss_weights or [1] * len(episodes), np.float32).repeat(counts),
            temperatures=np.array(temperatures, np.float32).repeat(counts),
            segments=np.arange(len(segments)).repeat([len(segment.log_probs) for segment in segments]),
            versions=versions.repeat(span_lengths),
        )


class MicroBatch(NamedTuple):
    """One chunk of the prefix tree, and the sampled tokens that it concerns, as indices into `SampledTokens`."""

    chunk: TreeChunk
    predicted: Indices
    """The tokens whose predictor is in this chunk."""
    predictors: Indices
    """The chunk's row for each of those predictors."""
    completed: Indices
    """All the tokens of each segment whose last predictor is in this chunk. Their loss can now be computed."""


class PackedBatch(NamedTuple):
    """A rank's episodes as micro-batches, in the order of their forward passes."""

    tree: ChunkedTree
    sampled: SampledTokens
    micro_batches: list[MicroBatch]

    @classmethod
    def filler(cls) -> Self:
        """A micro-batch of one token that predicts nothing, for a rank to run while it waits for the others."""
        tree = ChunkedTree(PrefixTree([TokenSequence(np.zeros(1, np.int64))]), 1)
        return cls(tree, SampledTokens.of([], []), [MicroBatch(tree.chunks[0], *[_NO_INDICES] * 3)])


def pack(
    episodes: Sequence[Episode],
    advantages: Sequence[float],
    max_tokens: int,
    weights: Weights = np.ones_like,
    *,
    loss_weights: Sequence[float] | None = None,
    skip_forced: bool = False,
    method: Method = Method.TREE,
) -> PackedBatch:
    """Pack episodes into micro-batches of at most `max_tokens` tokens. A shared prefix is in only one of them.

    `weights` is that of `ChunkedTree`. With `skip_forced`, the model is not run for a segment's last tokens if each was
    alone in its keep-set.
    """
    segments = [segment for episode in episodes for segment in _segment_inputs(episode, skip_forced)]
    tree = method.chunked([sequence for sequence, _ in segments], max_tokens, weights)
    located = [tree.locate(number, predictors) for number, (_, predictors) in enumerate(segments)]
    rows = _joined([rows for _, rows in located])
    predicted_in = _joined([chunks for chunks, _ in located])
    completed_in = _joined([np.full_like(chunks, chunks[-1]) for chunks, _ in located])
    predicted = _indices_by_value(predicted_in, len(tree.chunks))
    completed = _indices_by_value(completed_in, len(tree.chunks))
    micro_batches = [
        MicroBatch(chunk, predicted[n], rows[predicted[n]], completed[n]) for n, chunk in enumerate(tree.chunks)
    ]
    return PackedBatch(tree, SampledTokens.of(episodes, advantages, loss_weights), micro_batches)


def token_tree(episodes: Sequence[Episode], *, skip_forced: bool = False) -> PrefixTree:
    """The prefix tree of the tokens that `pack` runs the model on, whichever experts were chosen for them."""
    segments = (segment for episode in episodes for segment in _segment_inputs(episode, skip_forced))
    return PrefixTree([TokenSequence(sequence.tokens) for sequence, _ in segments])


def _segment_inputs(episode: Episode, skip_forced: bool) -> Iterator[tuple[TokenSequence, Indices]]:
    """For each segment that has sampled tokens: the model's input, and the positions of their predictors."""
    expert_rows = episode.experts.rows() if episode.experts else _NO_INDICES
    first_input = 0
    first_sampled = 0
    for segment in episode.trajectory.segments:
        places = np.flatnonzero(np.frombuffer(bytes(segment.loss_mask), np.bool_))
        if len(places):
            had_choice = episode.keep_sets.sizes[first_sampled : first_sampled + len(places)] > 1
            length = (places[had_choice] if skip_forced else places).max(initial=1)
            sequence = TokenSequence(np.array(segment.token_ids[:length], np.int64))
            if episode.experts:
                # A sampled token and its predictor keep the experts that the engine chose for this very segment.
                exact = np.union1d(places - 1, places)
                rows = expert_rows[first_input : first_input + length]
                sequence = TokenSequence(sequence.tokens, episode.experts.distinct, exact, rows)
            # The tokens that `skip_forced` left without a predictor get the last input. Any would do: each of them is
            # alone in its keep-set, so its log-prob is always 0.
            predictors = np.minimum(places, length) - 1
            yield sequence, predictors
        first_input += len(segment.token_ids) - 1
        first_sampled += len(places)


def _joined(arrays: list[Indices]) -> Indices:
    return np.concatenate([_NO_INDICES, *arrays])


def _indices_by_value(values: Indices, count: int) -> list[Indices]:
    """For each number below `count`, the indices at which `values` has it, in rising order."""
    return np.split(values.argsort(kind="stable"), np.bincount(values, minlength=count).cumsum()[:-1])


def to_device(array: NDArray[Any], device: torch.device) -> Tensor:
    """Copy an array to the device, without waiting for the device's queued work."""
    return torch.from_numpy(array).to(device, non_blocking=True)


class KeptLogits(NamedTuple):
    """The logits of each sampled token's keep-set, and which of them was sampled."""

    logits: Tensor
    """[tokens, keep], after temperature, padded with -inf."""
    sampled: Tensor
    """[tokens], the sampled token's column in `logits`."""


def kept_logits(
    model: PreTrainedModel, hidden: Tensor, keep_sets: KeepSets, tokens: Indices, temperatures: NDArray[np.float32]
) -> KeptLogits:
    """Apply the output head to `hidden`, [tokens, width], at the ids in each token's keep-set only.

    Never builds a [tokens, vocabulary] tensor. Indices are worked out on the host, so that it never waits for a GPU.
    """
    device = hidden.device
    sizes = keep_sets.sizes
    logits = head_logits_at(model, hidden, to_device(sizes, device), to_device(keep_sets.ids, device))
    tempered = logits / to_device(temperatures.repeat(sizes), device)
    rows = np.arange(len(sizes)).repeat(sizes)
    columns = np.arange(len(rows)) - keep_sets.starts[rows]
    padded = logits.new_full((len(sizes), sizes.max(initial=1)), -torch.inf)
    padded[to_device(rows, device), to_device(columns, device)] = tempered
    return KeptLogits(padded, to_device(columns[keep_sets.ids == tokens[rows]], device))


def all_logits(
    model: PreTrainedModel, hidden: Tensor, tokens: Indices, temperatures: NDArray[np.float32]
) -> KeptLogits:
    """Apply the output head over the whole vocabulary, as if the sampler had kept every token."""
    tempered = head_logits(model, hidden) / to_device(temperatures, hidden.device)[:, None]
    return KeptLogits(tempered, to_device(tokens, hidden.device))
