"""Block FP8 quantisation. Each weight is an 8-bit float (E4M3), and each square block of weights has an fp32 scale."""

import torch
from torch import Tensor

_LARGEST = torch.finfo(torch.float8_e4m3fn).max


def block_scales(largest: Tensor) -> Tensor:
    """For each block's `largest` magnitude, the smallest power of two at which FP8 can represent it.

    A scale proportional to the largest weight would change every code at each step. A power of two rarely changes, and
    leaves every value exact in bf16.
    """
    fraction, exponent = torch.frexp(largest.clamp(min=2**-40) / _LARGEST)
    return torch.ldexp(torch.ones_like(largest), exponent - (fraction == 0.5).int())


def quantise(values: Tensor, scales: Tensor) -> Tensor:
    """Round fp32 values, [..., columns], to FP8. scales: [..., blocks], one for each run of columns in a row."""
    return (torch.unflatten(values, -1, (scales.shape[-1], -1)) / scales[..., None]).flatten(-2).to(torch.float8_e4m3fn)


def dequantise(codes: Tensor, scales: Tensor) -> Tensor:
    """The inverse of `quantise`, in fp32."""
    return (torch.unflatten(codes.float(), -1, (scales.shape[-1], -1)) * scales[..., None]).flatten(-2)
