"""FP8 and NVFP4 matrices in the local engine.

The engine computes on their dequantised values. It also keeps the packed bytes (codes and their scales), because a
weight update arrives as a patch: a list of writes to those bytes.
"""

from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
from torch import Tensor

from swe_events.engines.staging import StagedWrite
from swe_events.models.packed_format import Packing, packed_matrices
from swe_events.models.slices import PublishedTensor
from swe_events.models.stored import map_folder, read_packed
from swe_events.weights.patch import Write
from swe_events.weights.tensors import BadWeights, Bits, TensorSpec


class PackedMatrices:
    """The packed bytes of a model's matrices. It turns patches to those bytes into writes of float values."""

    def __init__(self, slices: Mapping[str, PublishedTensor]) -> None:
        self._slices = slices
        self.tensors: dict[str, tuple[TensorSpec, Bits]] = {}
        """The codes and scales, by their names in the model's files."""
        self.matrix_of: dict[str, str] = {}
        self.packings: dict[str, Packing] = {}
        self._staged: dict[str, tuple[TensorSpec, Bits]] = {}

    def load_folder(self, folder: Path, loaded: Iterable[str]) -> None:
        """Keep a copy of the folder's packed matrices, and forget any other of the matrices `loaded` from it."""
        stored = map_folder(folder)
        replaced = set(loaded)
        new = {matrix: packing for matrix, packing in packed_matrices(stored).items() if matrix in replaced}
        self.packings = {matrix: packing for matrix, packing in self.packings.items() if matrix not in replaced} | new
        self.matrix_of = {name: matrix for matrix, packing in self.packings.items() for name in packing.names(matrix)}
        self.tensors = {
            name: (stored[name][0], np.array(stored[name][1])) if matrix in new else self.tensors[name]
            for name, matrix in self.matrix_of.items()
        }

    def stage(self, writes: Iterable[Write]) -> list[StagedWrite]:
        """Turn a patch's writes, which target packed bytes, into parameter writes. Nothing changes until `commit`."""
        self._staged = {}
        for write in writes:
            if write.tensor not in self._staged:
                spec, bits = self.tensors[write.tensor]
                self._staged[write.tensor] = spec, bits.copy()
            _, bits = self._staged[write.tensor]
            if write.stop > len(bits) or write.values.dtype != bits.dtype:
                raise BadWeights(f"{write.tensor} ({write.dtype}) does not fit this model")
            target = bits[write.start :]
            if write.positions is None:
                target[: len(write.values)] = write.values
            else:
                target[write.positions] = write.values
        after = self.tensors | self._staged
        matrices = dict.fromkeys(self.matrix_of[name] for name in self._staged)
        return [self._changes(matrix, read_packed(after, matrix, self.packings[matrix])) for matrix in matrices]

    def commit(self) -> None:
        """Make the bytes from the last `stage` the current ones."""
        self.tensors = self.tensors | self._staged
        self._staged = {}

    def values(self, matrix: str) -> Tensor:
        """The matrix's dequantised values, flattened."""
        return read_packed(self.tensors, matrix, self.packings[matrix])

    def _changes(self, matrix: str, values: Tensor) -> StagedWrite:
        """One write of those of the `values` that differ from the model's."""
        [part] = self._slices[matrix].slices
        served = part.in_model(part.tensor.data)
        values = values.to(served)
        positions = (values != served).nonzero()[:, 0]
        return StagedWrite(part.tensor, part.start, positions, values[positions])
