"""LoRA (https://arxiv.org/abs/2106.09685): training a low-rank change to each of the frozen layers' matrices.

Engines serve the merged matrix, rounded to `model.dtype`. So the trainer computes with exactly that. It merges a
layer's matrices as the layer runs, and again for the backward pass, so that only the base stays in memory.

A matrix is `base + scale * left @ right`. LoRA's B is `left`, or `right` if the matrix is stored transposed.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
import xxhash
from torch import Tensor, nn
from transformers import PreTrainedModel

from swe_events.errors import RunError
from swe_events.models.dtensors import first_row, local
from swe_events.models.layers import LayerMatrix, layer_matrices
from swe_events.trainer.distributed import Ranks
from swe_events.trainer.transfer import Span, fetch_spans

ALPHA = 32
"""The change is scaled by this over the rank, which makes the best learning rate nearly the same at any rank."""
LEFT = "_lora_left"
RIGHT = "_lora_right"
"""The suffixes that, added to a matrix's name, give the names of its two factors."""

_MERGED_AT_ONCE = 1 << 26
_REMAKE = "swe_events_remake"


class Adapters:
    """The factors of all of a model's matrices. They are parameters of the modules that hold those matrices."""

    def __init__(self, model: PreTrainedModel, rank: int, dtype: torch.dtype) -> None:
        """Freeze a model that has no memory yet, and add the factors. `dtype` is that of the served weights."""
        self._scale = ALPHA / rank
        self._dtype = dtype
        self._is_enabled = True
        found = list(layer_matrices(model))
        self.matrices = list({matrix.parameter: matrix for matrix in found}.values())
        if not self.matrices:
            raise RunError("the model has no decoder layers with matrices to adapt; unset trainer.lora_rank")
        if len({(matrix.module, matrix.name) for matrix in found}) > len(self.matrices):
            raise RunError("the model's layers share matrices, which LoRA cannot adapt; unset trainer.lora_rank")
        model.requires_grad_(False)
        by_scope = defaultdict(list)
        for matrix in found:
            # Experts may be gathered only for their own call. Other matrices may be read outside their module.
            by_scope[matrix.module if matrix.parameter.dim() == 3 else matrix.layer].append(matrix)
        for matrix in self.matrices:
            *experts, rows, columns = matrix.parameter.shape
            for suffix, shape in ((LEFT, (*experts, rows, rank)), (RIGHT, (*experts, rank, columns))):
                matrix.module.register_parameter(matrix.name + suffix, nn.Parameter(torch.empty(shape, device="meta")))
        for scope, matrices in by_scope.items():
            scope.forward = partial(self._call_merged, matrices, scope.forward)
        model.register_state_dict_post_hook(_without_factors)

    def initialise(self, seed: int) -> None:
        """Make every A random, with the same values however it is sharded, and every B zero."""
        for number, matrix in enumerate(self.matrices):
            left, right = _factors(matrix)
            lora_a, lora_b = (left, right) if matrix.is_transposed else (right, left)
            shape = lora_a.shape[-2:]
            bound = shape[0 if matrix.is_transposed else 1] ** -0.5
            rows = local(lora_a)
            first = first_row(lora_a)
            if rows.dim() == 3:
                for expert, values in enumerate(rows, first):
                    values.copy_(_uniform(shape, bound, (seed, number, expert)))
            else:
                rows.copy_(_uniform(shape, bound, (seed, number))[first:][: len(rows)])
            local(lora_b).zero_()

    @contextmanager
    def in_use(self, is_enabled: bool) -> Iterator[None]:
        """A block that runs the model with its adapters, or as the base. Its graph keeps no merged matrix."""
        self._is_enabled = is_enabled
        try:
            with torch.autograd.graph.saved_tensors_hooks(_pack, _unpack):
                yield
        finally:
            self._is_enabled = True

    def merged_readers(self, ranks: Ranks) -> dict[Tensor, Callable[[int, int], Tensor]]:
        """For each matrix, a function that merges a range of this rank's flat shard. All ranks call this together."""
        rights = [_factors(matrix)[1] for matrix in self.matrices]
        # Each row of a matrix needs all of `right`. An expert's factors are already on the rank that holds the expert.
        spans = [Span(number, 0, right.numel()) for number, right in enumerate(rights) if right.dim() == 2]

        def read(span: Span) -> Tensor:
            return local(rights[span.tensor]).view(-1)[span.start : span.stop]

        wholes = iter(fetch_spans(ranks, spans, rights, read, [self._dtype] * len(rights)))
        return {
            matrix.parameter: partial(
                self._read_merged, matrix, next(wholes).view(right.shape) if right.dim() == 2 else local(right)
            )
            for matrix, right in zip(self.matrices, rights, strict=True)
        }

    def _read_merged(self, matrix: LayerMatrix, right: Tensor, start: int, stop: int) -> Tensor:
        base = local(matrix.parameter)
        width = math.prod(base.shape[1:])
        rows = slice(start // width, -(-stop // width))
        left = local(_factors(matrix)[0])[rows]
        merged = _merge(base[rows], left, right[rows] if right.dim() == 3 else right, self._scale, self._dtype)
        return merged.view(-1)[start % width :][: stop - start]

    def _call_merged(self, matrices: list[LayerMatrix], forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Call `forward` while the modules show their merged matrices in place of the base."""
        for matrix in matrices:
            vars(matrix.module)[matrix.name] = self._as_computed(matrix)
        try:
            return forward(*args, **kwargs)
        finally:
            for matrix in matrices:
                del vars(matrix.module)[matrix.name]

    def _as_computed(self, matrix: LayerMatrix) -> Tensor:
        base = matrix.parameter
        left, right = _factors(matrix)
        device = base.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else left.dtype
        if not self._is_enabled:
            return base.to(dtype)
        remake = partial(_merge, base, left, right, self._scale, dtype)
        merged: Tensor = _Merged.apply(left, right, remake, self._scale)
        setattr(merged, _REMAKE, remake)
        return merged


@torch.no_grad()
def _merge(base: Tensor, left: Tensor, right: Tensor, scale: float, dtype: torch.dtype) -> Tensor:
    """The merged matrix in `dtype`. It and its factors are first rounded to the served dtype, that of `base`."""
    merged = torch.empty_like(base, dtype=dtype)
    left, right = (factor.to(base.dtype).float() for factor in (left, right))
    rows = max(1, _MERGED_AT_ONCE // math.prod(base.shape[1:]))
    with torch.autocast(base.device.type, enabled=False):
        for first in range(0, len(base), rows):
            part = slice(first, first + rows)
            exact = base[part].to(torch.float32, copy=True)
            if base.dim() == 3:
                exact.baddbmm_(left[part], right[part], alpha=scale)
            else:
                exact.addmm_(left[part], right, alpha=scale)
            merged[part] = exact.to(base.dtype)
    return merged


class _Merged(torch.autograd.Function):
    """A merged matrix. Its gradient goes straight through the rounding to the factors."""

    @staticmethod
    def forward(context: Any, left: Tensor, right: Tensor, merge: Callable[[], Tensor], scale: float) -> Tensor:
        context.save_for_backward(left, right)
        context.scale = scale
        return merge()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, None, None]:
        gradient = gradients[0]
        left, right = (factor.to(gradient.dtype) for factor in context.saved_tensors)
        return context.scale * (gradient @ right.mT), context.scale * (left.mT @ gradient), None, None


class _SavedView(NamedTuple):
    """What autograd keeps in place of a view of a merged matrix."""

    remake: Callable[[], Tensor]
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int


def _pack(tensor: Tensor) -> Tensor | _SavedView:
    remake = getattr(tensor if tensor._base is None else tensor._base, _REMAKE, None)
    if remake is None:
        return tensor.detach()
    return _SavedView(remake, tensor.shape, tensor.stride(), int(tensor.storage_offset()))


def _unpack(saved: Tensor | _SavedView) -> Tensor:
    return saved if isinstance(saved, Tensor) else saved.remake().as_strided(saved.shape, saved.strides, saved.offset)


def _factors(matrix: LayerMatrix) -> tuple[Tensor, Tensor]:
    return getattr(matrix.module, matrix.name + LEFT), getattr(matrix.module, matrix.name + RIGHT)


def _uniform(shape: torch.Size, bound: float, key: tuple[int, ...]) -> Tensor:
    generator = torch.Generator().manual_seed(xxhash.xxh32_intdigest(repr(key).encode()))
    return torch.empty(shape).uniform_(-bound, bound, generator=generator)


def _without_factors(_model: nn.Module, state: dict[str, Tensor], *_: Any) -> None:
    """Leave the factors out of a state dict, which must list only what the model's files hold."""
    for name in [name for name in state if name.endswith((LEFT, RIGHT))]:
        del state[name]
