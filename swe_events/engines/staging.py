"""A patch's write, checked and converted for a live tensor, so that only the write itself is left for the pause."""

from typing import NamedTuple

import torch
from torch import Tensor

from swe_events.models.slices import TORCH_DTYPES, as_tensor
from swe_events.weights.patch import Write
from swe_events.weights.tensors import BadWeights


class Staged(NamedTuple):
    parameter: Tensor
    start: int
    positions: Tensor | None
    values: Tensor

    def write_to(self, tensor: Tensor) -> None:
        target = tensor.view(-1)[self.start :]
        if self.positions is None:
            target[: len(self.values)].copy_(self.values)
        else:
            target.scatter_(0, self.positions, self.values)


def stage(write: Write, parameter: Tensor | None, within: range | None = None) -> Staged:
    """`within` is the part of the parameter that the write's tensor is. By default, all of it."""
    span = within or range(0 if parameter is None else parameter.numel())
    if parameter is None or not parameter.is_contiguous() or write.dtype not in TORCH_DTYPES or write.stop > len(span):
        raise BadWeights(f"{write.tensor} ({write.dtype}) does not fit this model")
    values = as_tensor(write.values, write.dtype)
    if write.positions is None:
        return Staged(parameter, span.start + write.start, None, values)
    positions = torch.from_numpy(write.positions.astype("int64")).to(parameter.device)
    return Staged(parameter, span.start + write.start, positions, values.to(parameter.data))
