"""A checkpoint's index ties the trainer's state in the store to its place in the log."""

from swe_events.bus.records import Position
from swe_events.store.documents import Document
from swe_events.weights.manifest import Blob


class CheckpointPart(Blob):
    """A safetensors file, written by one rank."""

    rows: dict[str, tuple[int, int]]
    """Which range of each tensor's first dimension it holds."""


class Checkpoint(Document):
    """`checkpoints/<step>/checkpoint.json` in the store."""

    step: int
    shapes: dict[str, tuple[int, ...]]
    """Of each whole fp32 tensor, named `<master|exp_avg|exp_avg_sq|step|momentum|buffer>/<the model's name for it>`."""
    parts: list[CheckpointPart]
    positions: list[Position]
    """No earlier record of `trajectories`, `masks` or `routing` is needed after this step."""
