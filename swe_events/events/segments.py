"""An episode's segments, and their short form on the bus, in which each leaves out what an earlier one starts with."""

from bisect import bisect
from collections.abc import Sequence
from itertools import compress, count
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import Field, model_validator

from swe_events.events.envelope import Count, Part

_Items = TypeVar("_Items", str, list[Any])

MAX_EPISODE_TOKENS = 1 << 26
"""The most tokens in all of an episode's segments together: 512 contexts of 128k tokens."""


class VersionSpan(Part):
    """The weight version that sampled a range of tokens. `start` and `end` index the segment's sampled tokens only."""

    version: Count
    start: Count
    end: Count


class Parent(Part):
    """The earlier segment of the same episode that a segment starts like."""

    segment: Count
    """The earlier segment's index."""
    tokens: Count
    """How many of its first tokens the later segment starts with. In the later segment they carry no loss."""


class Segment(Part):
    """One continuous context of an episode, token for token as the engine saw it."""

    token_ids: list[Count] = Field(min_length=1)
    """Prompts, tool results and sampled tokens."""
    loss_mask: list[Literal[0, 1]]
    """1 where the policy sampled the token."""
    log_probs: list[Annotated[float, Field(ge=-1e4, le=1e-3)]]
    """The engine's log-prob of each sampled token, after temperature and renormalised over its keep-set."""
    versions: list[VersionSpan]
    """Which weight version sampled which tokens. The spans cover all sampled tokens, in order."""
    parent: Parent | None = None
    """If set, `token_ids` and `loss_mask` leave out the tokens that it names. A decoded trajectory has them back."""

    @model_validator(mode="after")
    def _is_aligned(self) -> Self:
        if len(self.loss_mask) != len(self.token_ids) or self.loss_mask[0]:
            raise ValueError("loss_mask must match token_ids and start with a token that was not sampled")
        if sum(self.loss_mask) != len(self.log_probs):
            raise ValueError("there must be one log-prob for each sampled token")
        starts = [span.start for span in self.versions]
        ends = [span.end for span in self.versions]
        if [*starts, len(self.log_probs)] != [0, *ends] or ends != sorted(ends):
            raise ValueError("version spans must cover the sampled tokens, in order")
        return self


def common_length(first: _Items, second: _Items) -> int:
    """The length of the start that two sequences share, by halving, so that slices do the comparing."""
    low = 0
    high = min(len(first), len(second))
    while low < high:
        middle = (low + high + 1) // 2
        if first[low:middle] == second[low:middle]:
            low = middle
        else:
            high = middle - 1
    return low


def shortened(segments: Sequence[Segment]) -> list[Segment]:
    """The segments, each with the earlier one that it shares most tokens with as its parent."""
    result = []
    in_order: list[tuple[list[int], int]] = []  # Sorted by tokens, so the best match is next to a new segment's place.
    for number, segment in enumerate(segments):
        place = bisect(in_order, (segment.token_ids, number))
        neighbours = in_order[max(0, place - 1) : place + 1]
        matches = [(common_length(tokens, segment.token_ids), earlier) for tokens, earlier in neighbours]
        in_order.insert(place, (segment.token_ids, number))
        shared, parent = max(matches, default=(0, 0))
        # What is left must be a valid segment, which starts with a token that was not sampled.
        first_sampled = next(compress(count(), segment.loss_mask), len(segment.loss_mask))
        shared = min(shared, first_sampled - 1)
        rest = {"token_ids": segment.token_ids[shared:], "loss_mask": segment.loss_mask[shared:]}
        rest_with_parent = rest | {"parent": Parent(segment=parent, tokens=shared)}
        result.append(segment.model_copy(update=rest_with_parent) if shared else segment)
    return result


def restored(segments: Sequence[Segment]) -> list[Segment]:
    """The segments with their parents' tokens put back. Raises `ValueError` if a parent does not have them."""
    if sum(len(each.token_ids) + (each.parent.tokens if each.parent else 0) for each in segments) > MAX_EPISODE_TOKENS:
        raise ValueError(f"they have more than {MAX_EPISODE_TOKENS:,} tokens together")
    result: list[Segment] = []
    for segment in segments:
        parent = segment.parent
        if parent is None:
            result.append(segment)
            continue
        if parent.segment >= len(result) or parent.tokens > len(result[parent.segment].token_ids):
            raise ValueError("a parent must be an earlier segment, with at least the tokens that are taken from it")
        token_ids = result[parent.segment].token_ids[: parent.tokens] + segment.token_ids
        loss_mask = [0] * parent.tokens + segment.loss_mask
        result.append(segment.model_copy(update={"token_ids": token_ids, "loss_mask": loss_mask, "parent": None}))
    return result
