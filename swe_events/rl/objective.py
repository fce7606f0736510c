"""The top-p-replayed, importance-weighted policy gradient."""

from torch import Tensor


def replayed_log_probs(kept_logits: Tensor, sampled: Tensor) -> Tensor:
    """Log-probability of each sampled token among the tokens that the sampler kept.

    kept_logits: [tokens, keep], after temperature, padded with -inf. sampled: [tokens], an index into keep.
    """
    return kept_logits.log_softmax(-1).gather(-1, sampled[:, None]).squeeze(-1)


def policy_gradient_loss(log_probs: Tensor, weights: Tensor, advantages: Tensor) -> Tensor:
    """For each token, a loss whose gradient is -weight * advantage * grad(log-prob). All tensors: [tokens]."""
    return -weights.detach() * advantages * log_probs


def kl_mismatch(log_ratios: Tensor) -> Tensor:
    """Estimates KL(engine, trainer) from the engine's samples. Unlike the mean log-ratio, it is never negative."""
    return (log_ratios.expm1() - log_ratios).mean()


def kept_kl(kept_logits: Tensor, reference_logits: Tensor) -> Tensor:
    """KL(trainer, reference) at each token, exact within its keep-set. Both: [tokens, keep], padded with -inf.

    Against the reference's whole distribution it would be larger by a constant, and have the same gradient.
    """
    log_probs, padding = kept_logits.log_softmax(-1), kept_logits.isinf()
    return (log_probs.exp() * (log_probs - reference_logits.log_softmax(-1)).masked_fill(padding, 0)).sum(-1)
