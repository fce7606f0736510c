"""Config keys for the monitor."""

from pathlib import Path

from pydantic import Field

from swe_events.config.section import Section

DEFAULT_MONITOR_PORT = 8600


class MonitorConfig(Section):
    """`[monitor]`: the dashboard, its alerts, and exporting metrics."""

    host: str = "127.0.0.1"
    """The address the monitor binds. Beyond loopback its data needs a token, which it prints in its address."""
    port: int | None = Field(None, ge=1, le=65535)
    """The monitor's port. If unset, the `monitor` command tries 8600 first, and `run` takes any free port."""
    with_run: bool = True
    """Whether `run` starts a monitor."""
    index_dir: Path | None = None
    """The folder for the monitor's index of the log. If unset, the run's `monitor/`, or else the user's cache."""
    entropy_fall: float = Field(0.5, gt=0, le=1)
    """Alert when entropy over the last 5 steps is this much lower than over the 20 before, and reward is no higher."""
    mismatch_rise: float = Field(10, gt=1)
    """Alert when the engine-trainer KL mismatch of the last 5 steps is this many times that of the 20 steps before."""
    mismatch_floor: float = Field(0.01, ge=0)
    """A KL mismatch below this raises no alert."""
    stall_s: float = Field(300, gt=0)
    """Alert when no step has finished for this long, or for five times the usual step interval if that is longer."""
    lag_s: float = Field(120, gt=0)
    """Alert when a cluster's engines still lack a weight version that was published this long ago."""
    tensorboard_dir: Path | None = None
    """Write the curves here for TensorBoard. Needs the `tensorboard` extra."""
    wandb_project: str | None = None
    """Send the curves to this Weights & Biases project. Needs the `wandb` extra."""
