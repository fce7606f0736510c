"""The tensors that a run publishes: those of the model's files, with their names and shapes.

Most lie in the model that is trained. The rest are carried: a vision tower, say, or a multi-token prediction head. The
text model does not read them, so they have no parameters, and every version holds them unchanged.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Self

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from swe_events.models.building import check_complete, check_dtypes, kept_in_fp32
from swe_events.models.packed_format import packed_matrices, unpacked_shape
from swe_events.models.slices import published_slices
from swe_events.models.stored import DTYPE_NAMES, TORCH_DTYPES, Shape, StoredTensors, as_tensor
from swe_events.weights.rank_weights import RankWeights
from swe_events.weights.tensors import Bits, Chunk, TensorSpec, Weights


class PublishedWeights:
    """The published tensors' dtypes and their places in the model. It loads them into this rank's shard."""

    def __init__(
        self,
        model: PreTrainedModel,
        shapes: Mapping[str, Shape],
        dtype: torch.dtype,
        given: Mapping[str, str],
        *,
        is_resumed: bool = False,
    ) -> None:
        """Publish tensors of these `shapes`, with the weights in `dtype`.

        `given` has the dtypes in the model's files, or with `is_resumed` those that the run has published so far.
        """
        self._model = model
        self.placed = published_slices(model, shapes)
        check_complete(model, self.placed)
        kept = kept_in_fp32(model, dtype)
        self.dtypes: dict[Tensor, torch.dtype] = {}
        """The dtype that engines get each of the model's tensors in."""
        self.specs: dict[str, TensorSpec] = {}
        for name, shape in shapes.items():
            tensors = [part.tensor for part in self.placed[name].slices] if name in self.placed else []
            served = DTYPE_NAMES[dtype]
            if is_resumed or not tensors:
                served = given.get(name) or served
            elif not _is_weight(tensors[0]):  # A buffer, such as DeepSeek's balancing bias, is not trained or rounded.
                served = DTYPE_NAMES[tensors[0].dtype]
            elif given.get(name) == "F32" and kept.issuperset(tensors):
                # `transformers` also widens some weights that the files and SGLang hold in 16 bits. Those stay so.
                served = "F32"
            self.specs[name] = TensorSpec(name=name, dtype=served, shape=shape)
            self.dtypes |= dict.fromkeys(tensors, TORCH_DTYPES[served])
        self.carried = {name: spec for name, spec in self.specs.items() if name not in self.placed}
        self._carried_chunks: dict[Chunk, Bits] = {}
        self._stored: StoredTensors | None = None

    @classmethod
    def of_version(cls, model: PreTrainedModel, specs: Sequence[TensorSpec], dtype: torch.dtype) -> Self:
        """For a run that resumes, which publishes the same tensors as before, whichever release chose them."""
        by_name = {spec.name: spec for spec in specs}
        packed = packed_matrices(by_name)
        parts = {name for matrix, packing in packed.items() for name in packing.names(matrix)}
        plain = [spec for spec in specs if spec.name not in parts]
        shapes = {spec.name: spec.shape for spec in plain}
        shapes |= {matrix: unpacked_shape(by_name[matrix + packing.codes]) for matrix, packing in packed.items()}
        return cls(model, shapes, dtype, {spec.name: spec.dtype for spec in plain}, is_resumed=True)

    @property
    def unused(self) -> list[str]:
        """The tensors that an engine may skip: the carried ones, and the second copy of a tied parameter."""
        return sorted([*self.carried, *(name for name, tensor in self.placed.items() if tensor.copy_of)])

    def holds_part_of(self, chunk: Chunk) -> bool:
        """Whether this rank's shard of the model may hold an element of the chunk."""
        tensor = self.placed.get(chunk.spec.name)
        return bool(tensor and any(part.on_this_rank(chunk.start, chunk.stop) for part in tensor.slices))

    def load_stored(self, stored: StoredTensors) -> None:
        """Load a folder's tensors, whatever their layout. A rank reads only those that it holds a part of."""
        shapes = {name: spec.shape for name, spec in self.specs.items()}
        placed = self.placed if stored.shapes == shapes else published_slices(self._model, stored.shapes)
        check_complete(self._model, placed)
        check_dtypes(stored, placed)
        for name, tensor in placed.items():
            own = [part for part in tensor.slices if part.on_this_rank(0, tensor.size)]
            if own and not tensor.copy_of:
                values = stored.read(name, self.dtypes[own[0].tensor])
                for part in own:
                    part.write(0, values, self.dtypes[part.tensor])
        self._stored = stored if self.carried else None

    def load_chunks(self, weights: RankWeights) -> None:
        """Load chunks of a published version: this rank's rows of the model, or the carried chunks that it exports."""
        for chunk in weights.chunks:
            if chunk.spec.name not in self.placed:
                self._carried_chunks[chunk] = weights[chunk]
                continue
            for part in self.placed[chunk.spec.name].slices:
                part.write(chunk.start, as_tensor(weights[chunk], chunk.spec.dtype), self.dtypes[part.tensor])

    def fill_carried(self, weights: RankWeights | Weights) -> None:
        """Fill the chunks of `weights` that belong to carried tensors."""
        chunks = defaultdict(list)
        for chunk in weights.chunks:
            chunks[chunk.spec.name].append(chunk)
        for name in self.carried:
            if absent := [chunk for chunk in chunks[name] if chunk not in self._carried_chunks]:
                assert self._stored
                bits = self._stored.bits(name, TORCH_DTYPES.get(self.specs[name].dtype, torch.float32))
                # Keep copies, as the folder may change during the run, and dequantising again would be slow.
                self._carried_chunks |= {chunk: bits[chunk.start : chunk.stop].copy() for chunk in absent}
            for chunk in chunks[name]:
                weights[chunk][:] = self._carried_chunks[chunk]


def _is_weight(tensor: Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) and tensor.is_floating_point()
