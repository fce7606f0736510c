"""Stands in for SGLang's compiled kernels, which it imports even where it computes with plain torch."""

import sys

import torch

_operators = torch.library.Library("sgl_kernel", "FRAGMENT")
_operators.define("murmur_hash32_cpu(Tensor seed, Tensor positions, Tensor cols) -> Tensor")

# Models look these up as they are imported. None is implemented: a model that calls one loads, but cannot sample.
_LOOKED_UP = (
    *("fused_sigmoid_mul", "fused_qk_gemma_rmsnorm", "fused_qk_gemma_rmsnorm_with_gate", "fused_gdn_gating"),
    *("fused_qkvzba_split_reshape_cat", "fused_qkvzba_split_reshape_cat_contiguous"),
    *("fused_sigmoid_gating_delta_rule_update", "gemma4_fused_routing", "gemma_routing_post_topk"),
    *("gemma_qkv_rmsnorm", "gemma_rmsnorm_residual_scalar", "gemma_dual_rmsnorm_residual_scalar"),
)
for _name in _LOOKED_UP:
    _operators.define(f"{_name}_cpu() -> ()")
sys.modules["sgl_kernel.mamba"] = sys.modules[__name__]


def _mix(state, word):
    state = (state ^ word) & 0xFFFFFFFF
    for multiplier in (0x7FEB352D, 0x46CA68B5, 0x2C1B3C6D):
        state = (state ^ state >> 15) * multiplier & 0xFFFFFFFF
    return state ^ state >> 16


def _sampling_noise(seed, positions, cols):
    """Not MurmurHash, so a seed gives other tokens than on a GPU. Any good hash samples the same distribution."""
    seed = seed.view(torch.int64)
    rows = _mix(_mix(_mix(seed, 1), seed >> 32), positions.long())
    return _mix(rows[:, None], cols.long()).to(torch.uint32)


_operators.impl("murmur_hash32_cpu", _sampling_noise, "CPU")


def register():
    """Recording experts pins a host buffer, for which there is no CUDA driver."""
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    target = "sglang.srt.mem_cache.pool_host.common._cuda_host_register"
    HookRegistry.register(target, lambda *_, **__: None, HookType.REPLACE)


def __getattr__(name):
    def refuse(*_, **__):
        raise NotImplementedError(f"SGLang called the compiled kernel {name}")

    if name.startswith("__"):
        raise AttributeError(name)
    return refuse
