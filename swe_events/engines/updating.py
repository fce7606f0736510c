"""Bringing one engine to the host copy's version. Invariant 6: a published version, bit for bit, or nothing."""

import hashlib
import time
from contextlib import suppress
from typing import NamedTuple

import anyio.to_thread
import structlog

from swe_events.engines.client import EngineClient, EngineRefused
from swe_events.weights.host_copy import HostCopy
from swe_events.weights.patch import Patches
from swe_events.weights.tensors import Weights

log = structlog.get_logger(__name__)


class Update(NamedTuple):
    pause_s: float
    audited: bool


class EngineUpdater:
    def __init__(self, engine: EngineClient) -> None:
        self.engine = engine
        self.version: int | None = None
        """What we loaded and saw succeed. An engine's own label is only a label."""

    async def catch_up(self, copy: HostCopy, *, audit: bool) -> Update | None:
        """None if the engine is current. If this raises, the engine is left paused, unless it is gone."""
        assert copy.version is not None
        base, self.version = self.version, None
        if base != await self.engine.version():
            base = None
        if base == copy.version:
            self.version = base
            return None
        update = None if base is None else await self._patch(copy, base, audit)
        update = update or await self._load_in_full(copy)
        self.version = copy.version
        return update

    async def _patch(self, copy: HostCopy, base: int, audit: bool) -> Update | None:
        assert copy.version is not None
        if (patches := copy.patches_from(base)) is None:
            return None
        try:
            update = Update(await patch_engine(self.engine, patches, copy.version), audit)
            if audit:
                await self._audit(copy)
        except EngineRefused as error:
            # A refusal does not mean that nothing was written.
            log.warning("patch failed; loading in full", engine=self.engine.url, reason=str(error))
            return None
        return update

    async def _load_in_full(self, copy: HostCopy) -> Update:
        assert copy.version is not None
        await self.engine.pause()
        paused = time.monotonic()
        with suppress(EngineRefused):
            await self.engine.end_update()  # A controller that died may have left one open.
        await self.engine.load_folder(copy.model_folder, copy.version)
        await self._audit(copy)
        await self.engine.resume()
        return Update(time.monotonic() - paused, audited=True)

    async def _audit(self, copy: HostCopy) -> None:
        theirs, ours = await self.engine.checksums(), await anyio.to_thread.run_sync(_sha256s, copy.weights)
        if wrong := [name for name in ours if theirs.get(name) != ours[name]]:
            raise EngineRefused(f"{len(wrong)} of its tensors differ from version {copy.version}, such as {wrong[0]}")


async def patch_engine(engine: EngineClient, patches: Patches, version: int) -> float:
    """Returns how long generation stood still."""
    if await engine.begin_update(patches):
        await engine.pause()
        paused = time.monotonic()
        await engine.apply_patches(patches, version)
        await engine.end_update()
        await engine.resume()
        pause_s = time.monotonic() - paused
    else:  # It writes between two decode steps, so no round trip of ours falls inside its pause.
        pause_s = await engine.apply_patches(patches, version)
        await engine.end_update()
    if await engine.version() != version:
        raise EngineRefused("it answered as if it had taken the patch, but kept its version")
    return pause_s


def _sha256s(weights: Weights) -> dict[str, str]:
    return {name: hashlib.sha256(bits.data).hexdigest() for name, bits in weights.bits.items()}
