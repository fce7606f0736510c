"""Copying the weights from the ranks' shards into the chunks that each rank publishes, a bounded amount at a time.

A chunk is a range of the elements of a published tensor: one that is named and shaped as in the model's files.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import groupby

from torch import Tensor

from swe_events.models.dtensors import local
from swe_events.models.slices import PublishedTensor, Slice
from swe_events.models.stored import TORCH_DTYPES, as_tensor
from swe_events.trainer.distributed import Ranks
from swe_events.trainer.transfer import Span, fetch_spans
from swe_events.weights.rank_weights import RankWeights
from swe_events.weights.tensors import Chunk, Weights

_CHUNKS_AT_ONCE = 128


def export_chunks(
    weights: RankWeights | Weights,
    placed: Mapping[str, PublishedTensor],
    readers: Mapping[Tensor, Callable[[int, int], Tensor]],
    ranks: Ranks,
) -> None:
    """Fill the chunks of `weights` that belong to the `placed` tensors. All ranks call this together.

    `readers` give a range of this rank's flat shard, for those of the model's tensors that are not served as they are.
    """
    served = {spec.name: TORCH_DTYPES[spec.dtype] for spec in weights.specs if spec.name in placed}
    dtypes = {part.tensor: served[name] for name, tensor in placed.items() for part in tensor.slices}
    tensors = list(dtypes)
    numbers = {tensor: number for number, tensor in enumerate(tensors)}

    def read(span: Span) -> Tensor:
        tensor = tensors[span.tensor]
        if tensor in readers:
            return readers[tensor](span.start, span.stop)
        return local(tensor).reshape(-1)[span.start : span.stop]

    wanted = [chunk for chunk in weights.chunks if chunk.spec.name in placed]
    for first in range(0, int(ranks.gather_numbers(len(wanted)).max()), _CHUNKS_AT_ONCE):
        runs = list(_runs(wanted[first : first + _CHUNKS_AT_ONCE], placed))
        spans = [Span(numbers[part.tensor], part.start, part.stop) for _, parts in runs for part in parts]
        fetched = iter(fetch_spans(ranks, spans, tensors, read, list(dtypes.values())))
        for chunks, parts in runs:
            values = _assembled([(part, next(fetched)) for part in parts], chunks[0].start, chunks[-1].stop)
            for chunk, own in zip(chunks, values.split(chunks[0].stop - chunks[0].start), strict=True):
                as_tensor(weights[chunk], chunk.spec.dtype).copy_(own)


def _runs(chunks: Iterable[Chunk], placed: Mapping[str, PublishedTensor]) -> Iterator[tuple[list[Chunk], list[Slice]]]:
    """Each tensor's chunks, which are consecutive, and the slices of the model that cover them."""
    for name, group in groupby(chunks, lambda chunk: chunk.spec.name):
        run = list(group)
        parts = (part.covering(run[0].start, run[-1].stop) for part in placed[name].slices)
        yield run, [part for part in parts if part] or placed[name].slices[:1]


def _assembled(parts: list[tuple[Slice, Tensor]], start: int, stop: int) -> Tensor:
    """Elements `start` to `stop` of a published tensor, given slices and the range of the model that each lies in."""
    first, values = parts[0]
    if first.is_contiguous and (first.published_start, first.size) == (start, stop - start):
        return values
    origin = min(start, *(part.published_start for part, _ in parts))
    end = max(stop, *(part.published_stop for part, _ in parts))
    published = values.new_zeros(end - origin)
    for part, values in parts:
        moved = part._replace(start=0, published_start=part.published_start - origin)
        moved.in_published(published).copy_(moved.in_model(values))
    return published[start - origin : stop - origin]
