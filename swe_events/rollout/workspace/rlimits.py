"""Fitting a sandbox's resource limits under those that this process inherited."""

import resource


def within_hard_limit(kind: int, wanted: int) -> int:
    """`wanted`, or this process's hard limit if that is lower, since no process may raise its own."""
    _, hard = resource.getrlimit(kind)
    return wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
