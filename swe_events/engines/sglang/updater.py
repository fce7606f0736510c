"""Weight updates over SGLang's HTTP API: by patches where the engine takes them, and otherwise from a model folder.

A patch is a file of the weight elements that changed between two weight versions, as positions and new values. An audit
compares the checksums of the engine's parameters with the weights that it should hold. `WeightUpdater` in
`engines/interface.py` documents the public methods.
"""

import re
import tempfile
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import anyio.to_thread
import structlog

from swe_events.config.settings import ControllerConfig
from swe_events.engines.client import EngineClient
from swe_events.engines.errors import EngineRefused, EngineUnavailable
from swe_events.engines.interface import StagedModel
from swe_events.engines.sglang.audit import Audit, audit
from swe_events.engines.sglang.rank_patches import write_rank_patch
from swe_events.weights.patch import PATCH_HANDLER, RANK_PATCH_HANDLER, Patches

log = structlog.get_logger(__name__)


class SglangUpdater:
    """The `WeightUpdater` of SGLang, of a Dynamo worker and of the local engine."""

    def __init__(self, engine: EngineClient, config: ControllerConfig) -> None:
        self.url = engine.url
        self.can_audit = "*" not in config.audit_skip  # SGLang before 1.0 cannot hash its parameters at all.
        self._engine = engine
        self._config = config
        self._last_audit = Audit({}, [], [])

    async def version(self, timeout_s: float = 10) -> int | None:
        return await self._engine.version(timeout_s)

    async def load(self, model: StagedModel) -> float:
        # Drop the KV cache: the engine's old weights are unknown, so no entry can be trusted, whatever its version.
        await self._engine.pause(keep_kv=False)
        paused = time.monotonic()
        with suppress(EngineRefused, EngineUnavailable):
            await self._engine.end_update()  # A controller that died may have left an update open.
        await self._engine.load_folder(model.folder, model.version, keep_kv=False)
        await self.audit(model)
        needs_plugin = self._config.sglang_plugin or self._last_audit.needs_plugin
        if needs_plugin and not (await self._engine.server_info()).is_local:
            await self._check_plugin(model)
        await self._engine.resume()
        return time.monotonic() - paused

    async def update(self, model: StagedModel, patches: Patches | None) -> float:
        """Apply the patches on the local engine or through our SGLang plugin. Otherwise reload the model folder."""
        if patches and (await self._engine.server_info()).is_local:
            return await patch_local_engine(self._engine, patches, model.version)
        if patches and self._config.sglang_plugin and not self._last_audit.unverified:
            return await self._patch_by_plugin(patches, model.version)
        return await reload_engine(self._engine, model.folder, model.version)

    async def audit(self, model: StagedModel) -> None:
        if not self.can_audit:
            return
        try:
            checksums = await self._engine.checksums()
            server_info = await self._engine.server_info()
        except EngineRefused as error:
            raise EngineRefused(f'{error}; for SGLang before 1.0, set controller.audit_skip = ["*"]') from error
        found = await anyio.to_thread.run_sync(audit, model, checksums, server_info, self._config.audit_skip)
        if found.unverified and found.unverified != self._last_audit.unverified:
            log.warning(
                "some of the engine's tensors cannot be audited or patched, so each update reloads the whole model",
                engine=self.url,
                tensors=sorted({re.sub(r"\.\d+\.", ".*.", name) for name in found.unverified}),
            )
        self._last_audit = found

    async def _patch_by_plugin(self, patches: Patches, version: int) -> float:
        """Have our SGLang plugin apply a patch on each tensor-parallel rank. Returns the seconds spent paused."""
        with tempfile.TemporaryDirectory(dir=patches.paths[0].parent) as folder:
            paths = [Path(folder, f"rank-{rank}.patch") for rank in range(len(self._last_audit.layouts))]
            async with anyio.create_task_group() as writers:
                for rank, path in enumerate(paths):
                    write = partial(write_rank_patch, patches.paths, self._last_audit.layouts[rank], path)
                    writers.start_soon(anyio.to_thread.run_sync, write)
            await self._engine.pause()
            paused = time.monotonic()
            await self._call_plugin(Patches(paths=paths, base_version=patches.base_version), version)
            await self._engine.resume()
            return time.monotonic() - paused

    async def _call_plugin(self, patches: Patches, version: int) -> None:
        await self._engine.begin_update()  # SGLang may change its weights' layout here, so call this only while paused.
        await self._engine.apply_patches(RANK_PATCH_HANDLER, patches, version)
        await self._engine.end_update()

    async def _check_plugin(self, model: StagedModel) -> None:
        """Send an empty patch to test our SGLang plugin. If it is missing, every update would become a full load."""
        with tempfile.NamedTemporaryFile(dir=model.folder.parent) as file:
            write_rank_patch([], {}, Path(file.name))
            try:
                empty = Patches(
                    paths=[Path(file.name)] * len(self._last_audit.layouts), base_version=str(model.version)
                )
                await self._call_plugin(empty, model.version)
            except EngineRefused as error:
                stale = self._last_audit.needs_plugin
                advice = f"as SGLang never updates {stale[0]} itself" if stale else "or unset controller.sglang_plugin"
                raise EngineRefused(
                    f"our plugin does not work there ({error}); install swe-events in SGLang's environment, {advice}"
                ) from error


async def patch_local_engine(engine: EngineClient, patches: Patches, version: int) -> float:
    """Apply patches to our local engine, and return how many seconds generation was paused.

    The engine writes them between two decode steps, so the pause includes no network round trip.
    """
    await engine.begin_update(patches)
    pause_s = await engine.apply_patches(PATCH_HANDLER, patches, version)
    await engine.end_update()
    return pause_s


async def reload_engine(engine: EngineClient, folder: Path, version: int) -> float:
    """Pause the engine, load a model folder and resume. Returns how many seconds generation was paused."""
    await engine.pause()
    paused = time.monotonic()
    await engine.load_folder(folder, version)
    await engine.resume()
    return time.monotonic() - paused
