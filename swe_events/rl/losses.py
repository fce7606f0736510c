"""Policy-gradient losses, and the off-policy corrections and KL estimates that go with them.

The engine is the inference server that sampled the tokens. A token's keep-set is the ids that top-p and top-k left to
sample it from.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from swe_events.events import StepSettings


@dataclass(frozen=True)
class LossInputs:
    """The sampled tokens of some whole sequences. All tensors: [tokens]."""

    log_probs: Tensor
    """Each token's log-prob under the weights being trained. The only tensor that has a gradient."""
    engine_log_probs: Tensor
    """Each token's log-prob under the weights that sampled it, which may be several steps older."""
    advantages: Tensor
    sequences: Tensor
    """For each token, the index of its sequence (one segment of an episode) among these, from 0."""
    settings: StepSettings

    @property
    def log_ratios(self) -> Tensor:
        """The log of each token's importance ratio, with no gradient."""
        return self.log_probs.detach() - self.engine_log_probs


@dataclass(frozen=True)
class LossOutputs:
    """What a loss returns for its inputs."""

    token_losses: Tensor
    """[tokens]. The learner averages them over the batch, as `trainer.loss_mean` says."""
    metrics: Mapping[str, float | Tensor] = field(default_factory=dict)
    """Totals that the trainer sums over the step and logs. `clipped_tokens` becomes the metric `clipped_share`.

    Give a tensor rather than its `item()`, which would wait for the GPU.
    """


Loss = Callable[[LossInputs], LossOutputs]


def cispo(inputs: LossInputs) -> LossOutputs:
    """CISPO (https://arxiv.org/abs/2506.13585): REINFORCE, weighted by a clipped importance ratio with no gradient.

    Unlike PPO's clipping, a token whose ratio is truncated still has a gradient.
    """
    settings = inputs.settings
    log_ratios = inputs.log_ratios
    if settings.importance == "off":
        token_losses = policy_gradient_loss(inputs.log_probs, torch.ones_like(log_ratios), inputs.advantages)
        return LossOutputs(token_losses, {"clipped_tokens": 0})
    if settings.importance_level == "sequence":
        log_ratios = sequence_log_ratios(log_ratios, inputs.sequences)
    elif settings.importance_level == "sequence_mean":
        log_ratios = mean_log_ratios(log_ratios, inputs.sequences)
    if settings.importance == "mask":
        weights = masked_ratios(log_ratios, settings.min_ratio, settings.max_ratio)
    else:
        weights = truncated_ratios(log_ratios, settings.max_ratio)
    token_losses = policy_gradient_loss(inputs.log_probs, weights, inputs.advantages)
    return LossOutputs(token_losses, {"clipped_tokens": (weights != log_ratios.exp()).sum()})


def ppo(inputs: LossInputs) -> LossOutputs:
    """PPO's clipped surrogate (https://arxiv.org/abs/1707.06347), which GRPO, Dr. GRPO and DAPO share."""
    return _clipped_surrogate(inputs.log_probs - inputs.engine_log_probs, inputs)


def gspo(inputs: LossInputs) -> LossOutputs:
    """GSPO (https://arxiv.org/abs/2507.18071): PPO's surrogate on the geometric mean of a sequence's ratios.

    This is the paper's GSPO-token form. It has the same value and gradient, and lets a stale token be masked by itself.
    """
    own_gradient = inputs.log_probs - inputs.log_probs.detach()
    return _clipped_surrogate(mean_log_ratios(inputs.log_ratios, inputs.sequences) + own_gradient, inputs)


def _clipped_surrogate(log_ratios: Tensor, inputs: LossInputs) -> LossOutputs:
    objective = inputs.settings.objective
    ratios = log_ratios.exp()
    unclipped = ratios * inputs.advantages
    clipped = ratios.clamp(1 - objective.clip_low, 1 + objective.clip_high) * inputs.advantages
    return LossOutputs(-torch.minimum(unclipped, clipped), {"clipped_tokens": (clipped < unclipped).sum()})


def policy_gradient_loss(log_probs: Tensor, weights: Tensor, advantages: Tensor) -> Tensor:
    """For each token, a loss whose gradient is -weight * advantage * grad(log-prob). All tensors: [tokens]."""
    return -weights.detach() * advantages * log_probs


def truncated_ratios(log_ratios: Tensor, max_ratio: float) -> Tensor:
    """Truncated importance sampling (TIS, https://arxiv.org/abs/1802.01561): less variance, for some bias."""
    return log_ratios.exp().clamp(max=max_ratio)


def masked_ratios(log_ratios: Tensor, min_ratio: float, max_ratio: float) -> Tensor:
    """Masked importance sampling (https://arxiv.org/abs/2510.18855): zero the ratios outside [min_ratio, max_ratio]."""
    ratios = log_ratios.exp()
    return ratios.masked_fill((ratios < min_ratio) | (ratios > max_ratio), 0)


def sequence_log_ratios(log_ratios: Tensor, sequences: Tensor) -> Tensor:
    """Give each token the sum of its sequence's log-ratios."""
    return torch.zeros_like(log_ratios).index_add(0, sequences, log_ratios)[sequences]


def mean_log_ratios(log_ratios: Tensor, sequences: Tensor) -> Tensor:
    """Give each token the mean of its sequence's log-ratios, which unlike their sum does not grow with its length."""
    return sequence_log_ratios(log_ratios, sequences) / sequence_log_ratios(torch.ones_like(log_ratios), sequences)


def replayed_log_probs(kept_logits: Tensor, sampled: Tensor) -> Tensor:
    """Log-probability of each sampled token within its keep-set.

    kept_logits: [tokens, keep], after temperature, padded with -inf. sampled: [tokens], an index into keep.
    """
    # The engine renormalised over this set, so the full softmax would bias the ratio.
    return kept_logits.log_softmax(-1).gather(-1, sampled[:, None]).squeeze(-1)


def kl_mismatch(log_ratios: Tensor) -> Tensor:
    """The k3 estimate of KL(engine, trainer) (http://joschu.net/blog/kl-approx.html), which is never negative."""
    return (log_ratios.expm1() - log_ratios).mean()


def kept_kl(kept_logits: Tensor, reference_logits: Tensor) -> Tensor:
    """KL(trainer, reference) at each token, exact within its keep-set. Both: [tokens, keep], padded with -inf.

    Normalising the reference over the whole vocabulary would only add a constant, so the gradient is the same.
    """
    log_probs = kept_logits.log_softmax(-1)
    padding = kept_logits.isinf()
    return (log_probs.exp() * (log_probs - reference_logits.log_softmax(-1)).masked_fill(padding, 0)).sum(-1)
