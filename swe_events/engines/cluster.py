"""A cluster's engines and the host copy beside them, brought to the store's newest version."""

from collections.abc import Sequence
from pathlib import Path

import anyio
import anyio.to_thread

from swe_events.config import Config
from swe_events.engines.client import EngineClient, EngineRefused, EngineUnavailable
from swe_events.engines.updating import EngineUpdater
from swe_events.errors import RunError, one_line
from swe_events.events import EngineStatus
from swe_events.store import Store
from swe_events.weights.chain import fetch_from, latest_version, path_to
from swe_events.weights.host_copy import HostCopy


class Cluster:
    def __init__(
        self, config: Config, store: Store, run_id: str, staging: Path, engines: Sequence[EngineClient]
    ) -> None:
        self._config = config
        self._store = store
        self._run_id = run_id
        self._copy = HostCopy(staging)
        self._updaters = [EngineUpdater(engine) for engine in engines]
        self._statuses: dict[str, EngineStatus] = {}

    async def catch_up(self) -> list[EngineStatus]:
        """Stage whatever is new while the engines serve, then update them. Returns the statuses that changed."""
        before = dict(self._statuses)
        try:
            await anyio.to_thread.run_sync(self._stage)
            fault = None
        except (RunError, OSError) as error:
            fault = one_line(error)
        async with anyio.create_task_group() as updates:
            for updater in self._updaters if self._copy.manifest or fault else ():
                updates.start_soon(self._update, updater, fault)
        self._copy.discard_patches()
        return [status for url, status in self._statuses.items() if status is not before.get(url)]

    def problem(self) -> str | None:
        """Why no engine is current, if none is."""
        errors = [status.error for status in self._statuses.values()]
        return errors[0] if errors and all(errors) else None

    def _stage(self) -> None:
        if (target := latest_version(self._store, self._copy.version)) is None:
            return
        fetch, current = fetch_from(self._store), self._copy.version
        for place, manifest in enumerate(path_to(self._store, target, current)):
            if place == 0 and current != manifest.version - 1:
                self._copy.load_snapshot(manifest, fetch)
            else:
                self._copy.stage_delta(manifest, fetch)

    async def _update(self, updater: EngineUpdater, fault: str | None) -> None:
        url, manifest, update = updater.engine.url, self._copy.manifest, None
        last = self._statuses.get(url)
        checksum = last.checksum if last else None
        if manifest:
            audit = manifest.version % self._config.controller.audit_every == 0 or manifest.step >= self._config.steps
            try:
                update, checksum = await updater.catch_up(self._copy, audit=audit), manifest.checksum
            except (EngineUnavailable, EngineRefused) as error:
                fault, checksum = str(error), None
        if update or last is None or (last.version, last.error) != (updater.version, fault):
            self._statuses[url] = EngineStatus(
                run_id=self._run_id,
                cluster=self._config.controller.cluster,
                engine=url,
                version=updater.version,
                checksum=checksum,
                error=fault,
                **(update._asdict() if update else {}),
            )
