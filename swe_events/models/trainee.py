"""The trainer's copy of a model: whole in a lone process, or sharded over the ranks by FSDP2."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from swe_events.models.policy import allocate, empty_model, loading, read_all, switch_to_tree_attention
from swe_events.models.ranks import Ranks
from swe_events.models.routers import Routers
from swe_events.models.shards import first_element, gathered, local
from swe_events.models.slices import DTYPE_NAMES, as_tensor, published_slices
from swe_events.weights.share import Share
from swe_events.weights.tensors import Chunk, TensorSpec

Result = TypeVar("Result")


class _Root(nn.Module):
    """FSDP gathers the embeddings and the head around a module's call, and our passes use them directly."""

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, compute: Callable[[PreTrainedModel], Result]) -> Result:
        return compute(self.model)


class Trainee:
    def __init__(
        self, folder: Path, ranks: Ranks, dtype: torch.dtype, *, mixed_precision: bool = False, recompute: bool = False
    ) -> None:
        """Reads only the config. Load weights next, and then call `verify`. `dtype` is the served one."""
        self.ranks, self.dtype = ranks, dtype
        with loading(folder):
            self.model = empty_model(folder)
        self._root = _Root(self.model)
        layers = decoder_layers(self.model)
        for layer in layers if recompute else ():
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
        precision = MixedPrecisionPolicy(dtype if mixed_precision else None, torch.float32, cast_forward_inputs=False)
        for module in (*layers, self._root):
            allocate(module, ranks.device)
            if ranks.mesh:
                fully_shard(module, mesh=ranks.mesh, mp_policy=precision, reshard_after_forward=True)
        self.routers = Routers(self.model)
        self._slices = published_slices(self.model)
        self.specs = [
            TensorSpec(name=name, dtype=DTYPE_NAMES[self._served_dtype(part.tensor)], shape=part.shape)
            for name, part in sorted(self._slices.items())
        ]

    def run(self, compute: Callable[[PreTrainedModel], Result]) -> Result:
        """All ranks must call this together."""
        result: Result = self._root(compute)
        return result

    def verify(self) -> None:
        with torch.no_grad():
            self.run(switch_to_tree_attention)

    def holds_part_of(self, chunk: Chunk) -> bool:
        return self._overlap(chunk.spec.name, chunk.start, chunk.stop)[0].numel() > 0

    def load_folder(self, folder: Path) -> None:
        """The files are mapped, so a rank reads only its own rows."""
        with loading(folder):
            for name, values in read_all(folder, self._slices).items():
                self._write(name, 0, values)

    def load_chunks(self, share: Share) -> None:
        for chunk in share.chunks:
            self._write(chunk.spec.name, chunk.start, as_tensor(share[chunk], chunk.spec.dtype))

    @torch.no_grad()
    def export(self, share: Share) -> Share:
        """Fill `share` with the weights as served. All ranks call this together, and gather one tensor at a time."""
        wanted = defaultdict(list)
        for chunk in share.chunks:
            wanted[self._slices[chunk.spec.name].tensor].append(chunk)
        for tensor in dict.fromkeys(part.tensor for part in self._slices.values()):
            whole = gathered(tensor, local(tensor).to(self._served_dtype(tensor)))
            for chunk in wanted[tensor]:
                values = whole.reshape(-1)[self._slices[chunk.spec.name].start :][chunk.start : chunk.stop]
                as_tensor(share[chunk], chunk.spec.dtype).copy_(values)
        return share

    def _served_dtype(self, tensor: Tensor) -> torch.dtype:
        """Buffers, such as DeepSeek's balancing bias, are not trained and stay in fp32."""
        return self.dtype if isinstance(tensor, nn.Parameter) else torch.float32

    def _write(self, name: str, start: int, values: Tensor) -> None:
        target, skipped = self._overlap(name, start, start + len(values))
        target.copy_(values[skipped : skipped + len(target)].to(self._served_dtype(self._slices[name].tensor)))

    def _overlap(self, name: str, start: int, stop: int) -> tuple[Tensor, int]:
        """This rank's part of a range of a published tensor, flat, and how far into the range that begins."""
        part = self._slices[name]
        offset = part.start - first_element(part.tensor)
        return local(part.tensor).view(-1)[max(0, start + offset) : max(0, stop + offset)], max(0, -start - offset)


def decoder_layers(model: PreTrainedModel) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
