"""NVFP4 (4-bit) matrices in the local engine.

The engine computes on their dequantised values. It also keeps the packed bytes (4-bit codes and their scales), because
a weight update arrives as a patch: a list of writes to those bytes.
"""

from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from swe_events.engines.staging import StagedWrite
from swe_events.models.nvfp4 import Blocks, dequantise
from swe_events.models.packed_format import BLOCK, packed_tensors
from swe_events.models.slices import PublishedTensor
from swe_events.models.stored import map_folder, read_packed
from swe_events.weights.patch import Write
from swe_events.weights.tensors import BadWeights, Bits


class PackedMatrices:
    """The packed bytes of a model's NVFP4 matrices. It turns patches to those bytes into writes of float values."""

    def __init__(self, slices: Mapping[str, PublishedTensor]) -> None:
        self._slices = slices
        self.bits: dict[str, Bits] = {}
        """The codes, block scales and global scales, by their names in the model's files."""
        self._matrix_of: dict[str, str] = {}
        self._staged: dict[str, Bits] = {}

    def load_folder(self, folder: Path) -> None:
        """Keep a copy of the folder's packed matrices, and forget any matrix that the folder stores unpacked."""
        stored = map_folder(folder)
        kept = {name: matrix for name, matrix in self._matrix_of.items() if matrix not in stored}
        new = {name: matrix for name, matrix in packed_tensors(stored).items() if matrix in self._slices}
        self._matrix_of = kept | new
        self.bits = {name: self.bits[name] for name in kept} | {name: np.array(stored[name][1]) for name in new}

    def stage(self, writes: Iterable[Write]) -> list[StagedWrite]:
        """Turn a patch's writes, which target packed bytes, into parameter writes. Nothing changes until `commit`."""
        self._staged = {}
        for write in writes:
            if write.tensor not in self._staged:
                self._staged[write.tensor] = self.bits[write.tensor].copy()
            bits = self._staged[write.tensor]
            if write.stop > len(bits) or write.values.dtype != bits.dtype:
                raise BadWeights(f"{write.tensor} ({write.dtype}) does not fit this model")
            target = bits[write.start :]
            if write.positions is None:
                target[: len(write.values)] = write.values
            else:
                target[write.positions] = write.values
        after = self.bits | self._staged
        matrices = dict.fromkeys(self._matrix_of[name] for name in self._staged)
        return [self._changes(matrix, after) for matrix in matrices]

    def commit(self) -> None:
        """Make the bytes from the last `stage` the current ones."""
        self.bits = self.bits | self._staged
        self._staged = {}

    def values(self, matrix: str) -> Tensor:
        """The matrix's dequantised values, flattened."""
        return dequantise(*read_packed(matrix, self.bits)).view(-1)

    def _changes(self, matrix: str, after: Mapping[str, Bits]) -> StagedWrite:
        """Build one write with the dequantised values of every block whose codes or scales are different in `after`."""
        old, old_scale = read_packed(matrix, self.bits)
        new, scale = read_packed(matrix, after)
        # A block's 8 bytes of codes are compared as one int64.
        differs = (old.codes.view(torch.int64) != new.codes.view(torch.int64))[:, 0] | (old.scales != new.scales)
        changed = (differs | (old_scale != scale)).nonzero()[:, 0]
        values = dequantise(Blocks(new.codes[changed], new.scales[changed]), scale).view(-1)
        [part] = self._slices[matrix].slices
        positions = (BLOCK * changed[:, None] + torch.arange(BLOCK)).view(-1)
        return StagedWrite(part.tensor, part.start, positions.to(part.tensor.device), values.to(part.tensor.data))
