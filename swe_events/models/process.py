"""Setting up a process that runs a model on the CPU."""

import ctypes
from contextlib import suppress

import torch

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8


def prepare_process(threads: int | None) -> None:
    """Call before any other thread allocates."""
    if threads:
        torch.set_num_threads(threads)
    # glibc hands large blocks back to the kernel, so each step would fault its activations in anew.
    with suppress(AttributeError):
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)
        mallopt(_M_ARENA_MAX, 1)
