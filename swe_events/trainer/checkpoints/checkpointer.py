"""Deciding when to checkpoint, and writing it in the background. Only the next update waits for the state's copy."""

import threading
import time
from concurrent.futures import Future
from functools import partial
from typing import Literal

import structlog
from torch import Tensor

from swe_events.bus import Position
from swe_events.config.settings import TrainerConfig
from swe_events.store import Store
from swe_events.trainer.checkpoints import saving
from swe_events.trainer.checkpoints.local_disk import LocalDisk
from swe_events.trainer.distributed import Ranks

log = structlog.get_logger(__name__)

Place = Literal["disk", "store"]
"""Where a checkpoint goes: the ranks' local disks, or the object store."""

_FIRST_GUESS_BYTES_PER_S = 1e9


class Checkpointer:
    """Schedules and writes one rank's checkpoints, one at a time."""

    def __init__(self, config: TrainerConfig, store: Store, disk: LocalDisk, ranks: Ranks, size: int) -> None:
        """`size` is this rank's state in bytes, used for a first estimate of how long a checkpoint takes."""
        self._config = config
        self._store = store
        self._disk = disk
        self._ranks = ranks
        self._job: Future[None] | None = None
        self._copied = threading.Event()
        self._copied.set()
        self.stored_step: int | None = None
        """The step of the last checkpoint that this process uploaded to the store."""
        self._cost_s = size / _FIRST_GUESS_BYTES_PER_S
        self._began_at = dict.fromkeys(("disk", "store"), time.monotonic())

    def due(self) -> list[Place]:
        """Where to checkpoint now, if anywhere.

        The store is due every `checkpoint_every_s`. Disk checkpoints may take up to `checkpoint_share` of the time.
        Neither is due while the last checkpoint is still being written, unless every step must have one.
        """
        share = self._config.checkpoint_share
        now = time.monotonic()
        is_idle = self._job is None or self._job.done()
        allowance_s = (now - self._began_at["disk"]) * share
        affordable = share == 1 or (is_idle and allowance_s >= self._cost_s > 0)
        every_s = self._config.checkpoint_every_s
        if now - self._began_at["store"] >= every_s and (is_idle or share == 1 or not every_s):
            return ["disk", "store"] if share else ["store"]
        return ["disk"] if affordable else []

    def begin(
        self,
        step: int,
        state: dict[str, Tensor],
        positions: list[Position],
        places: list[Place],
        after: Future[None] | None = None,
    ) -> None:
        """Wait for the last checkpoint, then copy and write the state in a thread. All ranks call this together.

        `positions` are the Kafka offsets from which a trainer restored from this checkpoint resumes reading. No rank
        writes anything until rank 0's `after` has succeeded. Call `wait_for_copy` before changing the state.
        """
        self.wait()
        self._began_at |= dict.fromkeys(places, time.monotonic())
        self._ranks.wait_for_device()
        self._copied.clear()
        self._job = self._ranks.start_thread(partial(self._write, step, state, positions, places, after))

    def wait_for_copy(self) -> None:
        """Block until the state may change."""
        self._copied.wait()

    def wait(self) -> None:
        """Block until the last checkpoint is written, and raise its error if it failed."""
        if self._job:
            self._job.result()

    def _write(
        self,
        step: int,
        state: dict[str, Tensor],
        positions: list[Position],
        places: list[Place],
        after: Future[None] | None,
    ) -> None:
        """In the background thread, copy the state and write it to `places`."""
        started = time.monotonic()
        try:
            capture = saving.capture(self._ranks, step, state)
        finally:
            self._copied.set()
        copy_s = time.monotonic() - started
        if after:
            after.result()  # The other ranks wait for this one in `seal`.
        ranks = self._ranks.on_channel("checkpoints")
        started = time.monotonic()
        sealed = capture.seal(ranks, positions)
        if "disk" in places:
            self._disk.keep(sealed)
            # When training on a CPU, this thread competes with training, so count its CPU time as a cost too.
            self._cost_s = copy_s + (time.thread_time() if ranks.device.type == "cpu" else 0)
        if "store" in places:
            saving.upload(self._store, ranks, sealed)
            self.stored_step = capture.step
        timings = {"copy_s": copy_s, "background_s": time.monotonic() - started}
        log.info("checkpoint", step=capture.step, rank=ranks.rank, places=places, **timings)
