"""What the rest of the system needs from an inference engine: sampling, and weight updates.

Methods raise `EngineUnavailable` if a retry can help, and `EngineRefused` if not. `backends.py` picks the classes that
implement these protocols, and `tests/contract` holds them all to the same behaviour.

A version is a numbered set of weights that the trainer published, and the controller is the service that loads each one
into the engines. It does so through a node, which prepares the weights on one machine. A patch is a file of the weight
elements that changed between two versions, as positions and new values. A token's keep-set is the ids that top-p and
top-k left to sample it from.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

from swe_events.engines.generation import Generation, GenerationRequest
from swe_events.models.experts import ExpertShape
from swe_events.weights.patch import Patches
from swe_events.weights.tensors import TensorSpec, Weights


class Sampler(Protocol):
    """An engine, as a rollout worker uses it."""

    url: str
    has_cheap_version_check: bool
    """Whether `version` is cheap enough to call each time that this engine is chosen for new requests."""

    async def version(self, timeout_s: float = 10) -> int | None:
        """The weight version served, or None until a controller has loaded a published one."""

    async def is_paused(self, timeout_s: float) -> bool:
        """Whether generation is suspended, as during an update."""

    async def generate(
        self, requests: Sequence[GenerationRequest], stop: list[str], version: int, experts: ExpertShape | None = None
    ) -> list[Generation]:
        """Sample the requests, with each token's keep-set and version, and its expert choices if `experts` is given.

        `version` is a weight version that the engine has reported. No KV computed with older weights may be reused.
        """


class StagedModel(NamedTuple):
    """A weight version on the engine's machine: a Hugging Face model folder, and its tensors mapped into memory."""

    version: int
    folder: Path
    weights: Weights
    unused: frozenset[str] = frozenset()
    """The tensors that the text model does not read, and so that the engine need not hold."""
    elsewhere: Sequence[TensorSpec] = ()
    """The tensors that are not in the folder, as only the engine's other machines need them."""


class WeightUpdater(Protocol):
    """An engine, as its node uses it. After an error, the engine may be paused and hold any weights."""

    url: str
    can_audit: bool
    """Whether the engine's parameters can be verified. If not, `audit` does nothing."""

    async def version(self, timeout_s: float = 10) -> int | None:
        """The version that the engine says it serves."""

    async def load(self, model: StagedModel) -> float:
        """Load a whole model whatever the engine's state, drop its KV cache, and audit it before it resumes.

        Returns how many seconds generation was paused.
        """

    async def update(self, model: StagedModel, patches: Patches | None) -> float:
        """Update an engine from a version that we loaded earlier to `model`, keeping its running requests.

        `patches` hold the changes between the two versions, or are None if the node has deleted them. Returns how many
        seconds generation was paused.
        """

    async def audit(self, model: StagedModel) -> None:
        """Raise `EngineRefused` unless the engine's parameters equal the model's, bit for bit."""
