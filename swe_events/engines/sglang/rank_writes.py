"""Writing a patch into an SGLang rank's tensors, and hashing them. This part of our plugin needs no SGLang."""

import hashlib
from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

from swe_events.models.stored import FLOAT_DTYPES, TORCH_DTYPES, as_tensor
from swe_events.weights.patch import Write

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_HASHED_AT_ONCE = 64 << 20


class RankWrite(NamedTuple):
    """A checked write. It waits in the host's memory, as SGLang leaves little of a GPU's free."""

    target: Tensor
    positions: Tensor
    """The bits of unsigned 32-bit numbers."""
    values: Tensor

    def apply(self) -> None:
        device = self.target.device
        positions = self.positions.to(device, non_blocking=True).long().bitwise_and_(0xFFFFFFFF)
        values = self.values.to(device, non_blocking=True).to(self.target.dtype)
        # As integers, since torch cannot scatter 8-bit floats, and on a CPU widens the whole of a 16-bit tensor.
        bits = _INTEGERS[values.element_size()]
        self.target.view(bits).scatter_(0, positions, values.view(bits))


def checked_write(write: Write, tensor: Tensor | None) -> RankWrite:
    """Get a write ready for its tensor. Raises `ValueError` if it does not fit."""
    dtypes = FLOAT_DTYPES.values() if write.dtype in FLOAT_DTYPES else [TORCH_DTYPES[write.dtype]]
    fits = tensor is not None and tensor.dtype in dtypes and tensor.is_contiguous() and write.stop <= tensor.numel()
    if tensor is None or write.positions is None or not fits:
        raise ValueError(f"{write.tensor} ({write.dtype}) does not fit this model")
    target = tensor.data.view(-1)[write.start :]
    arrays = [as_tensor(write.positions, "I32"), as_tensor(write.values, write.dtype)]
    if target.is_cuda:
        with torch.cuda.device(target.device):
            arrays = [array.pin_memory() for array in arrays]
    return RankWrite(target, *arrays)


def sha256(tensor: Tensor) -> str:
    """The hash of a tensor's bytes. On a GPU it is read beside the engine's own work."""
    checksum = hashlib.sha256()
    with torch.cuda.stream(torch.cuda.Stream(tensor.device)) if tensor.is_cuda else nullcontext():
        for piece in tensor.data.reshape(-1).view(torch.uint8).split(_HASHED_AT_ONCE):
            checksum.update(piece.cpu().numpy().data)
    return checksum.hexdigest()
