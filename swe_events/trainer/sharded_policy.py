"""The trainer's copy of a model: whole in a lone process, or sharded over the ranks by FSDP2.

A published tensor has the name and shape that it has in the model's Hugging Face files. Weights are published in that
form for the engines to serve, and a chunk is a range of one such tensor's elements.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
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
from swe_events.models.building import allocate, empty_model, loading, model_for_files, was_untied
from swe_events.models.context import context_length
from swe_events.models.dtensors import local
from swe_events.models.hub import companion_files, read_config
from swe_events.models.methods import Method
from swe_events.models.packed_format import packed_specs
from swe_events.models.policy import choose_for, prepare_policy
from swe_events.models.routers import Routers
from swe_events.models.slices import saved_shapes
from swe_events.models.stored import StoredTensors, as_tensor
from swe_events.trainer.distributed import Ranks
from swe_events.trainer.episode import ModelLimits
from swe_events.trainer.published import PublishedWeights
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

    def __init__(self, folder: Path, ranks: Ranks, config: Config, specs: Sequence[TensorSpec] = ()) -> None:
        """Build the model from the folder's config, with no weights. Once they are in, call `prepare`.

        It publishes the tensors of the folder's weight files, or else `specs`: those that its run has published.
        """
        mixed_precision = config.trainer.mixed_precision
        dtype = getattr(torch, config.model.dtype)
        if mixed_precision and not ranks.mesh:
            raise RunError(
                "trainer.mixed_precision needs FSDP; set devices.trainer, or start the trainer with torchrun"
            )
        self.ranks = ranks
        self._quantisation_aware = config.trainer.quantization_aware
        trusted = config.model.trust_remote_code
        with loading(folder):
            stored = None if specs else StoredTensors(folder)
            if stored:
                self.model = model_for_files(folder, stored, trust_remote_code=trusted)
            else:
                self.model = empty_model(folder, trust_remote_code=trusted)
        self.files = companion_files(
            folder, config.model.dtype, config.model.quantization, untie=was_untied(self.model)
        )
        """The config and tokenizer files to publish, by name."""
        choice = choose_for(self.model, ranks.device)
        self.method = choice.method
        ranks.context.check_fits(self.model.config, choice)
        self._root = _Root(self.model)
        layers = decoder_layers(self.model)
        # The other methods compute each micro-batch again in any case, and a layer must not write to its cache twice.
        if config.trainer.activation_checkpointing and self.method is Method.TREE:
            for layer in layers:
                layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
        precision = MixedPrecisionPolicy(dtype if mixed_precision else None, torch.float32, cast_forward_inputs=False)
        for module in (*layers, self._root):
            allocate(module, ranks.device)
            if ranks.mesh:
                fully_shard(module, mesh=ranks.mesh, mp_policy=precision, reshard_after_forward=True)
        self.routers = Routers(self.model)
        self.work = WorkModel.of(self.model.config.get_text_config(), layers)
        if config.model.quantization and "text_config" in read_config(folder):
            raise RunError(
                "a multimodal model has no NVFP4 form that SGLang is known to load; unset model.quantization"
            )
        with loading(folder):
            if not stored:
                self._published = PublishedWeights.of_version(self.model, specs, dtype)
            elif config.model.quantization:  # NVFP4 needs each expert's matrices apart, however the files hold them.
                self._published = PublishedWeights(self.model, saved_shapes(self.model), dtype, {})
            else:
                self._published = PublishedWeights(self.model, stored.shapes, dtype, stored.dtypes)
        packed = {parameter for layer in layers for parameter in layer.parameters() if config.model.quantization}
        in_layers = {name: each for name, each in self._published.placed.items() if each.slices[0].tensor in packed}
        self._quantiser = Quantiser(in_layers, self.model.config.model_type, ranks)
        self.specs = sorted(
            (spec for name in self._published.specs for spec in self._specs_of(name)), key=attrgetter("name")
        )
        self.unused = self._published.unused
        """The published tensors that the text model does not read."""

    def run(self, compute: Callable[[PreTrainedModel], Result]) -> Result:
        """Call `compute` on the model, with FSDP gathering its parameters. All ranks call this together."""
        result: Result = self._root(compute)
        return result

    def prepare(self) -> None:
        """Get the model ready to run. Raises `RunError` if its logits are not those of the stock model."""
        with torch.no_grad(), self.routers.routing():  # This also shows which layers choose experts.
            self.run(prepare_policy)

    def limits(self) -> ModelLimits:
        """What an episode must fit to be trained on. Call `prepare` first."""
        vocabulary = len(self.model.get_output_embeddings().weight)
        context = context_length(self.model.config.to_dict())
        return ModelLimits(vocabulary, context, self.routers.shape, self.routers.choosing_layers())

    def holds_part_of(self, chunk: Chunk) -> bool:
        """Whether an element of a published tensor's chunk may be in this rank's shard of the model."""
        return self._published.holds_part_of(chunk)

    def carries(self, chunk: Chunk) -> bool:
        """Whether the chunk is of a tensor that is published unchanged, and has no place in the model."""
        return chunk.spec.name in self._published.carried

    def load_folder(self, folder: Path) -> None:
        """Load weights from a Hugging Face model folder. It is memory-mapped, so a rank reads only its own rows."""
        with loading(folder):
            self._published.load_stored(StoredTensors(folder))

    def load_chunks(self, weights: RankWeights) -> None:
        """Load chunks of a published version: this rank's rows, and the carried chunks that it will export."""
        self._published.load_chunks(weights)

    def load_master_weights(self, masters: Mapping[str, Tensor]) -> None:
        """Set the parameters to the fp32 master weights, rounded or quantised exactly as engines will serve them.

        All ranks call this together. Without `trainer.quantization_aware`, the parameters are only rounded.
        """
        rows: dict[Tensor, Tensor] = {parameter: masters[name] for name, parameter in self.model.named_parameters()}
        if self._quantiser.matrices:
            self._quantiser.quantise(rows, into_parameters=self._quantisation_aware)
        for parameter, master in rows.items():
            if not (self._quantisation_aware and self._quantiser.holds(parameter)):
                _round_into(local(parameter), master, self._published.dtypes[parameter])

    @torch.no_grad()
    def export(self, weights: RankWeights) -> RankWeights:
        """Fill `weights` with the values as served. All ranks call this together, and gather one tensor at a time."""
        wanted = defaultdict(list)
        for chunk in weights.chunks:
            wanted[chunk.spec.name].append(chunk)
        self._published.fill_carried(weights)
        for name, values in self._trained_tensors():
            for chunk in wanted[name]:
                as_tensor(weights[chunk], chunk.spec.dtype).copy_(values[chunk.start : chunk.stop])
        return weights

    def published_tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Each whole tensor, flat, under its published name. All ranks read this together, after `load_folder`."""
        yield from self._trained_tensors()
        for name, spec in self._published.carried.items():
            yield name, as_tensor(self._published.carried_bits(name), spec.dtype)

    def _trained_tensors(self) -> Iterator[tuple[str, Tensor]]:
        yield from self._quantiser.published()
        yield from self._published.trained_tensors(skipped=self._quantiser.matrices)

    def _specs_of(self, name: str) -> list[TensorSpec]:
        spec = self._published.specs[name]
        return packed_specs(name, spec.shape) if name in self._quantiser.matrices else [spec]


def _round_into(target: Tensor, master: Tensor, dtype: torch.dtype) -> None:
    """Copy `master` into `target`, rounded to `dtype`. On a CPU, work in pieces small enough for its cache."""
    size = _ROUNDED_AT_ONCE if master.is_cpu else max(1, master.numel())
    for piece, values in zip(target.view(-1).split(size), master.view(-1).split(size), strict=True):
        piece.copy_(values.to(dtype))


def decoder_layers(model: PreTrainedModel) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
