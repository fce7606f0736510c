"""A checkpoint's index ties the trainer's state in the store to its place in the log."""

from swe_events.bus.records import Position
from swe_events.store.documents import Document
from swe_events.weights.manifest import Blob


class Checkpoint(Document):
    """`checkpoints/<step>/checkpoint.json` in the store."""

    step: int
    parts: list[Blob]
    """Safetensors files. A tensor is named `<master|exp_avg|exp_avg_sq|step>/<parameter>`."""
    positions: list[Position]
    """No earlier record of `trajectories` or `masks` is needed after this step."""
