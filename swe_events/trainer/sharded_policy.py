"""The trainer's copy of a model: whole in a lone process, or sharded over the ranks by FSDP2.

A published tensor has the name and shape that it has in the model's Hugging Face files. Weights are published in that
form for the engines to serve, and a chunk is a range of one such tensor's elements.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from swe_events.config import Config
from swe_events.errors import RunError
from swe_events.models.building import allocate, empty_model, loading, read_all
from swe_events.models.dtensors import first_element, gathered, local
from swe_events.models.packed_format import packed_specs
from swe_events.models.policy import switch_to_tree_attention
from swe_events.models.routers import Routers
from swe_events.models.slices import DTYPE_NAMES, as_tensor, published_slices
from swe_events.trainer.distributed import Ranks
from swe_events.trainer.quantiser import Quantiser
from swe_events.trainer.work import WorkModel
from swe_events.weights.rank_weights import RankWeights
from swe_events.weights.tensors import Chunk, TensorSpec

Result = TypeVar("Result")

_ROUNDED_AT_ONCE = 1 << 20


class _Root(nn.Module):
    """Wraps any computation on the model in a module call, so that FSDP gathers the embeddings and the head for it.

    The trainer uses the embeddings and the head without calling the model's own `forward`.
    """

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, compute: Callable[[PreTrainedModel], Result]) -> Result:
        return compute(self.model)


class ShardedPolicy:
    """This rank's shard of the model. It runs forward passes, and loads and exports weights by published name."""

    def __init__(self, folder: Path, ranks: Ranks, config: Config) -> None:
        """Build the model from the folder's config, with no weights. Once they are in, call `enable_tree_attention`."""
        mixed_precision = config.trainer.mixed_precision
        dtype = getattr(torch, config.model.dtype)
        if mixed_precision and not ranks.mesh:
            raise RunError(
                "trainer.mixed_precision needs FSDP; set devices.trainer, or start the trainer with torchrun"
            )
        self.ranks = ranks
        self._dtype = dtype
        self._quantisation_aware = config.trainer.quantization_aware
        with loading(folder):
            self.model = empty_model(folder)
        heads = self.model.config.num_attention_heads
        if heads % ranks.context.size:
            raise RunError(
                f"trainer.context_parallel = {ranks.context.size} does not divide the model's {heads} attention heads; "
                "choose a number that does"
            )
        self._root = _Root(self.model)
        layers = decoder_layers(self.model)
        if config.trainer.activation_checkpointing:
            for layer in layers:
                layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
        precision = MixedPrecisionPolicy(dtype if mixed_precision else None, torch.float32, cast_forward_inputs=False)
        for module in (*layers, self._root):
            allocate(module, ranks.device)
            if ranks.mesh:
                fully_shard(module, mesh=ranks.mesh, mp_policy=precision, reshard_after_forward=True)
        self.routers = Routers(self.model)
        self.work = WorkModel.of(self.model.config, layers)
        self._slices = published_slices(self.model)
        packed = {parameter for layer in layers for parameter in layer.parameters() if config.model.quantization}
        in_layers = {name: part for name, part in self._slices.items() if part.tensor in packed}
        self._quantiser = Quantiser(in_layers, self.model.config.model_type, ranks)
        self.specs = sorted((spec for name in self._slices for spec in self._specs_of(name)), key=attrgetter("name"))

    def run(self, compute: Callable[[PreTrainedModel], Result]) -> Result:
        """Call `compute` on the model, with FSDP gathering its parameters. All ranks call this together."""
        result: Result = self._root(compute)
        return result

    def enable_tree_attention(self) -> None:
        """Switch to attention that computes a shared prefix once. Raises `RunError` if that changes the logits."""
        with torch.no_grad():
            self.run(switch_to_tree_attention)

    def holds_part_of(self, chunk: Chunk) -> bool:
        """Whether any element of a published tensor's chunk is on this rank."""
        own, _ = self._overlap(chunk.spec.name, chunk.start, chunk.stop)
        return own.numel() > 0

    def load_folder(self, folder: Path) -> None:
        """Load weights from a Hugging Face model folder. It is memory-mapped, so a rank reads only its own rows."""
        with loading(folder):
            for name, values in read_all(folder, self._slices).items():
                self._write(name, 0, values)

    def load_chunks(self, weights: RankWeights) -> None:
        """Load this rank's rows from chunks of a published version."""
        for chunk in weights.chunks:
            self._write(chunk.spec.name, chunk.start, as_tensor(weights[chunk], chunk.spec.dtype))

    def load_master_weights(self, masters: Mapping[str, Tensor]) -> None:
        """Set the parameters to the fp32 master weights, rounded or quantised exactly as engines will serve them.

        All ranks call this together. Without `trainer.quantization_aware`, the parameters are only rounded.
        """
        rows: dict[Tensor, Tensor] = {parameter: masters[name] for name, parameter in self.model.named_parameters()}
        if self._quantiser.matrices:
            self._quantiser.quantise(rows, into_parameters=self._quantisation_aware)
        for parameter, master in rows.items():
            if not (self._quantisation_aware and self._quantiser.holds(parameter)):
                _round_into(local(parameter), master, self._dtype)

    @torch.no_grad()
    def export(self, weights: RankWeights) -> RankWeights:
        """Fill `weights` with the values as served. All ranks call this together, and gather one tensor at a time."""
        wanted = defaultdict(list)
        for chunk in weights.chunks:
            wanted[chunk.spec.name].append(chunk)
        for name, values in self.published_tensors():
            for chunk in wanted[name]:
                as_tensor(weights[chunk], chunk.spec.dtype).copy_(values[chunk.start : chunk.stop])
        return weights

    def published_tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Each whole tensor, flat, under its published name. All ranks go through this together."""
        parts = defaultdict(list)
        for name, part in self._slices.items():
            parts[part.tensor].append((name, part))
        for tensor, named in parts.items():
            if self._quantiser.holds(tensor):
                yield from self._quantiser.published(tensor)
            else:  # Casting before the gather halves the traffic between ranks.
                rows = local(tensor).to(self._served_dtype(tensor) if self.ranks.mesh else tensor.dtype)
                whole = gathered(tensor, rows).reshape(-1)
                yield from ((name, whole[part.start : part.stop]) for name, part in named)

    def _specs_of(self, name: str) -> list[TensorSpec]:
        part = self._slices[name]
        if name in self._quantiser.matrices:
            return packed_specs(name, part.shape)
        return [TensorSpec(name=name, dtype=DTYPE_NAMES[self._served_dtype(part.tensor)], shape=part.shape)]

    def _served_dtype(self, tensor: Tensor) -> torch.dtype:
        """`model.dtype` for a parameter. Buffers, such as DeepSeek's balancing bias, are not trained and stay fp32."""
        return self._dtype if isinstance(tensor, nn.Parameter) else torch.float32

    def _write(self, name: str, start: int, values: Tensor) -> None:
        """Write this rank's part of `values`, which begin at element `start` of a published tensor."""
        target, skipped = self._overlap(name, start, start + len(values))
        dtype = self._served_dtype(self._slices[name].tensor)
        target.copy_(values[skipped : skipped + len(target)].to(dtype))

    def _overlap(self, name: str, start: int, stop: int) -> tuple[Tensor, int]:
        """This rank's part of elements `start` to `stop` of a published tensor, flat, and its offset from `start`."""
        part = self._slices[name]
        offset = part.start - first_element(part.tensor)
        own = local(part.tensor).view(-1)[max(0, start + offset) : max(0, stop + offset)]
        return own, max(0, -start - offset)


def _round_into(target: Tensor, master: Tensor, dtype: torch.dtype) -> None:
    """Copy `master` into `target`, rounded to `dtype`. On a CPU, work in pieces small enough for its cache."""
    size = _ROUNDED_AT_ONCE if master.is_cpu else max(1, master.numel())
    for piece, values in zip(target.view(-1).split(size), master.view(-1).split(size), strict=True):
        piece.copy_(values.to(dtype))


def decoder_layers(model: PreTrainedModel) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
