"""The model being trained: fp32 masters, their optimiser, and a forward pass on the weights as served."""

import math
import statistics
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from swe_events.events import Metrics, StepSettings
from swe_events.models.policy import as_weights
from swe_events.rl.advantages import group_advantages
from swe_events.rl.episode import Episode
from swe_events.rl.objective import kl_mismatch, truncated_importance_loss
from swe_events.rl.packing import pack, score
from swe_events.weights.tensors import Weights

_OPTIMISER_STATE = ("step", "exp_avg", "exp_avg_sq")


class StepResult(NamedTuple):
    metrics: Metrics
    skipped: str | None


class Learner:
    def __init__(self, model: PreTrainedModel, served_dtype: torch.dtype) -> None:
        self.model = model
        self._parameters = dict(model.named_parameters())
        self._served = {name: tensor.detach().to(served_dtype, copy=True) for name, tensor in self._parameters.items()}
        # Starting from the served values lets version 0 stand for the whole initial state.
        self.masters = {name: tensor.to(torch.float32, copy=True) for name, tensor in self._served.items()}
        self._optimiser = torch.optim.AdamW(self.masters.values(), fused=True)
        self.round_masters()

    def served_weights(self) -> Weights:
        """Valid until the next step."""
        return as_weights(self._served)

    def step(self, batch: Sequence[Episode], settings: StepSettings, staleness: Mapping[int, int]) -> StepResult:
        """`staleness` says by how many steps each version trails."""
        started = time.monotonic()
        rewards = [episode.trajectory.reward or 0.0 for episode in batch]
        advantages = group_advantages(rewards, [episode.trajectory.group for episode in batch])
        sampled = [
            log_prob for episode in batch for segment in episode.trajectory.segments for log_prob in segment.log_probs
        ]
        tokens = max(1, len(sampled))
        loss, log_ratios = self._accumulate_gradients(batch, advantages, settings, tokens)
        grad_norm, skipped = self._update(loss, settings)
        ages = [(staleness[version], count) for episode in batch for version, count in episode.tokens_by_version()]
        metrics = Metrics(
            reward=statistics.fmean(rewards),
            entropy=-math.fsum(sampled) / tokens,
            kl_mismatch=_if_finite(kl_mismatch(log_ratios).item()),
            max_log_ratio=_if_finite(log_ratios.abs().max().item()) if len(log_ratios) else None,
            staleness=sum(age * count for age, count in ages) / tokens,
            max_staleness=max((age for age, _ in ages), default=0),
            loss=_if_finite(loss),
            grad_norm=_if_finite(grad_norm),
            sampled_tokens=len(sampled),
            scored_tokens=len(log_ratios),
            mean_keep_set=sum(len(episode.keep_sets.ids) for episode in batch) / tokens,
            train_s=time.monotonic() - started,
        )
        return StepResult(metrics, skipped)

    @torch.no_grad()
    def round_masters(self) -> None:
        """Give the forward pass exactly the values that engines will serve."""
        for name, master in self.masters.items():
            self._parameters[name].copy_(self._served[name].copy_(master))

    def state(self) -> Iterator[tuple[str, Tensor]]:
        for name, master in self.masters.items():
            yield f"master/{name}", master
            for key, tensor in self._optimiser.state.get(master, {}).items():
                yield f"{key}/{name}", tensor

    @torch.no_grad()
    def load_state(self, tensors: Iterator[tuple[str, Tensor]]) -> None:
        for label, tensor in tensors:
            key, _, name = label.partition("/")
            if key in _OPTIMISER_STATE:
                self._optimiser.state[self.masters[name]][key] = tensor.to(self.model.device, copy=True)
            else:
                self.masters[name].copy_(tensor)
        self.round_masters()

    def _accumulate_gradients(
        self, batch: Sequence[Episode], advantages: list[float], settings: StepSettings, tokens: int
    ) -> tuple[float, Tensor]:
        """Returns the loss, and the log-ratio of each token that was scored."""
        chosen = [index for index, advantage in enumerate(advantages) if advantage]
        learning = bool(chosen)
        if not learning:  # One group is scored all the same, so that a mismatch cannot go unseen.
            chosen = [n for n, episode in enumerate(batch) if episode.trajectory.group == batch[0].trajectory.group]
        total, log_ratios = 0.0, [torch.zeros(0, dtype=torch.float64)]
        for micro in pack([batch[n] for n in chosen], [advantages[n] for n in chosen], settings.micro_batch_tokens):
            with torch.set_grad_enabled(learning):
                log_probs = score(self.model, micro)
                engine, weights = (
                    log_probs.new_tensor(values) for values in (micro.engine_log_probs, micro.advantages)
                )
                loss = truncated_importance_loss(log_probs, engine, weights, settings.max_ratio) / tokens
            if learning:
                loss.backward()
            total += loss.item()
            log_ratios.append((log_probs.detach() - engine).cpu().double())
        return total, torch.cat(log_ratios)

    def _update(self, loss: float, settings: StepSettings) -> tuple[float, str | None]:
        # Straight through the rounding: the gradient at the served weights moves the masters.
        for name, parameter in self._parameters.items():
            self.masters[name].grad, parameter.grad = parameter.grad, None
        gradients = [master.grad for master in self.masters.values() if master.grad is not None]
        if not gradients:
            return 0.0, "every advantage is zero"
        norm = torch.nn.utils.get_total_norm(gradients)
        skipped = None if math.isfinite(loss) and norm.isfinite() else "the loss or the gradient is not finite"
        if not skipped:
            if norm > settings.max_grad_norm:
                torch.nn.utils.clip_grads_with_norm_(self.masters.values(), settings.max_grad_norm, norm)
            self._optimiser.param_groups[0].update(
                lr=settings.learning_rate, betas=settings.betas, eps=settings.eps, weight_decay=settings.weight_decay
            )
            self._optimiser.step()
            self.round_masters()
        self._optimiser.zero_grad()
        return norm.item(), skipped


def _if_finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
