"""Sinks that copy the dashboard's curves to TensorBoard and Weights & Biases."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from importlib.util import find_spec
from pathlib import Path

import anyio
import anyio.to_thread
import structlog

from swe_events.config.monitor_settings import MonitorConfig
from swe_events.errors import RunError, one_line
from swe_events.monitoring.queries import Point, points_after
from swe_events.monitoring.state import MonitorState
from swe_events.store.identity import RunIdentity

log = structlog.get_logger(__name__)

_POINTS_AT_ONCE = 1000
Write = Callable[[list[Point]], None]
Sink = Callable[[RunIdentity], AbstractContextManager[Write]]
"""Opens a destination for one run. The context manager yields the function that writes points to it."""


def sinks_named_in(config: MonitorConfig) -> dict[str, Sink]:
    """The sinks that the config turns on, by display name. Raises `RunError` if one's package is not installed."""
    sinks: dict[str, Sink] = {}
    if folder := config.tensorboard_dir:
        _require("tensorboardX", "tensorboard", "monitor.tensorboard_dir")
        sinks["TensorBoard"] = lambda identity: _tensorboard(folder, identity)
    if project := config.wandb_project:
        _require("wandb", "wandb", "monitor.wandb_project")
        sinks["Weights & Biases"] = lambda identity: _wandb(project, identity)
    return sinks


async def feed(name: str, sink: Sink, state: MonitorState) -> None:
    """Write the run's points to a sink until cancelled. A sink that fails is disabled, and the monitor carries on."""
    while not state.run:
        await anyio.sleep(0.2)
    opened = sink(state.run.bus.identity)
    try:
        write = await anyio.to_thread.run_sync(opened.__enter__)
        try:
            await _keep_writing(write, state)
        finally:
            with anyio.CancelScope(shield=True):
                await anyio.to_thread.run_sync(opened.__exit__, None, None, None)
    except Exception as error:
        log.error("sink given up", sink=name, reason=one_line(error))
        state.failed_sinks.append(f"{name} was given up: {one_line(error)}")


async def _keep_writing(write: Write, state: MonitorState) -> None:
    """Write the new points every second, and once more on cancellation. No point is written twice."""
    serial = 0

    async def write_new_points() -> None:
        nonlocal serial
        assert state.run
        while True:
            serial, points = points_after(state.run.index.db, serial, _POINTS_AT_ONCE)
            if not points:
                return
            with anyio.CancelScope(shield=True):
                await anyio.to_thread.run_sync(write, points)

    try:
        while True:
            await write_new_points()
            await anyio.sleep(1)
    except anyio.get_cancelled_exc_class():
        await write_new_points()
        raise


def _require(module: str, extra: str, key: str) -> None:
    if not find_spec(module):
        raise RunError(
            f"{key} needs the {extra} extra; install it with: uv sync --extra {extra}, or pip install {module}"
        )


@contextmanager
def _tensorboard(folder: Path, identity: RunIdentity) -> Iterator[Write]:
    from tensorboardX import SummaryWriter

    # `purge_step=0` makes TensorBoard discard the points already in the folder: a restarted monitor rewrites them all.
    with SummaryWriter(str(folder / identity.name), purge_step=0, flush_secs=1) as writer:

        def write(points: list[Point]) -> None:
            for point in points:
                writer.add_scalar(point.curve, point.value, point.step)

        yield write


@contextmanager
def _wandb(project: str, identity: RunIdentity) -> Iterator[Write]:
    import wandb

    settings = wandb.Settings(console="off", silent=True, x_disable_stats=True)
    with wandb.init(project=project, id=identity.run_id, name=identity.name, resume="allow", settings=settings) as run:
        # Plot against our own `step`. W&B's built-in step can only increase, but a point such as an evaluation
        # can arrive after the points of later steps.
        run.define_metric("*", step_metric="step")
        # For each curve, the last step sent to W&B before the monitor restarted. Points up to it are skipped.
        already_logged: dict[str, int] = dict(run.summary.get("newest_steps") or {})
        newest = dict(already_logged)

        def write(points: list[Point]) -> None:
            for curve, step, value in points:
                if step > already_logged.get(curve, -1):
                    run.log({"step": step, curve: value})
                    newest[curve] = max(step, newest.get(curve, 0))
            run.summary["newest_steps"] = newest

        yield write
