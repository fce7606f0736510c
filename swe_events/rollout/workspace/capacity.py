"""Caps on a worker's workspaces, so that the machine survives all of them reaching their limits at once.

A workspace is an episode's sandboxed copy of a task's files. It uses disk while it is open. Memory is reserved only
while a command runs in it, and not for the background processes that commands leave.
"""

import os
import shutil
import tempfile
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Literal, NamedTuple

import anyio
from anyio.lowlevel import RunVar

from swe_events.config.task_settings import SandboxConfig

Resource = Literal["workspaces", "commands"]

_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_MEMORY_SHARE = 0.75
"""The share of memory for commands. The rest is for the worker itself, and whatever else runs on the machine."""

_semaphores: RunVar[dict[tuple[Resource, str], anyio.Semaphore]] = RunVar("semaphores")
_held: ContextVar[frozenset[Resource]] = ContextVar("held", default=frozenset())


class Capacity(NamedTuple):
    """How many workspaces may be open, and how many of them may be running a command."""

    workspaces: int
    commands: int


def capacity_for(config: SandboxConfig, memory_bytes: int, free_disk_bytes: int) -> Capacity:
    """The configured caps, or else as many as fit in this memory and disk.

    There is always at least one of each, so that a small machine still makes progress.
    """
    by_disk = free_disk_bytes // (config.workspace_disk_mb << 20)
    by_memory = int(_MEMORY_SHARE * memory_bytes) // (config.workspace_memory_mb << 20)
    return Capacity(config.max_workspaces or max(1, by_disk), config.max_commands or max(1, by_memory))


def machine_capacity(config: SandboxConfig) -> Capacity:
    """The capacity of this machine, or of the container that we run in."""
    memory_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE")
    for path in _CGROUP_LIMITS:
        with suppress(OSError, ValueError):  # There is no such file, or it says "max".
            memory_bytes = min(memory_bytes, int(Path(path).read_text()))
    return capacity_for(config, memory_bytes, shutil.disk_usage(tempfile.gettempdir()).free)


def workspace_slot(config: SandboxConfig) -> AbstractAsyncContextManager[None]:
    """Wait until the disk has room for one more workspace."""
    return _slot("workspaces", config)


def command_slot(config: SandboxConfig) -> AbstractAsyncContextManager[None]:
    """Wait until memory has room for one more command."""
    return _slot("commands", config)


@asynccontextmanager
async def _slot(resource: Resource, config: SandboxConfig) -> AsyncIterator[None]:
    """Hold one slot of a resource for the block. Re-entrant: a caller that already holds one does not take another."""
    # Reuse a held slot: grading opens a second workspace while the episode's is open, and waiting could deadlock.
    held = _held.get()
    if resource in held:
        yield
        return
    semaphores = _semaphores.get({})
    _semaphores.set(semaphores)
    key = (resource, config.model_dump_json())
    if key not in semaphores:
        semaphores[key] = anyio.Semaphore(getattr(machine_capacity(config), resource))
    async with semaphores[key]:
        _held.set(held | {resource})
        try:
            yield
        finally:
            _held.set(held)
