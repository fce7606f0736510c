"""Weight updates over SGLang's HTTP API: by patches where the engine takes them, and otherwise from a model folder.

A patch is a file of the weight elements that changed between two weight versions, as positions and new values. An audit
compares the checksums of the engine's parameters with the weights that it should hold. `WeightUpdater` in
`engines/interface.py` documents the public methods.
"""

import re
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

import anyio
import anyio.to_thread
import structlog

from swe_events.config.settings import ControllerConfig
from swe_events.engines.client import EngineClient, RankChecksums
from swe_events.engines.errors import EngineRefused, EngineUnavailable
from swe_events.engines.interface import StagedModel
from swe_events.engines.sglang.audit import Findings, combine
from swe_events.engines.sglang.machines import Follower, OwnRanks
from swe_events.errors import root_cause
from swe_events.models.packed_format import packed_matrices
from swe_events.weights.patch import PATCH_HANDLER, RANK_PATCH_HANDLER, Patches, PluginJob

log = structlog.get_logger(__name__)

Result = TypeVar("Result")


class SglangUpdater:
    """The `WeightUpdater` of SGLang, of a Dynamo worker and of the local engine."""

    def __init__(self, engine: EngineClient, config: ControllerConfig, followers: Sequence[Follower] = ()) -> None:
        """`followers` are the other machines that the engine spans, in the order of their ranks."""
        self.url = engine.url
        self.can_audit = "*" not in config.audit_skip  # SGLang before 1.0 cannot hash its parameters at all.
        self._engine = engine
        self._config = config
        self._followers = followers
        self._own_ranks = OwnRanks(config.audit_skip)
        self._findings = Findings([], [], [])

    async def version(self, timeout_s: float = 10) -> int | None:
        return await self._engine.version(timeout_s)

    async def load(self, model: StagedModel) -> float:
        # Drop the KV cache: the engine's old weights are unknown, so no entry can be trusted, whatever its version.
        await self._engine.pause(keep_kv=False)
        paused = time.monotonic()
        with suppress(EngineRefused, EngineUnavailable):
            await self._engine.end_update()  # A controller that died may have left an update open.
        await self._check_plugin(model)
        await self._send_folders(model)
        await self._engine.load_folder(model.folder, model.version, keep_kv=False)
        await self.audit(model)
        if self._findings.needs_plugin:
            await self._check_plugin(model)
        await self._engine.resume()
        return time.monotonic() - paused

    async def update(self, model: StagedModel, patches: Patches | None) -> float:
        """Apply the patches on the local engine or through our SGLang plugin. Otherwise reload the model folder."""
        if patches and (await self._engine.server_info()).is_local:
            return await patch_local_engine(self._engine, patches, model.version)
        if patches and self._config.sglang_plugin and not self._findings.unverified:
            rank_patches = await self._write_rank_patches(patches, model.version)
            if rank_patches:
                return await self._patch_by_plugin(rank_patches, model.version)
        await self._send_folders(model)
        await self._engine.pause()
        paused = time.monotonic()
        await self._engine.load_folder(model.folder, model.version)
        await self._follower_folders(model)  # None of them may have moved on to another version meanwhile.
        await self._engine.resume()
        return time.monotonic() - paused

    async def audit(self, model: StagedModel) -> None:
        if not self.can_audit:
            return
        ranks = sorted(await self._checksums(model), key=lambda rank: rank.tp_rank)
        server_info = await self._engine.server_info()
        share = self._ranks_per_machine(len(ranks))
        own, *others = (ranks[first : first + share] for first in range(0, len(ranks), share))
        audits = [
            partial(follower.audit_ranks, model.version, theirs, server_info)
            for follower, theirs in zip(self._followers, others, strict=True)
        ]
        own_audit = partial(anyio.to_thread.run_sync, self._own_ranks.audit, model, own, server_info)
        found = combine(await _together([own_audit, *audits]), server_info)
        if found.unverified and found.unverified != self._findings.unverified:
            log.warning(
                "some of the engine's tensors cannot be audited or patched, so each update reloads the whole model",
                engine=self.url,
                tensors=sorted({re.sub(r"\.\d+\.", ".*.", name) for name in found.unverified}),
            )
        self._findings = found

    async def _checksums(self, model: StagedModel) -> list[RankChecksums]:
        """Our plugin hashes while the engine generates. SGLang's own checker stops it."""
        if await self._why_plugin(model):
            return await self._engine.run_in_plugin(PluginJob.CHECKSUM)
        try:
            return await self._engine.checksums()
        except EngineRefused as error:
            raise EngineRefused(f'{error}; for SGLang before 1.0, set controller.audit_skip = ["*"]') from error

    async def _write_rank_patches(self, patches: Patches, version: int) -> Patches | None:
        """A patch for each rank, on its machine. None if a follower no longer has what they are made from."""
        base = int(patches.base_version)
        jobs: list[Callable[[], Awaitable[list[Path] | None]]] = [
            partial(anyio.to_thread.run_sync, self._own_ranks.write_patches, patches),
            *(partial(follower.write_rank_patches, base, version) for follower in self._followers),
        ]
        by_machine = await _together(jobs)
        if not all(by_machine):
            return None
        return Patches(paths=[path for paths in by_machine for path in paths or ()], base_version=patches.base_version)

    async def _patch_by_plugin(self, rank_patches: Patches, version: int) -> float:
        """Have our SGLang plugin stage and then apply each rank's patch. Returns the seconds spent paused."""
        await self._engine.run_in_plugin(PluginJob.STAGE, rank_patches.paths)
        await self._engine.pause()
        paused = time.monotonic()
        await self._call_plugin(rank_patches, version)
        await self._engine.resume()
        return time.monotonic() - paused

    async def _call_plugin(self, patches: Patches, version: int | None) -> None:
        await self._engine.begin_update()  # SGLang may change its weights' layout here, so call this only while paused.
        await self._engine.apply_patches(RANK_PATCH_HANDLER, patches, version)
        await self._engine.end_update()

    async def _send_folders(self, model: StagedModel) -> None:
        """If the engine spans machines, tell each rank where its own node keeps the model."""
        if self._followers:
            folders = [model.folder, *await self._follower_folders(model)]
            share = self._ranks_per_machine((await self._engine.server_info()).tensor_parallel_size)
            await self._engine.run_in_plugin(PluginJob.USE_FOLDER, [each for each in folders for _ in range(share)])

    async def _follower_folders(self, model: StagedModel) -> list[Path]:
        """This raises unless they all hold the model's version."""
        return await _together(partial(follower.folder, model.version) for follower in self._followers)

    def _ranks_per_machine(self, ranks: int) -> int:
        machines = 1 + len(self._followers)
        if ranks % machines:
            raise EngineRefused(f"its {ranks} ranks cannot be on {machines} machines; correct node.machines")
        return ranks // machines

    async def _why_plugin(self, model: StagedModel) -> str | None:
        """Why the engine needs our SGLang plugin, as the end of a sentence. None if it does not."""
        if (await self._engine.server_info()).is_local:
            return None
        if self._findings.needs_plugin:
            return f"as SGLang never updates {self._findings.needs_plugin[0]} itself"
        if packed_matrices(model.weights.bits):
            return "as SGLang cannot reload quantised weights itself"
        if self._followers:
            return "on every machine of the engine"
        return "or unset controller.sglang_plugin" if self._config.sglang_plugin else None

    async def _check_plugin(self, model: StagedModel) -> None:
        """If the engine needs our SGLang plugin, test it with an empty update."""
        if advice := await self._why_plugin(model):
            try:
                # This goes first, as an update without the plugin would corrupt quantised weights.
                await self._engine.run_in_plugin(PluginJob.USE_FOLDER)
                await self._call_plugin(Patches(paths=[], base_version=""), None)
            except EngineRefused as error:
                raise EngineRefused(
                    f"our plugin does not work there ({error}); install swe-events in SGLang's environment, {advice}"
                ) from error


async def _together(jobs: Iterable[Callable[[], Awaitable[Result]]]) -> list[Result]:
    """Run the jobs at the same time, and return their results in order. Raises the first error."""
    results: dict[int, Result] = {}

    async def run(number: int, job: Callable[[], Awaitable[Result]]) -> None:
        results[number] = await job()

    try:
        async with anyio.create_task_group() as tasks:
            for number, job in enumerate(jobs):
                tasks.start_soon(run, number, job)
    except ExceptionGroup as errors:
        raise root_cause(errors) from None
    return [results[number] for number in sorted(results)]


async def patch_local_engine(engine: EngineClient, patches: Patches, version: int) -> float:
    """Apply patches to our local engine, and return how many seconds generation was paused.

    The engine writes them between two decode steps, so the pause includes no network round trip.
    """
    await engine.begin_update(patches)
    pause_s = await engine.apply_patches(PATCH_HANDLER, patches, version)
    await engine.end_update()
    return pause_s
