"""Writing into a live model's parameters, and hashing them.

An update is first staged, which does all the reading, checking and converting while the model still serves.
Committing it is the only part that needs a pause, and it cannot fail.
"""

import hashlib
import warnings
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from swe_events.models.policy import TORCH_DTYPES, as_weights
from swe_events.weights.patch import Write, read_patch
from swe_events.weights.tensor_file import map_tensors
from swe_events.weights.tensors import BadWeights, Bits


class _Staged(NamedTuple):
    parameter: Tensor
    served_dtype: torch.dtype
    start: int
    positions: Tensor | None
    values: Tensor

    def write_to(self, tensor: Tensor) -> None:
        target = tensor.view(-1)[self.start :]
        if self.positions is None:
            target[: len(self.values)].copy_(self.values)
        else:
            target.scatter_(0, self.positions, self.values)


class Parameters:
    def __init__(self, model: PreTrainedModel, *, keep_spare: bool) -> None:
        """With a spare copy of the weights, a patch is staged into that, and its commit only swaps the two."""
        self._distinct = dict(model.named_parameters())
        self._by_name = dict(model.named_parameters(remove_duplicate=False))
        self._served_dtypes: dict[Tensor, torch.dtype] = {}
        self._staged: list[_Staged] = []
        self._spare: dict[Tensor, Tensor] = {each: each.data.clone() for each in self._distinct.values() if keep_spare}
        self._spare_lacks: list[_Staged] | None = []
        """What would make the spare copy equal the live one, or None if nothing short of copying would."""

    def load_folder(self, folder: Path) -> None:
        """Like SGLang, this takes a folder with only some of the tensors, and skips names it does not know."""
        found = {
            spec: bits for path in sorted(folder.glob("*.safetensors")) for spec, bits in map_tensors(path).items()
        }
        known = {spec: bits for spec, bits in found.items() if spec.name in self._by_name}
        if not known:
            raise BadWeights(f"{folder} holds none of this model's tensors")
        for spec in known:
            if spec.shape != self._by_name[spec.name].shape:
                raise BadWeights(f"{spec.name} in {folder} has the shape {spec.shape}, which is not this model's")
        self._write_in_place([self._stage(Write(spec.name, spec.dtype, 0, None, bits)) for spec, bits in known.items()])
        self._spare_lacks = None

    def stage_patches(self, paths: list[Path]) -> None:
        self._staged = [self._stage(write) for path in paths for write in read_patch(path)]
        if self._spare:
            lacks, self._spare_lacks = self._spare_lacks, None
            for parameter, spare in self._spare.items() if lacks is None else ():
                spare.copy_(parameter.data)
            for write in (*(lacks or ()), *self._staged):
                write.write_to(self._spare[write.parameter])

    def commit_patches(self) -> int:
        """Returns how many tensors changed."""
        staged, self._staged = self._staged, []
        if self._spare:
            for parameter, spare in self._spare.items():
                parameter.data, self._spare[parameter] = spare, parameter.data
            self._spare_lacks = staged
        else:
            self._write_in_place(staged)
        return len({write.parameter for write in staged})

    def checksums(self, names: list[str] | None) -> dict[str, str]:
        """SHA-256 of each parameter in the dtype it was loaded from, or in fp32 if that would lose a bit."""
        checksums = {}
        for name in names or self._distinct:
            if (parameter := self._by_name.get(name)) is None:
                raise BadWeights(f"the model has no parameter {name}")
            narrow = parameter.data.to(self._served_dtypes.get(parameter, torch.float32))
            exact = narrow if torch.equal(narrow.float(), parameter.data) else parameter.data
            checksums[name] = hashlib.sha256(as_weights({name: exact}).bits[name].data).hexdigest()
        return checksums

    def _stage(self, write: Write) -> _Staged:
        span = len(write.values) if write.positions is None else int(write.positions.max()) + 1
        parameter = self._by_name.get(write.tensor)
        if parameter is None or write.dtype not in TORCH_DTYPES or write.start + span > parameter.numel():
            raise BadWeights(f"{write.tensor} ({write.dtype}) does not fit this model")
        values = _borrow(write.values).view(TORCH_DTYPES[write.dtype])
        if write.positions is None:
            return _Staged(parameter, values.dtype, write.start, None, values)
        positions = torch.from_numpy(write.positions.astype("int64")).to(parameter.device)
        return _Staged(parameter, values.dtype, write.start, positions, values.to(parameter.data))

    def _write_in_place(self, writes: list[_Staged]) -> None:
        for write in writes:
            write.write_to(write.parameter.data)
            self._served_dtypes[write.parameter] = write.served_dtype


def _borrow(bits: Bits) -> Tensor:
    with warnings.catch_warnings(action="ignore"):  # torch warns of read-only memory, which we only read.
        return torch.from_numpy(bits)
