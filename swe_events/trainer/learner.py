"""One training step, top to bottom: partition the batch, forward, loss, backward, clip, optimiser step.

The masters are the fp32 weights that the optimiser updates. The policy computes with them rounded, as the inference
engines serve them.
"""

import json
import math
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import structlog
import torch
from torch import Tensor

from swe_events.config.settings import TrainerConfig
from swe_events.events import KeepSets, Metrics, Segment, StepSettings, VersionSpan
from swe_events.models.dtensors import expert_groups, local, sharded_like
from swe_events.rl.losses import Loss, cispo
from swe_events.rl.objective import Objective
from swe_events.trainer.episode import Episode
from swe_events.trainer.metrics import StepStats, step_metrics
from swe_events.trainer.muon import Muon
from swe_events.trainer.packing import (
    PackedBatch,
    pack,
    token_tree,
)
from swe_events.trainer.partition import Held, RankBatch, Selection, gather_summaries, partition_batch, select
from swe_events.trainer.pass_order import ChunkNeeds, order_passes
from swe_events.trainer.passes import Passes
from swe_events.trainer.sharded_policy import ShardedPolicy

log = structlog.get_logger(__name__)

_TRIAL_TOKENS = 8
_MAX_NATS = 1000
"""No working model gives any token a log-prob below minus this."""


class StepResult(NamedTuple):
    """A step's metrics, and why it left the weights unchanged if it did."""

    metrics: Metrics
    skipped: str | None


class Learner:
    """One data-parallel rank's share of the fp32 master weights and their optimiser.

    The forward pass uses the masters rounded to the dtype that engines serve, so trainer and engine log-probs match.
    """

    def __init__(
        self, policy: ShardedPolicy, objective: Objective | None = None, config: TrainerConfig | None = None
    ) -> None:
        """`config` chooses the optimiser, and where its state is kept."""
        config = config or TrainerConfig()
        self.policy = policy
        self.reference: ShardedPolicy | None = None
        """The frozen initial model, needed by steps that have a `kl_weight`."""
        self.objective = objective or Objective()
        self._ranks = policy.ranks
        self.before_update: Callable[[], None] = lambda: None
        """Called before `state` changes. It may block while another thread still reads that."""
        self._rate_factor = config.lora_rate_factor if policy.adapters else 1
        self._parameters = policy.trained_parameters()
        device = torch.device("cpu") if config.offload_optimizer else self._ranks.device
        is_copy = config.offload_optimizer or not policy.holds_masters
        # The masters start equal to the first published weights, so a restart can read them back unless quantised.
        self.masters = {name: local(each).to(device, copy=is_copy) for name, each in self._parameters.items()}
        self._muon = Muon(policy, self.masters) if config.optimizer == "muon" else None
        self._momenta = self._muon.momenta if self._muon else {}
        adam_masters = [master for name, master in self.masters.items() if name not in self._momenta]
        self._optimiser = torch.optim.AdamW(adam_masters, fused=True)
        for master in adam_masters:  # Create Adam's state now, as a checkpoint is loaded into it in place.
            moments = {key: torch.zeros_like(master) for key in ("exp_avg", "exp_avg_sq")}
            self._optimiser.state[master] = {"step": master.new_zeros(()), **moments}

    def step(
        self,
        batch: Sequence[Episode],
        settings: StepSettings,
        staleness: Mapping[int, int],
        shaped_rewards: Sequence[float] | None = None,
    ) -> StepResult:
        """Train on a batch that is all on rank 0. The arguments are those of `lead_step`."""
        return self.lead_step(dict(enumerate(batch)), settings, staleness, shaped_rewards)

    def lead_step(
        self, held: Held, settings: StepSettings, staleness: Mapping[int, int], shaped_rewards: Sequence[float] | None
    ) -> StepResult:
        """On rank 0, train on the episodes that all ranks hold. The other ranks call `join_step`.

        `staleness` maps each weight version to how many steps it is behind the trainer. `shaped_rewards`, one for each
        episode after the length penalty, replace the grader's.
        """
        started = time.monotonic()
        batch = gather_summaries(held, self._ranks)
        score_all = bool(settings.kl_weight or self.objective.needs_zero_advantages)
        selection = select(batch, self.objective.advantage, shaped_rewards, settings.objective, score_all=score_all)
        rank_batch, unique_tokens = self._partition(held, selection, settings)
        stats, grad_norm, skipped = self._train(rank_batch, settings)
        stats.unique_tokens = unique_tokens
        if stats.loss_metrics.keys() - {"clipped_tokens"}:
            log.info("loss metrics", sums=dict(stats.loss_metrics))
        metrics = step_metrics(batch, settings, staleness, stats, grad_norm, time.monotonic() - started)
        return StepResult(metrics, skipped)

    def join_step(self, settings: StepSettings, held: Held | None = None) -> None:
        """On ranks above 0, add any episodes that this rank holds to the batch, and train on a part of it."""
        gather_summaries(held or {}, self._ranks)
        rank_batch, _ = self._partition(held or {}, None, settings)
        self._train(rank_batch, settings)

    def _partition(self, held: Held, selection: Selection | None, settings: StepSettings) -> tuple[RankBatch, int]:
        tree_of = partial(token_tree, skip_forced=settings.replay_keep_sets)
        return partition_batch(held, selection, self._ranks, self.policy.work, tree_of)

    def _train(self, rank_batch: RankBatch, settings: StepSettings) -> tuple[StepStats, float, str | None]:
        """Compute the gradient and update the weights. Returns statistics, the gradient norm, and any skip reason."""
        assert self.reference or not settings.kl_weight
        stats = self.forward_backward(rank_batch, settings).summed_over(self._ranks)
        if not rank_batch.learning or not stats.scored_tokens:
            return stats, 0.0, "every advantage is zero"
        grad_norm = self.update(settings, stats.loss)
        is_finite = math.isfinite(stats.loss + grad_norm)
        return stats, grad_norm, None if is_finite else "the loss or the gradient is not finite"

    def update(self, settings: StepSettings, loss: float = 0) -> float:
        """Step along the accumulated gradient, unless it or the `loss` is not finite. Returns the gradient's norm."""
        grad_norm = self._move_gradient_to_masters()
        if math.isfinite(loss + grad_norm):
            self._optimiser_step(grad_norm, settings)
        self._clear_gradient()
        return grad_norm

    def forward_backward(self, rank_batch: RankBatch, settings: StepSettings, loss: Loss | None = None) -> StepStats:
        """Accumulate the whole batch's gradient on the parameters. All ranks call this; the statistics are local."""
        weights = partial(self.policy.work.token_weights, usual_position=rank_batch.mean_position)
        packed = pack(
            rank_batch.episodes,
            rank_batch.advantages,
            settings.micro_batch_tokens,
            weights if rank_batch.mean_position else np.ones_like,
            loss_weights=rank_batch.loss_weights,
            skip_forced=settings.replay_keep_sets,
            method=self.policy.method,
        )
        needs = json.dumps([(chunk.size, chunk.last_reader) for chunk in packed.tree.chunks]).encode()
        order = order_passes([[ChunkNeeds(*chunk) for chunk in json.loads(each)] for each in self._ranks.gather(needs)])
        passes_over = partial(Passes, self.policy, self.reference, loss or self.objective.loss, rank_batch, settings)
        passes = passes_over(packed)
        fillers = []
        with torch.set_grad_enabled(rank_batch.learning):
            for is_forward, chunks in order:
                chunk = chunks[self._ranks.rank]
                if chunk is None and is_forward:
                    fillers.append(passes_over(PackedBatch.filler()))
                    fillers[-1].forward(0)
                elif chunk is None:
                    fillers.pop().backward(0)
                elif is_forward:
                    passes.forward(chunk)
                else:
                    passes.backward(chunk)
        return passes.statistics()

    def find_divergence(self, settings: StepSettings) -> str | None:
        """Score a few fixed tokens, and say what is wrong if the weights are broken. All ranks call this together."""
        tokens = (np.arange(_TRIAL_TOKENS) % self.policy.limits().vocab_size).tolist()
        segment = Segment(
            token_ids=tokens,
            loss_mask=[0] + [1] * (len(tokens) - 1),
            log_probs=[0] * (len(tokens) - 1),
            versions=[VersionSpan(version=0, start=0, end=len(tokens) - 1)],
        )
        episode = Episode.of_segments([segment], KeepSets.from_lists([[token] for token in tokens[1:]]))
        plain = settings.model_copy(update={"replay_keep_sets": False, "replay_routing": False, "kl_weight": 0})
        stats = self.forward_backward(RankBatch([episode], [0.0], 1, learning=False), plain, cispo)
        # The made-up log-probs are 0, so a log-ratio is the model's own log-prob.
        is_flat = len(set(stats.log_ratios)) == 1  # A norm whose sum of squares overflows gives zeros, and no NaN.
        worst, is_flat = self._ranks.gather_numbers(stats.max_log_ratio, is_flat).max(0).tolist()
        if math.isinf(worst):
            return "the logits are not finite"
        if worst > _MAX_NATS:
            return f"a token's log-prob fell to {-worst:.3g}"
        return "the logits no longer depend on anything" if is_flat else None

    def _move_gradient_to_masters(self) -> float:
        """Move the rounded weights' gradient to the masters (a straight-through estimator), and return its norm."""
        gradients = {name: local(each.grad) for name, each in self._parameters.items() if each.grad is not None}
        for name, gradient in gradients.items():
            # FSDP averages over the ranks that hold the same experts, but those got tokens from all ranks.
            if (groups := expert_groups(self._parameters[name])) > 1:
                gradient.div_(groups)
        local_norm = torch.nn.utils.get_total_norm(gradients.values())
        for name, master in self.masters.items():
            master.grad = gradients.pop(name).to(master.device) if name in gradients else None
            self._parameters[name].grad = None
        # Replicas hold the same gradient, so only one of them counts.
        norms = self._ranks.gather_numbers(local_norm.item() if self._ranks.in_first_replica else 0)
        return math.hypot(*norms.flatten())

    def _optimiser_step(self, grad_norm: float, settings: StepSettings) -> None:
        """Clip the gradient, update the masters, and copy them, rounded, into the policy."""
        if grad_norm > settings.max_grad_norm:
            torch.nn.utils.clip_grads_with_norm_(self.masters.values(), settings.max_grad_norm, torch.tensor(grad_norm))
        rate = settings.learning_rate * self._rate_factor
        self.before_update()
        self._optimiser.param_groups[0].update(
            lr=rate, betas=settings.betas, eps=settings.eps, weight_decay=settings.weight_decay
        )
        self._optimiser.step()
        if self._muon:
            self._muon.step(rate, settings.weight_decay)
        self.round_masters()

    def _clear_gradient(self) -> None:
        for master in self.masters.values():
            master.grad = None

    def round_masters(self) -> None:
        """Have the policy compute with the masters, rounded as engines will serve them."""
        self.policy.load_master_weights(self.masters)

    def measure_gradient(
        self, held: Held, selection: Selection | None, settings: StepSettings
    ) -> tuple[float, list[float]]:
        """One episode's gradient norm and log-ratios, without changing the weights. Only rank 0 passes a selection."""
        own_batch, _ = self._partition(held, selection, settings)
        log_ratios = self.forward_backward(own_batch, settings).log_ratios
        grad_norm = self._move_gradient_to_masters()
        self._clear_gradient()
        return grad_norm, log_ratios

    def state(self) -> dict[str, Tensor]:
        """The tensors that a checkpoint holds, not copied. After writing to them, call `round_masters`."""
        saved = self.policy.model.state_dict().keys()
        state = {f"buffer/{name}": buffer for name, buffer in self.policy.model.named_buffers() if name in saved}
        for name, master in self.masters.items():
            moments = {"momentum": self._momenta[name]} if name in self._momenta else self._optimiser.state[master]
            for key, rows in {"master": master, **moments}.items():
                state[f"{key}/{name}"] = rows if key == "step" else sharded_like(self._parameters[name], rows)
        return state
