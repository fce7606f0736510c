"""Prepare a weight update while the inference engine is still generating.

The engine must pause while its weights change. Checks and conversions are done first, so the pause only writes values.
A patch is a weight update in the form of writes, each of which has new values for some elements of one tensor.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from swe_events.models.stored import FLOAT_DTYPES, as_tensor
from swe_events.weights.patch import Write
from swe_events.weights.tensors import BadWeights


class StagedWrite(NamedTuple):
    """A checked write to one parameter, ready to be applied."""

    parameter: Tensor
    start: int
    """An offset into the flattened parameter."""
    positions: Tensor | None
    """Where each value goes, counted from `start`. None if the values are consecutive."""
    values: Tensor

    def write_to(self, tensor: Tensor) -> None:
        """Write the values into `tensor`, which is the parameter's data or a copy of it."""
        target = tensor.view(-1)[self.start :]
        if self.positions is None:
            target[: len(self.values)].copy_(self.values)
        else:
            target.scatter_(0, self.positions, self.values)


def stage(write: Write, parameter: Tensor, within: range) -> StagedWrite:
    """Check that a write fits the parameter, and convert it to tensors. Raises `BadWeights` if it does not fit.

    `within` is the range of the parameter's elements that the write's tensor occupies, as when a parameter stacks
    several experts' matrices.
    """
    if not parameter.is_contiguous() or write.dtype not in FLOAT_DTYPES or write.stop > len(within):
        raise BadWeights(f"{write.tensor} ({write.dtype}) does not fit this model")
    values = as_tensor(write.values, write.dtype)
    if write.positions is None:
        return StagedWrite(parameter, within.start + write.start, None, values)
    positions = torch.from_numpy(write.positions.astype("int64")).to(parameter.device)
    return StagedWrite(parameter, within.start + write.start, positions, values.to(parameter.data))
