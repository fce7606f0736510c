"""Weights that correct for sampling from older or otherwise different weights. All tensors: [tokens]."""

import torch
from torch import Tensor


def whole_sequence(log_ratios: Tensor, sequences: Tensor) -> Tensor:
    """Gives each token the log-ratio of its whole sequence. `sequences` numbers them, from 0."""
    return torch.zeros_like(log_ratios).index_add(0, sequences, log_ratios)[sequences]


def truncated(log_ratios: Tensor, max_ratio: float) -> Tensor:
    """Bounds the variance, at the price of some bias."""
    return log_ratios.exp().clamp(max=max_ratio)


def masked(log_ratios: Tensor, min_ratio: float, max_ratio: float) -> Tensor:
    """What is too far off does not count at all."""
    ratios = log_ratios.exp()
    return ratios.masked_fill((ratios < min_ratio) | (ratios > max_ratio), 0)
