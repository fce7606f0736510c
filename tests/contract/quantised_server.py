"""SGLang's server, able to load and repack quantised weights on a CPU. It cannot sample from them.

All of SGLang's own Python runs. Only what asks for a GPU is replaced, and the CUDA kernel that permutes NVFP4 codes.
"""

import runpy

import torch
from sglang.srt.layers.quantization import fp8, marlin_utils_fp4
from sglang.srt.layers.quantization.compressed_tensors import compressed_tensors


def permuted(b_q_weight, perm, size_k, size_n, num_bits):
    """The shape of Marlin's tiles, with every code moved."""
    return b_q_weight.flip(0, 1).reshape(size_k // 16, size_n * num_bits // 2)


marlin_utils_fp4.gptq_marlin_repack = permuted
marlin_utils_fp4.marlin_make_workspace = lambda *_: torch.zeros(8, dtype=torch.int)
compressed_tensors.CompressedTensorsConfig._check_scheme_supported = lambda _, capability, *__, **___: capability <= 90
fp8._is_cpu = compressed_tensors._is_cpu = False  # Take the path of a Hopper GPU.

if __name__ == "__main__":
    runpy.run_module("sglang.launch_server", run_name="__main__")
