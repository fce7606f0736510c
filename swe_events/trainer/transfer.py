"""Fetching parts of sharded tensors from the ranks that hold them. Unlike in an all-gather, a rank gets no more."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from swe_events.models.dtensors import elements_by_rank, first_element
from swe_events.trainer.distributed import Ranks


class Span(NamedTuple):
    """Elements `start` to `stop` of a flattened tensor. All ranks know the tensor by the same number."""

    tensor: int
    start: int
    stop: int


Read = Callable[[Span], Tensor]
"""Gives the values of a span that this rank holds."""


def fetch_spans(
    ranks: Ranks, wanted: Sequence[Span], tensors: Sequence[Tensor], read: Read, dtypes: Sequence[torch.dtype]
) -> list[Tensor]:
    """The values of spans of sharded `tensors`, flat. All ranks call this together, each with the spans that it wants.

    `read` gets spans that count from the start of this rank's shard. Values travel in `dtypes`, one for each tensor.
    """

    def read_own(span: Span) -> Tensor:
        first = first_element(tensors[span.tensor])
        return read(Span(span.tensor, span.start - first, span.stop - first))

    parts = [_by_holder(span, tensors[span.tensor], ranks.rank) for span in wanted]
    fetched = iter(fetch(ranks, [part for each in parts for part in each], read_own, dtypes))
    return [next(fetched) if len(each) == 1 else torch.cat([next(fetched) for _ in each]) for each in parts]


def fetch(ranks: Ranks, wanted: Sequence[tuple[int, Span]], read: Read, dtypes: Sequence[torch.dtype]) -> list[Tensor]:
    """The values of each span, from the rank that is given beside it. All ranks call this together."""
    if ranks.size == 1:
        return [read(span) for _, span in wanted]
    requests: list[list[Span]] = [[] for _ in range(ranks.size)]
    for holder, span in wanted:
        requests[holder].append(span)
    messages = ranks.exchange([np.array(spans, np.int64).tobytes() for spans in requests])
    asked = [list(map(Span._make, np.frombuffer(each, np.int64).reshape(-1, 3).tolist())) for each in messages]

    def size(span: Span) -> int:
        return (span.stop - span.start) * dtypes[span.tensor].itemsize

    nothing = torch.empty(0, dtype=torch.uint8, device=ranks.device)
    outgoing = [read(span).to(ranks.device, dtypes[span.tensor]).view(torch.uint8) for spans in asked for span in spans]
    sent_sizes = [sum(map(size, spans)) for spans in asked]
    incoming_sizes = [sum(map(size, spans)) for spans in requests]
    incoming = ranks.exchange_on_device(torch.cat([nothing, *outgoing]), sent_sizes, incoming_sizes)
    pieces = [iter(data.split(list(map(size, spans)))) for data, spans in zip(incoming, requests, strict=True)]
    # A piece is copied because it may start at an address that its dtype does not allow.
    return [next(pieces[holder]).clone().view(dtypes[span.tensor]) for holder, span in wanted]


def _by_holder(span: Span, tensor: Tensor, own_rank: int) -> list[tuple[int, Span]]:
    """A span's parts, in order, each with the rank of this replica that holds it."""
    if not isinstance(tensor, DTensor):
        return [(own_rank, span)]
    return [
        (rank, Span(span.tensor, max(span.start, held.start), min(span.stop, held.stop)))
        for rank, held in elements_by_rank(tensor).items()
        if held.start < span.stop and span.start < held.stop
    ]
