"""Updating the local engine's weights while it serves, and computing their checksums.

An update is first staged, which does all the reading, checking and converting while the model still serves.
Committing it is the only part that needs a pause, and it cannot fail.

A patch is a file of the weight elements that changed between two versions, as positions and new values. A tensor's
published name is the one that it has in the model's Hugging Face files.
"""

import hashlib
from pathlib import Path

import torch
from transformers import PreTrainedModel

from swe_events.engines.local.packed import PackedMatrices
from swe_events.engines.staging import StagedWrite, stage
from swe_events.models.building import check_dtypes, write_whole
from swe_events.models.slices import PublishedTensor, published_slices
from swe_events.models.stored import FLOAT_DTYPES, TORCH_DTYPES, StoredTensors, as_tensor
from swe_events.weights.patch import Write, read_patch
from swe_events.weights.tensors import CHUNK_ELEMENTS, BadWeights, Bits


class Parameters:
    """A live model's weights, addressed by their published names."""

    def __init__(self, model: PreTrainedModel, *, keep_spare: bool) -> None:
        """With `keep_spare`, hold a second copy of the weights. Staging writes to it, and a commit swaps the copies."""
        self._model = model
        self._slices = published_slices(model)
        self._served_dtypes: dict[str, torch.dtype] = {}
        self._staged: list[StagedWrite] = []
        self._packed = PackedMatrices(self._slices)
        tensors = model.state_dict(keep_vars=True).values()
        self._spare = {tensor: tensor.data.clone() for tensor in tensors if keep_spare}
        self._spare_backlog: list[StagedWrite] | None = []
        """The writes that would make the spare weights equal the live ones, or None if all must be copied over."""

    def load_folder(self, folder: Path) -> None:
        """Load a model folder. As in SGLang, it may hold only some of the tensors, and unknown names are skipped."""
        stored = StoredTensors(folder)
        found = self._place(stored)
        if not found:
            raise BadWeights(f"{folder} holds none of this model's tensors")
        check_dtypes(stored, found)
        # A run may publish other names than those of the folder that the engine started on. Forget those they replace.
        renamed = {part.tensor for name in found.keys() - self._slices.keys() for part in found[name].slices}
        for name in self._slices.keys() - found.keys():
            if self._slices[name].slices[0].tensor in renamed:
                del self._slices[name]
        self._slices.update(found)
        for name, tensor in found.items():
            values = stored.read(name)
            self._served_dtypes[name] = values.dtype
            write_whole(tensor, values)
        self._packed.load_folder(folder, found)
        self._spare_backlog = None

    def stage_patches(self, paths: list[Path]) -> None:
        """Read, check and convert the patches, leaving the live weights as they are."""
        writes = [write for path in paths for write in read_patch(path)]
        packed = self._packed.tensors  # Tensors published in FP8 or NVFP4, whose writes must be dequantised.
        plain = [staged for write in writes if write.tensor not in packed for staged in self._stage(write)]
        self._staged = plain + self._packed.stage(write for write in writes if write.tensor in packed)
        if self._spare:
            backlog = self._spare_backlog
            self._spare_backlog = None  # Until the commit, mark the spare as needing a full copy of the live weights.
            if backlog is None:
                for parameter, spare in self._spare.items():
                    spare.copy_(parameter.data)
                backlog = []
            for write in backlog + self._staged:
                write.write_to(self._spare[write.parameter])

    def commit_patches(self) -> int:
        """Make the staged patches live. Returns how many tensors changed."""
        staged = self._staged
        self._staged = []
        self._packed.commit()
        if self._spare:
            for parameter, spare in self._spare.items():
                parameter.data, self._spare[parameter] = spare, parameter.data
            self._spare_backlog = staged
        else:
            for write in staged:
                write.write_to(write.parameter.data)
        return len({write.parameter for write in staged})

    def checksums(self, names: list[str] | None) -> dict[str, str]:
        """SHA-256 of the named published tensors, or of all, in the dtype that each was loaded from.

        If converting to that dtype would change a tensor's values, it is hashed in the model's dtype, usually fp32.
        """
        whole = {each.slices[0].tensor: name for name, each in self._slices.items() if each.is_whole_tensor}
        state = self._model.state_dict(keep_vars=True)
        tied = {
            alias: whole[tensor] for alias, tensor in state.items() if tensor in whole and alias not in self._slices
        }
        asked = names or {*self._slices.keys() - self._packed.packings.keys(), *self._packed.tensors}
        return {name: hashlib.sha256(self._as_published(tied.get(name, name)).data).hexdigest() for name in asked}

    def _as_published(self, name: str) -> Bits:
        """A tensor's bytes in its published dtype, or in the model's own dtype if converting would change a value."""
        matrix = self._packed.matrix_of.get(name, name)
        tensor = self._slices.get(matrix)
        if tensor is None:
            raise BadWeights(f"the model has no parameter {name}")
        values = tensor.values({part.tensor: part.tensor.data for part in tensor.slices})
        if name in self._packed.tensors:
            is_scale = name != matrix + self._packed.packings[matrix].codes
            if is_scale or torch.equal(self._packed.values(matrix), values.float().cpu()):
                return self._packed.tensors[name][1]
        narrow = values.to(self._served_dtypes.get(name, torch.float32 if values.is_floating_point() else values.dtype))
        widened = (chunk.to(values.dtype) for chunk in narrow.split(CHUNK_ELEMENTS))
        is_lossless = all(map(torch.equal, widened, values.split(CHUNK_ELEMENTS)))
        exact = narrow if is_lossless else values
        return exact.cpu().contiguous().view(torch.uint8).numpy()

    def _place(self, stored: StoredTensors) -> dict[str, PublishedTensor]:
        """Where each of a folder's tensors lies in the model."""
        known = {name: each for name, each in self._slices.items() if stored.shapes.get(name) == each.shape}
        return known | published_slices(
            self._model, {name: shape for name, shape in stored.shapes.items() if name not in known}
        )

    def _stage(self, write: Write) -> list[StagedWrite]:
        """Check and convert a write to a tensor that is not quantised, and record its dtype for `checksums`."""
        staged = _stage_published(write, self._slices.get(write.tensor))
        self._served_dtypes[write.tensor] = TORCH_DTYPES[write.dtype]
        return staged


def _stage_published(write: Write, tensor: PublishedTensor | None) -> list[StagedWrite]:
    """Stage a write to a tensor that the model may hold transposed, interleaved or in several parameters."""
    if tensor is None or write.dtype not in FLOAT_DTYPES or write.stop > tensor.size:
        raise BadWeights(f"{write.tensor} ({write.dtype}) does not fit this model")
    if tensor.is_one_range:
        [part] = tensor.slices
        return [stage(write, part.tensor, range(part.start, part.start + part.size))]
    values = as_tensor(write.values, write.dtype)
    offsets = (
        torch.arange(len(values)) if write.positions is None else torch.from_numpy(write.positions.astype("int64"))
    )
    staged = []
    for part in tensor.slices:
        inside, located = part.locate(write.start + offsets)
        if len(located):
            data = part.tensor.data
            staged.append(StagedWrite(part.tensor, 0, located.to(data.device), values[inside].to(data)))
    return staged
