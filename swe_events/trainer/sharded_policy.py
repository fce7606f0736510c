"""The trainer's copy of a model: whole in a lone process, or sharded over the ranks by FSDP2.

A published tensor has the name and shape that it has in the model's Hugging Face files. Weights are published in that
form for the engines to serve, and a chunk is a range of one such tensor's elements.
"""

import copy
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Self, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from swe_events.config import Config
from swe_events.errors import RunError
from swe_events.models.building import empty_model, kept_in_fp32, loading, model_for_files, was_untied
from swe_events.models.context import context_length
from swe_events.models.dtensors import local
from swe_events.models.hub import companion_files, read_config
from swe_events.models.layers import decoder_layers
from swe_events.models.methods import Method
from swe_events.models.policy import choose_for, prepare_policy
from swe_events.models.precision import uses_mixed_precision
from swe_events.models.routers import Routers
from swe_events.models.slices import saved_shapes
from swe_events.models.stored import StoredTensors
from swe_events.trainer.distributed import Ranks
from swe_events.trainer.episode import ModelLimits
from swe_events.trainer.exporting import export_chunks
from swe_events.trainer.lora import Adapters
from swe_events.trainer.published import PublishedWeights
from swe_events.trainer.quantiser import Quantiser
from swe_events.trainer.sharding import shard
from swe_events.trainer.work import WorkModel
from swe_events.weights.rank_weights import RankWeights
from swe_events.weights.tensors import Chunk, TensorSpec, Weights

Result = TypeVar("Result")
Target = TypeVar("Target", RankWeights, Weights)

_ROUNDED_AT_ONCE = 1 << 20


class ShardedPolicy:
    """This rank's shard of the model. It runs forward passes, and loads and exports weights by published name."""

    def __init__(
        self, folder: Path, ranks: Ranks, config: Config, specs: Sequence[TensorSpec] = (), *, is_frozen: bool = False
    ) -> None:
        """Build the model from the folder's config, with no weights. Once they are in, call `prepare`.

        It publishes the tensors of the folder's weight files, or else `specs`: those that its run has published.
        """
        self.ranks = ranks
        dtype = getattr(torch, config.model.dtype)
        is_mixed = uses_mixed_precision(config, ranks.device)
        assert ranks.mesh or not is_mixed
        trusted = config.model.trust_remote_code
        with loading(folder):
            stored = None if specs else StoredTensors(folder)
            if stored:
                self.model = model_for_files(folder, stored, trust_remote_code=trusted)
            else:
                self.model = empty_model(folder, trust_remote_code=trusted)
        choice = choose_for(self.model, ranks.device)
        self.method = choice.method
        ranks.context.check_fits(self.model.config, choice)
        layers = decoder_layers(self.model)
        self.work = WorkModel.of(self.model.config.get_text_config(), layers)

        if is_frozen:
            self.model.requires_grad_(False)
        self.adapters = Adapters(self.model, config.trainer.lora_rank, dtype) if config.trainer.lora_rank else None
        self._uses_adapters = True
        self._narrow_frozen(dtype, is_mixed)
        recomputes = config.trainer.activation_checkpointing
        # The other methods compute each micro-batch again in any case, and a layer must not write to its cache twice.
        if self.method is Method.TREE and (ranks.device.type == "cuda" if recomputes is None else recomputes):
            for layer in layers:
                layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
        self._root = shard(self.model, ranks, dtype if is_mixed else None)
        self.routers = Routers(self.model)
        if self.adapters:
            self.adapters.initialise(config.seed)

        quantization = config.model.quantization
        if quantization and "text_config" in read_config(folder):
            raise RunError(
                f"SGLang is not known to load a multimodal model in {quantization}; unset model.quantization"
            )
        with loading(folder):
            if not stored:
                self._published = PublishedWeights.of_version(self.model, specs, dtype)
            elif quantization:  # Each expert's matrices are quantised apart, however the files hold them.
                self._published = PublishedWeights(self.model, saved_shapes(self.model), dtype, {})
            else:
                self._published = PublishedWeights(self.model, stored.shapes, dtype, stored.dtypes)
        self._quantiser = Quantiser(self._published.placed, layers, quantization, specs, ranks)
        self._quantisation_aware = bool(quantization) and config.trainer.quantization_aware
        plain = [spec for name, spec in self._published.specs.items() if name not in self._quantiser.matrices]
        self.specs = sorted([*plain, *self._quantiser.specs], key=attrgetter("name"))
        self.unused = self._published.unused
        """The published tensors that the text model does not read."""
        self.files = companion_files(
            folder, config.model.dtype, self._quantiser.described(plain), untie=was_untied(self.model)
        )
        """The config and tokenizer files to publish, by name."""
        rounds_itself = is_mixed or dtype == torch.float32 or bool(self.adapters)
        self.holds_masters = rounds_itself and not self._quantisation_aware
        """Whether the parameters can be the fp32 master weights, as each use of them rounds them to what is served."""

    def _narrow_frozen(self, dtype: torch.dtype, is_mixed: bool) -> None:
        """Store in `dtype` the frozen weights that need no fp32: merged matrices, and all that FSDP would narrow."""
        narrowed = {matrix.parameter for matrix in self.adapters.matrices} if self.adapters else set()
        if is_mixed:
            frozen = {each for each in self.model.parameters() if each.is_floating_point() and not each.requires_grad}
            narrowed |= frozen - kept_in_fp32(self.model, dtype)
        for parameter in narrowed:
            parameter.data = parameter.data.to(dtype)

    def trained_parameters(self) -> dict[str, nn.Parameter]:
        return {name: parameter for name, parameter in self.model.named_parameters() if parameter.requires_grad}

    def without_adapters(self) -> Self:
        """The frozen base under the adapters, which takes no memory of its own."""
        base = copy.copy(self)
        base._uses_adapters = False
        return base

    def run(self, compute: Callable[[PreTrainedModel], Result]) -> Result:
        """Call `compute` on the model, with FSDP gathering its parameters. All ranks call this together."""
        with self.adapters.in_use(self._uses_adapters) if self.adapters else nullcontext():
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
        """Set the parameters so that the forward pass sees these fp32 master weights as engines will serve them.

        All ranks call this together. Without `trainer.quantization_aware`, the parameters are only rounded.
        """
        rows: dict[Tensor, Tensor] = {
            parameter: masters[name] for name, parameter in self.model.named_parameters() if name in masters
        }
        self._quantiser.quantise(rows, into_parameters=self._quantisation_aware)
        for parameter, master in rows.items():
            if self.holds_masters:
                local(parameter).copy_(master)  # This does nothing if they are the same memory.
            elif not (self._quantisation_aware and self._quantiser.holds(parameter)):
                _round_into(local(parameter), master, self._published.dtypes[parameter])

    @torch.no_grad()
    def export(self, weights: Target) -> Target:
        """Fill `weights` with the values as served. All ranks call this together, each with its own chunks."""
        self._published.fill_carried(weights)
        plain = {name: each for name, each in self._published.placed.items() if name not in self._quantiser.matrices}
        readers = self.adapters.merged_readers(self.ranks) if self.adapters else {}
        export_chunks(weights, plain | self._quantiser.placed, readers, self.ranks)
        return weights


def _round_into(target: Tensor, master: Tensor, dtype: torch.dtype) -> None:
    """Copy `master` into `target`, rounded to `dtype`. On a CPU, work in pieces small enough for its cache."""
    size = _ROUNDED_AT_ONCE if master.is_cpu else max(1, master.numel())
    for piece, values in zip(target.view(-1).split(size), master.view(-1).split(size), strict=True):
        piece.copy_(values.to(dtype))
