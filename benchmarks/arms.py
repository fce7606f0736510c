"""Runs the arms of an experiment, each on one core, and keeps each result in a file so that the experiment resumes."""

import json
import os
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import anyio
import xxhash

from swe_events.files import write_text
from swe_events.logs import silence_logs
from swe_events.models.process import prepare_process

Train = Callable[[list[str]], Awaitable[dict]]
"""Trains with these `--set` overrides, and returns what it measured."""


def run_arms(train: Train, arms: Sequence[list[str]], folder: Path) -> list[dict]:
    """Each arm's result, in order."""
    with ProcessPoolExecutor(len(os.sched_getaffinity(0)), get_context("spawn")) as pool:
        return list(pool.map(partial(_run_arm, train, folder), arms))


def _run_arm(train: Train, folder: Path, overrides: list[str]) -> dict:
    file = folder / f"{xxhash.xxh3_64_hexdigest(json.dumps(overrides).encode())}.json"
    if not file.exists():
        silence_logs()
        prepare_process(1)
        write_text(file, json.dumps({"overrides": overrides, **anyio.run(train, overrides)}))
    return json.loads(file.read_text())
