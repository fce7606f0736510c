"""The model being trained: fp32 masters, their optimiser, and a forward pass on the weights as served."""

import math
import statistics
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from swe_events.events import Metrics, StepSettings
from swe_events.models.trainee import Trainee, local, sharded_like
from swe_events.rl.episode import Episode
from swe_events.rl.gradient import Totals, accumulate_gradients
from swe_events.rl.hands import Hand, deal


class StepResult(NamedTuple):
    metrics: Metrics
    skipped: str | None


class Learner:
    """Each rank has one, which holds that rank's rows of every master."""

    def __init__(self, trainee: Trainee, reference: Trainee | None = None) -> None:
        """`reference` is needed by steps that have a `kl_weight`."""
        self.trainee, self.reference = trainee, reference
        self._ranks = trainee.ranks
        self._parameters = dict(trainee.model.named_parameters())
        # Starting from the served values lets version 0 stand for the whole initial state.
        self.masters = {name: local(parameter).clone() for name, parameter in self._parameters.items()}
        self._optimiser = torch.optim.AdamW(self.masters.values(), fused=True)
        for master in self.masters.values():  # A checkpoint is loaded into tensors that exist.
            moments = {key: torch.zeros_like(master) for key in ("exp_avg", "exp_avg_sq")}
            self._optimiser.state[master] = {"step": master.new_zeros(()), **moments}

    def step(self, batch: Sequence[Episode], settings: StepSettings, staleness: Mapping[int, int]) -> StepResult:
        """On the leader, while the other ranks `assist`. `staleness` says by how many steps each version trails."""
        started = time.monotonic()
        own, *others = deal(batch, self._ranks.size, score_all=settings.kl_weight > 0)
        self._ranks.scatter([b"", *(hand.to_bytes() for hand in others)])
        totals, grad_norm, skipped = self._train(own, settings)
        sampled = [value for episode in batch for part in episode.trajectory.segments for value in part.log_probs]
        ages = [(staleness[version], count) for episode in batch for version, count in episode.tokens_by_version()]
        metrics = Metrics(
            reward=statistics.fmean(episode.trajectory.reward or 0.0 for episode in batch),
            entropy=-math.fsum(sampled) / own.batch_tokens,
            kl_mismatch=_mean(totals.kl_mismatch, totals.scored_tokens),
            max_log_ratio=_if_finite(totals.max_log_ratio) if totals.scored_tokens else None,
            staleness=sum(age * count for age, count in ages) / own.batch_tokens,
            max_staleness=max((age for age, _ in ages), default=0),
            loss=_if_finite(totals.loss),
            grad_norm=_if_finite(grad_norm),
            sampled_tokens=len(sampled),
            scored_tokens=int(totals.scored_tokens),
            mean_keep_set=sum(len(episode.keep_sets.ids) for episode in batch) / own.batch_tokens,
            rerouted_share=_mean(totals.rerouted_tokens, totals.routed_tokens),
            reference_kl=_mean(totals.reference_kl, totals.scored_tokens) if settings.kl_weight else None,
            train_s=time.monotonic() - started,
        )
        return StepResult(metrics, skipped)

    def assist(self, settings: StepSettings) -> None:
        self._train(Hand.from_bytes(self._ranks.scatter()), settings)

    def round_masters(self) -> None:
        """Give the forward pass exactly the values that engines will serve."""
        for name, master in self.masters.items():
            local(self._parameters[name]).copy_(master.to(self.trainee.dtype))

    def state(self) -> dict[str, Tensor]:
        """The live tensors, not copies. After writing to them, call `round_masters`."""
        saved = self.trainee.model.state_dict().keys()
        state = {f"buffer/{name}": buffer for name, buffer in self.trainee.model.named_buffers() if name in saved}
        for name, master in self.masters.items():
            for key, rows in {"master": master, **self._optimiser.state[master]}.items():
                state[f"{key}/{name}"] = rows if key == "step" else sharded_like(self._parameters[name], rows)
        return state

    def _train(self, hand: Hand, settings: StepSettings) -> tuple[Totals, float, str | None]:
        assert self.reference or not settings.kl_weight
        totals = accumulate_gradients(self.trainee, self.reference if settings.kl_weight else None, hand, settings)
        if not hand.learning or not totals.scored_tokens:
            return totals, 0.0, "every advantage is zero"
        return totals, *self._update(totals.loss, settings)

    def _update(self, loss: float, settings: StepSettings) -> tuple[float, str | None]:
        # Straight through the rounding: the gradient at the served weights moves the masters.
        for name, parameter in self._parameters.items():
            self.masters[name].grad, parameter.grad = None if parameter.grad is None else local(parameter.grad), None
        own = torch.nn.utils.get_total_norm([each.grad for each in self.masters.values() if each.grad is not None])
        norm = math.hypot(*self._ranks.gather_numbers(own.item() if self._ranks.in_first_replica else 0).flatten())
        skipped = None if math.isfinite(loss + norm) else "the loss or the gradient is not finite"
        if not skipped:
            if norm > settings.max_grad_norm:
                torch.nn.utils.clip_grads_with_norm_(self.masters.values(), settings.max_grad_norm, torch.tensor(norm))
            self._optimiser.param_groups[0].update(
                lr=settings.learning_rate, betas=settings.betas, eps=settings.eps, weight_decay=settings.weight_decay
            )
            self._optimiser.step()
            self.round_masters()
        self._optimiser.zero_grad()
        return norm, skipped


def _mean(total: float, count: float) -> float | None:
    return _if_finite(total / count) if count else None


def _if_finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
