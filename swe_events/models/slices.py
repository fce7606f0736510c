"""Where each published tensor, which is named and shaped as in the model's files, lies in the model's parameters.

`transformers` converts tensors as it loads them: it renames them, stacks a layer's experts, and fuses, splits,
transposes or interleaves matrices. To find where the elements end up, we run its conversions on probes: tensors that
hold their own positions in place of values.
"""

import copy
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Transpose,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)

from swe_events.errors import one_line
from swe_events.models.dtensors import first_element, local
from swe_events.models.stored import Shape
from swe_events.weights.tensors import CHUNK_ELEMENTS, BadWeights

_FILE_SHAPES = "swe_events_file_shapes"


class Axis(NamedTuple):
    """One axis of a slice: its length, and how far one step along it moves in each of the two flattened tensors."""

    size: int
    published_stride: int
    stride: int


class Slice(NamedTuple):
    """Some elements of a published tensor, and where they lie in one of the model's tensors. Both are flattened."""

    tensor: Tensor
    """A parameter, or a buffer that is saved in the model's files."""
    start: int
    published_start: int
    axes: tuple[Axis, ...]
    """In the order of the published tensor's elements, outermost first."""

    @property
    def size(self) -> int:
        return math.prod(axis.size for axis in self.axes)

    @property
    def is_contiguous(self) -> bool:
        return self.axes == (Axis(self.size, 1, 1),)

    @property
    def stop(self) -> int:
        """The index just after its last element in the model's tensor."""
        return self.start + 1 + sum((axis.size - 1) * axis.stride for axis in self.axes)

    @property
    def published_stop(self) -> int:
        """The index just after its last element in the published tensor."""
        return self.published_start + 1 + sum((axis.size - 1) * axis.published_stride for axis in self.axes)

    def covering(self, start: int, stop: int) -> "Slice | None":
        """The steps along its outer axis that may hold elements `start` to `stop` of the published tensor, if any."""
        outer, *inner = self.axes
        first = max(0, (start - self.published_start) // outer.published_stride)
        last = min(outer.size - 1, (stop - 1 - self.published_start) // outer.published_stride)
        if first > last:
            return None
        starts = self.start + first * outer.stride, self.published_start + first * outer.published_stride
        return Slice(self.tensor, *starts, (outer._replace(size=last - first + 1), *inner))

    def in_model(self, whole: Tensor) -> Tensor:
        """A view of these elements in `whole`, which holds all of `tensor`."""
        sizes, _, strides = zip(*self.axes, strict=True)
        return whole.view(-1)[self.start :].as_strided(sizes, strides)

    def in_published(self, whole: Tensor) -> Tensor:
        """A view of these elements in the whole published tensor."""
        sizes, strides, _ = zip(*self.axes, strict=True)
        return whole.view(-1)[self.published_start :].as_strided(sizes, strides)

    def locate(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Which of these positions in the published tensor are in the slice, as a mask, and where those lie."""
        rest = positions - self.published_start
        inside = rest >= 0
        located = torch.full_like(rest, self.start)
        for axis in self.axes:
            index = rest // axis.published_stride
            inside &= index < axis.size
            located += index * axis.stride
            rest -= index * axis.published_stride
        inside &= rest == 0
        return inside, located[inside]

    def on_this_rank(self, start: int, stop: int) -> range:
        """Bounds, in this rank's shard of `tensor`, on where elements `start` to `stop` of the published tensor lie.

        They are exact if the slice is contiguous.
        """
        part = self.covering(start, stop)
        if part is None:
            return range(0)
        first = first_element(self.tensor)
        return range(max(0, part.start - first), max(0, min(local(self.tensor).numel(), part.stop - first)))

    def write(self, start: int, values: Tensor, dtype: torch.dtype) -> None:
        """Write this rank's part of `values`, rounded to `dtype`. They begin at published element `start`."""
        shard = local(self.tensor).view(-1)
        first = first_element(self.tensor)
        if self.is_contiguous:
            span = self.on_this_rank(start, start + len(values))
            skipped = first + span.start - self.start + self.published_start - start
            shard[span.start : span.start + len(span)] = values[skipped : skipped + len(span)].to(dtype)
            return
        for offset in range(0, len(values), CHUNK_ELEMENTS):
            chunk = values[offset : offset + CHUNK_ELEMENTS]
            if self.on_this_rank(start + offset, start + offset + len(chunk)):
                inside, located = self.locate(start + offset + torch.arange(len(chunk)))
                is_own = (located >= first) & (located < first + len(shard))
                shard[located[is_own] - first] = chunk[inside][is_own].to(dtype).to(shard)


class PublishedTensor(NamedTuple):
    """A tensor of the model's files, as slices of the model's own tensors. Any elements in no slice are padding."""

    shape: Shape
    slices: list[Slice]
    copy_of: str | None = None
    """If the files hold a tied parameter twice, the name of the first copy."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_one_range(self) -> bool:
        """Whether it is consecutive elements of one tensor, as most are."""
        return self.slices[0].axes == (Axis(self.size, 1, 1),)

    @property
    def is_whole_tensor(self) -> bool:
        """Whether it is one of the model's tensors, under another name at most."""
        return self.is_one_range and self.shape == self.slices[0].tensor.shape

    def values(self, wholes: Mapping[Tensor, Tensor]) -> Tensor:
        """Its values, flat, given those of the whole model tensors that it lies in. May be a view of one of them."""
        first = self.slices[0]
        if self.is_one_range:
            return first.in_model(wholes[first.tensor])
        values = wholes[first.tensor].new_zeros(self.size)
        for part in self.slices:
            part.in_published(values).copy_(part.in_model(wholes[part.tensor]))
        return values


def remember_files(model: PreTrainedModel, shapes: Mapping[str, Shape]) -> None:
    """Record the names and shapes in the model's files, for `published_slices`."""
    setattr(model, _FILE_SHAPES, dict(shapes))


def published_slices(model: PreTrainedModel, shapes: Mapping[str, Shape] | None = None) -> dict[str, PublishedTensor]:
    """Place the tensors with these names and `shapes` in the model, as `from_pretrained` would. Omits any it ignores.

    By default they are those of the model's files, or for a model without files, those that it would be saved as.
    """
    if shapes is None:
        shapes = getattr(model, _FILE_SHAPES, None) or saved_shapes(model)
    state = model.state_dict(keep_vars=True)
    slices = defaultdict(list)
    for target, converter, sources in _conversions(model, state, shapes):
        source_shapes = {name: shapes[name] for name in sources}
        if converter is None or all(isinstance(operation, Transpose) for operation in converter.operations):
            found = _permuted(state[target], converter, source_shapes)
        else:
            found = _converted(model, state, target, converter, sources, source_shapes)
        for name, part in found:
            slices[name].append(part)
    first_copies: dict[tuple[Tensor, int], str] = {}
    published = {}
    for name, parts in slices.items():
        first = first_copies.setdefault((parts[0].tensor, parts[0].start), name)
        published[name] = PublishedTensor(shapes[name], parts, None if first == name else first)
    return published


def saved_shapes(model: PreTrainedModel) -> dict[str, Shape]:
    """The names and shapes that `save_pretrained` gives the tensors of a model that was not loaded from files."""
    first_names = {tensor: name for name, tensor in reversed(model.state_dict(keep_vars=True).items())}
    empty = {name: torch.empty(tensor.shape, device="meta") for tensor, name in first_names.items()}
    return {name: tuple(tensor.shape) for name, tensor in revert_weight_conversion(model, empty).items()}


class _Conversion(NamedTuple):
    """The tensors of the files that `transformers` converts together."""

    target: str
    """The name of the model's tensor that they become, or of the first if there are several."""
    converter: WeightConverter | None
    sources: dict[str, str | None]
    """The tensors' names, each with the converter's pattern that it matched."""


def _conversions(model: PreTrainedModel, state: dict[str, Tensor], shapes: Mapping[str, Shape]) -> list[_Conversion]:
    """Group the tensors by the rules of `from_pretrained`, in the order of the model's own tensors."""
    transforms = get_model_conversion_mapping(model)
    renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
    converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    found: dict[str, _Conversion] = {}
    for name in sorted(shapes, key=dot_natural_key):
        target, pattern = rename_source_key(name, renamings, converters, model.base_model_prefix, state)
        if target not in state and name in state:
            target, pattern = rename_source_key(name, [], [], model.base_model_prefix, state)
        if target in state:
            conversion = found.setdefault(target, _Conversion(target, by_pattern[pattern] if pattern else None, {}))
            if conversion.converter or not conversion.sources:  # Of two names for one tensor, the first is loaded.
                conversion.sources[name] = pattern
    return [found[target] for target in state if target in found]


def _permuted(
    tensor: Tensor, converter: WeightConverter | None, shapes: Mapping[str, Shape]
) -> Iterator[tuple[str, Slice]]:
    """The slice of a tensor that is only renamed or transposed. A probe of transposed experts would take gigabytes."""
    name, shape = next(iter(shapes.items()))
    view = torch.empty(shape, device="meta")
    for operation in converter.operations if converter else ():
        assert isinstance(operation, Transpose)
        if not (operation.check_dims and view.shape == tensor.shape):
            view = view.transpose(operation.dim0, operation.dim1)
    if view.shape != tensor.shape:
        raise BadWeights(f"{name} has the shape {shape}, which does not fit this model's {tuple(tensor.shape)}")
    axes = map(Axis, view.shape, view.stride(), view.contiguous().stride())
    yield name, Slice(tensor, 0, 0, _merged(sorted(axes, key=lambda axis: -axis.published_stride)))


def _converted(
    model: PreTrainedModel,
    state: dict[str, Tensor],
    target: str,
    converter: WeightConverter,
    sources: Mapping[str, str | None],
    shapes: Mapping[str, Shape],
) -> Iterator[tuple[str, Slice]]:
    """The slices of the tensors that one converter joins, splits or reorders."""

    def probed(width: int | None) -> list[tuple[str, Slice]]:
        """Convert probes that have a number for each row of `width` elements, or for each element if that is None."""
        running = copy.deepcopy(converter)
        ranges = {}
        total = 0
        for name, shape in shapes.items():
            probe_shape = (*shape[:-1], 1) if width else shape
            ranges[name] = range(total, total + math.prod(probe_shape))
            probe: Any = torch.arange(total, ranges[name].stop).view(probe_shape)
            running.add_tensor(target, name, sources[name] or name, probe)
            total = ranges[name].stop
        # Some conversions ask the model for a parameter's shape, or cast to its dtype.
        integers = SimpleNamespace(
            get_parameter=lambda name: torch.empty(state[name].shape, dtype=torch.int64, device="meta")
        )
        found: list[tuple[str, Slice]] = []
        for name, result in running.convert(target, model=integers, config=model.config).items():
            probe = result[0] if isinstance(result, list) else result
            tensor = state[name]
            if probe.dtype != torch.int64 or (*probe.shape[:-1], probe.shape[-1] * (width or 1)) != tensor.shape:
                raise ValueError(f"{name} would not get the shape {tuple(tensor.shape)}")
            found += _slices_from_probe(tensor, probe.flatten(), ranges, width or 1)
        return found

    first = next(iter(shapes.values()))
    # Most conversions move whole rows, and a probe of rows is thousands of times smaller.
    if len(first) > 1 and all(shape[-1:] == first[-1:] == state[target].shape[-1:] for shape in shapes.values()):
        with suppress(RuntimeError, ValueError):
            yield from probed(first[-1])
            return
    try:
        yield from probed(None)
    except (RuntimeError, ValueError, KeyError, IndexError) as error:
        raise BadWeights(
            f"{next(iter(shapes))} and the {len(shapes) - 1} tensors that load with it do not fit this model's "
            f"{target} ({one_line(error)})"
        ) from error


def _slices_from_probe(
    tensor: Tensor, probe: Tensor, ranges: Mapping[str, range], width: int
) -> Iterator[tuple[str, Slice]]:
    """Read the slices off a converted probe. `ranges` has the numbers that each published tensor's probe held."""
    places = torch.full((max(numbers.stop for numbers in ranges.values()),), -1)
    places[probe] = torch.arange(len(probe))
    if (places >= 0).sum() != len(probe):
        raise ValueError("the conversion repeats elements")
    for name, numbers in ranges.items():
        own = places[numbers.start : numbers.stop]
        taken = (own >= 0).nonzero()[:, 0]
        if len(taken):
            pairs = width * torch.stack([taken, own[taken]], 1)
            published_start, start = pairs[0].tolist()
            yield name, Slice(tensor, start, published_start, _merged([*_axes_of(pairs), Axis(width, 1, 1)]))


def _axes_of(pairs: Tensor) -> list[Axis]:
    """The axes that generate these pairs of positions, [elements, 2], which are sorted by the published position."""
    axes: list[Axis] = []
    while len(pairs) > 1:
        steps = pairs.diff(dim=0)
        turns = (steps != steps[0]).any(1).nonzero()
        size = int(turns[0]) + 1 if len(turns) else len(pairs)
        if len(pairs) % size or steps[0, 1] < 0 or (pairs.view(-1, size, 2).diff(dim=1) != steps[0]).any():
            raise ValueError("the conversion moves elements in no regular pattern")
        axes.insert(0, Axis(size, *steps[0].tolist()))
        pairs = pairs[::size].contiguous()
    return axes


def _merged(axes: list[Axis]) -> tuple[Axis, ...]:
    """The same elements with the fewest axes. A contiguous slice has one."""
    merged: list[Axis] = []
    for axis in (axis for axis in axes if axis.size != 1):
        if merged and merged[-1][1:] == (axis.size * axis.published_stride, axis.size * axis.stride):
            axis = axis._replace(size=merged.pop().size * axis.size)
        merged.append(axis)
    return tuple(merged) or (Axis(1, 1, 1),)
