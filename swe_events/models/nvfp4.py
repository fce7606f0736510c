"""NVFP4 quantisation.

Each weight is a 4-bit float (E2M1), each block of 16 has an 8-bit scale (E4M3), and each matrix has an fp32 scale.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from swe_events.models.packed_format import NVFP4_BLOCK

_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
_SCALES = torch.finfo(torch.float8_e4m3fn)
_VALUES = torch.tensor([sign * magnitude for sign in (1.0, -1.0) for magnitude in _MAGNITUDES])
_PAIRS = torch.cartesian_prod(_VALUES, _VALUES).flip(1)
"""A lookup table from a byte to the two 4-bit floats that it encodes, low nibble first."""


class Blocks(NamedTuple):
    """Quantised weights, in blocks of 16 that share a scale."""

    codes: Tensor
    """[blocks, 8], two weights to a byte."""
    scales: Tensor
    """[blocks], each block's E4M3 scale, viewed as uint8."""


def global_scale(largest: float) -> float:
    """A matrix's fp32 scale: the smallest power of two at which NVFP4 can represent the magnitude `largest`.

    The usual scale is proportional to the largest weight, so each training step would change every block. A power of
    two rarely changes, changes no 4-bit code when it does, and leaves every value exact in bf16.
    """
    fraction, exponent = math.frexp(max(largest, 2**-40) / (_MAGNITUDES[-1] * _SCALES.max))
    return math.ldexp(1, exponent - (fraction == 0.5))


def quantise(values: Tensor, scale: float) -> Blocks:
    """Round fp32 values to NVFP4 under the global `scale`. The number of values must be a multiple of 16."""
    blocks = values.reshape(-1, NVFP4_BLOCK)
    magnitudes = blocks.abs()
    scales = (magnitudes.amax(1) / _MAGNITUDES[-1] / scale).clamp(_SCALES.tiny, _SCALES.max).to(torch.float8_e4m3fn)
    scaled = magnitudes.mul_((1 / scale / scales.float())[:, None])
    # Find the index of the nearest of `_MAGNITUDES`, which are 0.5 apart up to 2, 1 apart up to 4, and then 2 apart.
    # Ties round to the even index.
    codes = (2 * scaled).round_()
    codes = codes.minimum(scaled.round().add_(2))
    codes = codes.minimum(scaled.mul_(0.5).round_().add_(4))
    nibbles = codes.clamp_(max=7).to(torch.uint8).add_(blocks.signbit(), alpha=8)
    return Blocks(nibbles[:, ::2].add(nibbles[:, 1::2], alpha=16), scales.view(torch.uint8))


def dequantise(blocks: Blocks, scale: float) -> Tensor:
    """The blocks' values under the global `scale`: [blocks, 16], in fp32."""
    values = _PAIRS.to(blocks.codes.device).index_select(0, blocks.codes.flatten().int()).view(-1, NVFP4_BLOCK)
    return values.mul_((blocks.scales.view(torch.float8_e4m3fn).float() * scale)[:, None])
