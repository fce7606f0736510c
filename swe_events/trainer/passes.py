"""The forward and backward passes of one step over one rank's micro-batches, and the loss between them."""

from collections import defaultdict
from contextlib import AbstractContextManager
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from swe_events.events import StepSettings
from swe_events.models.methods import ChunkPass, Method
from swe_events.models.precision import computing_in
from swe_events.models.prefix_tree import Indices
from swe_events.rl.losses import Loss, LossInputs, kept_kl, replayed_log_probs
from swe_events.trainer.metrics import StepStats
from swe_events.trainer.packing import KeptLogits, PackedBatch, all_logits, kept_logits, to_device
from swe_events.trainer.partition import RankBatch
from swe_events.trainer.sharded_policy import ShardedPolicy


class _Inputs(NamedTuple):
    """This rank's rows of a micro-batch, on its device."""

    tokens: Tensor
    positions: Tensor
    experts: Tensor | None
    """The engine's choices, [rows, layers, k]."""
    real_rows: int
    """The number of rows that are not padding."""
    predicted: Indices
    """The sampled tokens that these rows predict."""
    predictors: Tensor
    """The row that predicts each of them."""


class _Scores(NamedTuple):
    """The log-probs of a micro-batch's predicted tokens, and the sum of their KL divergences from the reference."""

    log_probs: Tensor
    reference_kl: Tensor


class _Held(NamedTuple):
    """What a micro-batch keeps in memory between its forward and its backward pass."""

    inputs: _Inputs
    reference_logits: Tensor | None
    scores: _Scores | None
    """None if the backward pass computes them again."""


class Passes:
    """The forward and backward passes over one rank's micro-batches. With tree attention, none waits for the device.

    A segment may span many micro-batches, and a loss must see it whole. So a loss is computed on detached log-probs
    once a segment's last micro-batch has run, and its gradient waits for each micro-batch's backward pass.
    """

    def __init__(
        self,
        policy: ShardedPolicy,
        reference: ShardedPolicy | None,
        loss: Loss,
        rank_batch: RankBatch,
        settings: StepSettings,
        packed: PackedBatch,
    ) -> None:
        self._policy = policy
        self._reference = reference if settings.kl_weight else None
        self._loss = loss
        self._packed = packed
        self._rank_batch = rank_batch
        self._settings = settings
        self._ranks = policy.ranks
        self._to_device = partial(to_device, device=self._ranks.device)
        self._held: dict[int, _Held] = {}
        self._chunk_passes: dict[ShardedPolicy, dict[int, ChunkPass]] = defaultdict(dict)
        self._log_probs = torch.zeros(len(packed.sampled.ids), device=self._ranks.device)
        self._log_prob_gradients = torch.zeros_like(self._log_probs)
        self._sums: dict[str, Tensor | float] = defaultdict(float)
        self._loss_metrics: dict[str, Tensor | float] = defaultdict(float)

    def forward(self, number: int) -> None:
        """Compute a micro-batch's log-probs and KL penalty, and the loss of the segments that it completes."""
        micro = self._packed.micro_batches[number]
        inputs = self._inputs(number)
        keeps_graph = self._policy.method is Method.TREE
        with torch.no_grad():
            reference_logits = self._run(self._reference, number, inputs).logits if self._reference else None
        with torch.set_grad_enabled(keeps_graph and self._rank_batch.learning), self._routing(inputs):
            scores = self._score(number, inputs, reference_logits)
        self._held[number] = _Held(inputs, None if keeps_graph else reference_logits, scores if keeps_graph else None)

        self._sums["computed_tokens"] += inputs.real_rows
        if inputs.experts is not None:
            self._sums["routed_tokens"] += inputs.real_rows
            self._sums["rerouted_tokens"] += self._policy.routers.rerouted(inputs.experts)[: inputs.real_rows].sum()
        if self._reference:
            reference_kl = scores.reference_kl.detach()
            self._sums["reference_kl"] += reference_kl
            self._sums["loss"] += self._settings.kl_weight * reference_kl / self._rank_batch.batch_tokens

        self._log_probs[self._to_device(inputs.predicted)] = scores.log_probs.detach()
        if len(micro.predicted):  # Fill in the log-probs that the group's other ranks computed.
            all_predicted = self._to_device(micro.predicted)
            self._log_probs[all_predicted] = self._ranks.context.sum(self._log_probs[all_predicted])
        if len(micro.completed):
            self._compute_loss(micro.completed)

    def backward(self, number: int) -> None:
        """Backpropagate through a micro-batch, and free it. All that attend to it must have gone back already."""
        inputs, reference_logits, scores = self._held.pop(number)
        if self._rank_batch.learning:
            with self._routing(inputs):
                log_probs, reference_kl = scores or self._score(number, inputs, reference_logits)
                # This has the gradient of the loss.
                surrogate = (log_probs * self._log_prob_gradients[self._to_device(inputs.predicted)]).sum()
                surrogate = surrogate + self._settings.kl_weight * reference_kl
                # Scale by the number of ranks, to turn FSDP's mean gradient into a sum.
                surrogate = surrogate / (self._rank_batch.batch_tokens / self._ranks.size)
                (surrogate + self._chunk_passes[self._policy][number].owed).backward()
        for passes in self._chunk_passes.values():
            del passes[number]

    def _inputs(self, number: int) -> _Inputs:
        micro = self._packed.micro_batches[number]
        chunk = micro.chunk
        # On one token, recurrent layers switch to decoding kernels, which may have no backward pass.
        least_rows = 2 if self._policy.method is Method.CACHE else 1
        own_rows = self._ranks.context.own_rows(max(chunk.size, least_rows))
        rows = np.minimum(own_rows, chunk.size - 1)  # Rows past the end repeat the last, and nothing reads them.
        is_own = (own_rows.start <= micro.predictors) & (micro.predictors < own_rows.stop)
        experts = self._packed.tree.experts(chunk)
        return _Inputs(
            tokens=self._to_device(self._packed.tree.tokens(chunk)[rows]),
            positions=self._to_device(chunk.positions()[rows]),
            experts=None if experts is None else self._to_device(experts[rows]),
            real_rows=len(range(chunk.size)[own_rows.start : own_rows.stop]),
            predicted=micro.predicted[is_own],
            predictors=self._to_device(micro.predictors[is_own] - own_rows.start),
        )

    def _routing(self, inputs: _Inputs) -> AbstractContextManager[None]:
        return self._policy.routers.routing(inputs.experts if self._settings.replay_routing else None)

    def _score(self, number: int, inputs: _Inputs, reference_logits: Tensor | None) -> _Scores:
        kept = self._run(self._policy, number, inputs)
        log_probs = replayed_log_probs(*kept)
        if reference_logits is None:
            return _Scores(log_probs, log_probs.new_zeros(()))
        return _Scores(log_probs, kept_kl(kept.logits, reference_logits).sum())

    def _run(self, policy: ShardedPolicy, number: int, inputs: _Inputs) -> KeptLogits:
        """Run the policy or the reference on a micro-batch."""
        passes = self._chunk_passes[policy]
        if number not in passes:
            chunk = self._packed.micro_batches[number].chunk
            passes[number] = policy.method.start(chunk, passes, self._ranks.context.distribute)

        def logits_of(model: PreTrainedModel) -> KeptLogits:
            with computing_in(self._settings.compute_dtype, self._ranks.device):
                hidden = passes[number](model, inputs.tokens, inputs.positions)
                return self._logits(model, hidden.index_select(0, inputs.predictors), inputs.predicted)

        return policy.run(logits_of)

    def _logits(self, model: PreTrainedModel, hidden: Tensor, indices: Indices) -> KeptLogits:
        sampled = self._packed.sampled
        tokens = sampled.ids[indices]
        temperatures = sampled.temperatures[indices]
        if self._settings.replay_keep_sets:
            return kept_logits(model, hidden, sampled.keep_sets.select(indices), tokens, temperatures)
        return all_logits(model, hidden, tokens, temperatures)

    def _compute_loss(self, indices: Indices) -> None:
        """Compute the loss of these sampled tokens, which are whole segments, and its gradient at their log-probs."""
        sampled = self._packed.sampled
        on_device = self._to_device(indices)
        log_probs = self._log_probs[on_device].requires_grad_(self._rank_batch.learning)
        _, sequences = np.unique(sampled.segments[indices], return_inverse=True)
        inputs = LossInputs(
            log_probs=log_probs.clone(),  # A user's loss may change it in place, which a leaf does not allow.
            engine_log_probs=self._to_device(sampled.engine_log_probs[indices]),
            advantages=self._to_device(sampled.advantages[indices]),
            sequences=self._to_device(sequences),
            settings=self._settings,
        )
        outputs = self._loss(inputs)
        is_stale = sampled.versions[indices] < self._settings.oldest_version
        weighted = outputs.token_losses * self._to_device(sampled.loss_weights[indices])
        loss = weighted.masked_fill(self._to_device(is_stale), 0).sum()
        if self._rank_batch.learning:
            self._log_prob_gradients[on_device] = torch.autograd.grad(loss, log_probs)[0]
        if self._ranks.context.rank == 0:  # All ranks of a group compute the same loss, so only one counts it.
            self._sums["loss"] += loss.detach() / self._rank_batch.batch_tokens
            for name, value in outputs.metrics.items():
                self._loss_metrics[name] += value

    def statistics(self) -> StepStats:
        """This rank's statistics, once all passes have run."""
        stats = StepStats()
        for name, value in self._sums.items():
            setattr(stats, name, float(value))
        stats.loss_metrics.update({name: float(value) for name, value in self._loss_metrics.items()})
        if self._ranks.context.rank == 0 and len(self._log_probs):
            stats.add_log_ratios(self._log_probs.cpu() - torch.from_numpy(self._packed.sampled.engine_log_probs))
        return stats
