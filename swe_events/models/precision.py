"""Mixed precision: the dtype that a model's layers compute in. It does not apply to the residual stream or head."""

import functools
import time
from contextlib import AbstractContextManager
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, linear
from transformers import PreTrainedModel
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

from swe_events.config import Config
from swe_events.config.settings import ModelConfig
from swe_events.models.building import kept_in_fp32

ComputeDtype = Literal["float32", "bfloat16"]

_WORTHWHILE_SPEED_UP = 1.5


def choose_compute_dtype(config: ModelConfig, device: torch.device) -> ComputeDtype:
    """The configured compute dtype. `auto` gives bf16 only for bf16 weights, on a device with fast bf16.

    Without hardware support, bf16 is several times slower than fp32. The default is `auto` on CUDA, and else fp32.
    """
    if config.compute_dtype == "float32" or config.compute_dtype == "bfloat16":
        return config.compute_dtype
    if config.dtype != "bfloat16" or (config.compute_dtype is None and device.type != "cuda"):
        return "float32"
    if device.type == "cuda":
        return "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float32"
    is_faster = _product_seconds(torch.float32) > _WORTHWHILE_SPEED_UP * _product_seconds(torch.bfloat16)
    return "bfloat16" if is_faster else "float32"


def uses_mixed_precision(config: Config, device: torch.device) -> bool:
    """Whether the trainer gathers and uses its weights in `model.dtype`. By default, if it computes in bf16 on CUDA."""
    if config.trainer.mixed_precision is not None:
        return config.trainer.mixed_precision
    return device.type == "cuda" and choose_compute_dtype(config.model, device) == "bfloat16"


@functools.cache
def _product_seconds(dtype: torch.dtype) -> float:
    """The best of a few timings of a layer-sized matrix product on the CPU."""
    inputs = torch.ones(256, 1024, dtype=dtype)
    weight = torch.ones(1024, 1024, dtype=dtype)
    timings = []
    for _ in range(8):
        started = time.perf_counter()
        linear(inputs, weight)
        timings.append(time.perf_counter() - started)
    return min(timings)


def computing_in(dtype: ComputeDtype, device: torch.device) -> AbstractContextManager[object]:
    """An autocast context in which matrix products run in `dtype`."""
    return torch.autocast(device.type, torch.bfloat16, enabled=dtype == "bfloat16")


def store_matrices_in_bfloat16(model: PreTrainedModel) -> None:
    """For inference, convert the linear layers to bf16 once, not on every forward pass. The head is unchanged."""
    kept = kept_in_fp32(model, torch.bfloat16)  # These may be published in fp32, and must be held as published.
    for module in model.base_model.modules():
        if isinstance(module, nn.Linear | Conv1D) and kept.isdisjoint(module.parameters()):
            module.to(torch.bfloat16)


def fuse_activations(model: PreTrainedModel) -> None:
    """Under bf16, compute GELU in one kernel. The `transformers` version is slower, and rounds after each operation."""
    for module in model.modules():
        if isinstance(module, NewGELUActivation):
            module.forward = functools.partial(_gelu, module)  # type: ignore[method-assign]


def _gelu(module: NewGELUActivation, inputs: Tensor) -> Tensor:
    if torch.is_autocast_enabled(inputs.device.type):
        return gelu(inputs, approximate="tanh")
    return NewGELUActivation.forward(module, inputs)
