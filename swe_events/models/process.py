"""Setting up a process that runs a model on the CPU."""

import ctypes
from contextlib import suppress

import torch
import transformers

# Parameters of glibc's `mallopt`, from malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4
_M_ARENA_MAX = -8


def prepare_process(threads: int | None) -> None:
    """Set torch's number of threads, and make malloc keep freed memory. Call before any other thread allocates."""
    if threads:
        torch.set_num_threads(threads)
    # Have its warnings go through our logging, which writes JSON.
    transformers.logging.disable_default_handler()
    transformers.logging.enable_propagation()
    # By default glibc returns large blocks to the kernel, so each step would page-fault its activations in again.
    with suppress(AttributeError):
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)
        mallopt(_M_ARENA_MAX, 1)
