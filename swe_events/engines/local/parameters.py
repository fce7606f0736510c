"""Writing into a live model's parameters, and hashing them. Everything is checked before the first write."""

import hashlib
import warnings
from pathlib import Path

import torch
from torch import Tensor
from transformers import PreTrainedModel

from swe_events.models.policy import TORCH_DTYPES, as_weights
from swe_events.weights.patch import Write, read_patch
from swe_events.weights.tensor_file import map_tensors
from swe_events.weights.tensors import BadWeights, Bits


class Parameters:
    def __init__(self, model: PreTrainedModel) -> None:
        self._distinct = [name for name, _ in model.named_parameters()]
        self._tensors = {name: tensor.data for name, tensor in model.named_parameters(remove_duplicate=False)}
        self._served_dtypes: dict[int, torch.dtype] = {}
        """By address, which tied parameters share."""

    def load_folder(self, folder: Path) -> int:
        """Like SGLang, this takes a folder with only some of the tensors, and skips names it does not know."""
        found = {
            spec: bits for path in sorted(folder.glob("*.safetensors")) for spec, bits in map_tensors(path).items()
        }
        known = {spec: bits for spec, bits in found.items() if spec.name in self._tensors}
        if not known:
            raise BadWeights(f"{folder} holds none of this model's tensors")
        for spec in known:
            if spec.shape != self._tensors[spec.name].shape:
                raise BadWeights(f"{spec.name} in {folder} has the shape {spec.shape}, which is not this model's")
        return self._write([Write(spec.name, spec.dtype, 0, None, bits) for spec, bits in known.items()])

    def apply_patches(self, paths: list[Path]) -> int:
        return self._write([write for path in paths for write in read_patch(path)])

    def checksums(self, names: list[str] | None) -> dict[str, str]:
        """SHA-256 of each parameter in the dtype it was served in, or in fp32 if that would lose a bit."""
        checksums = {}
        for name in names or self._distinct:
            if name not in self._tensors:
                raise BadWeights(f"the model has no parameter {name}")
            tensor = self._tensors[name]
            narrow = tensor.to(self._served_dtypes.get(tensor.data_ptr(), torch.float32))
            exact = narrow if torch.equal(narrow.float(), tensor) else tensor
            checksums[name] = hashlib.sha256(as_weights({name: exact}).bits[name].data).hexdigest()
        return checksums

    def _write(self, writes: list[Write]) -> int:
        for write in writes:
            span = len(write.values) if write.positions is None else int(write.positions.max()) + 1
            target = self._tensors.get(write.tensor)
            if target is None or write.dtype not in TORCH_DTYPES or write.start + span > target.numel():
                raise BadWeights(f"{write.tensor} ({write.dtype}) does not fit this model")
        for write in writes:
            target = self._tensors[write.tensor].view(-1)[write.start :]
            values = _borrow(write.values).view(TORCH_DTYPES[write.dtype])
            if write.positions is None:
                target[: len(values)].copy_(values)
            else:
                positions = _borrow(write.positions).view(torch.int32).to(target.device, torch.long)
                target.index_copy_(0, positions, values.to(target))
            self._served_dtypes[self._tensors[write.tensor].data_ptr()] = values.dtype
        return len({write.tensor for write in writes})


def _borrow(bits: Bits) -> Tensor:
    with warnings.catch_warnings(action="ignore"):  # torch warns of read-only memory, which we only read.
        return torch.from_numpy(bits)
