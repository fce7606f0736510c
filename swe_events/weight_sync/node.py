"""A node: it stages weight versions on one machine, and has that machine's engines apply them.

Shards, the stored objects of weight data, arrive in the shard cache in pieces (byte ranges). Staging applies them to
the host copy, a model folder on this machine from which the engines are then updated.
"""

import tempfile
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Protocol

import anyio
import anyio.to_thread
import httpx
from pydantic import BaseModel

from swe_events.config import Config
from swe_events.engines.backends import updater_for
from swe_events.engines.client import RankChecksums, ServerInfo
from swe_events.engines.discovery import Discovery
from swe_events.engines.errors import EngineRefused, EngineUnavailable
from swe_events.engines.http import cluster_client
from swe_events.engines.interface import StagedModel
from swe_events.engines.sglang.audit import Findings
from swe_events.engines.sglang.machines import Follower, OwnRanks
from swe_events.store import Store
from swe_events.weight_sync.engine_sync import EngineSync
from swe_events.weight_sync.host_copy import HostCopy
from swe_events.weight_sync.pieces import Piece, ShardCache
from swe_events.weights.chain import ChainHop

_PATCHES_KEPT_BY_FOLLOWERS = 4
"""The node that drives their engine may ask for them late, or be a few versions behind."""


class NodeLost(Exception):
    """Raised when a node does not answer, or fails for any reason other than bad weights."""


class EngineReport(BaseModel):
    """One engine's status after an attempt to update it: the version that it serves, or the error."""

    engine: str
    version: int | None = None
    checksum: str | None = None
    audited: bool = False
    """Whether the engine's own weight checksums were verified after this update."""
    pause_s: float | None = None
    """How long generation was paused. Set only if the engine was updated just now."""
    error: str | None = None


class Node(Protocol):
    """A node, as the controller (the service that directs weight updates) calls it: directly or over HTTP.

    Methods raise `RunError` for bad weights.
    """

    url: str

    async def version(self) -> int | None:
        """The version that is staged, or None if there is none."""

    async def needed_keys(self, hop: ChainHop) -> list[str]:
        """The keys of those of a hop's stored objects that this node needs."""

    async def download(self, piece: Piece) -> None:
        """Read a piece from the store into the shard cache."""

    async def copy_from(self, peer: str, piece: Piece) -> bool:
        """Read a piece from the node at URL `peer` into the shard cache. Returns False if the peer did not deliver."""

    async def stage(self, hop: ChainHop) -> None:
        """Verify the cached shards, and apply one snapshot or delta to the host copy. Engines go on serving."""

    async def apply(self, audit: bool) -> list[EngineReport]:
        """Update each engine to the staged version. `audit` also verifies the updated engines' weight checksums."""


class LocalNode:
    """A `Node` in this process, with its shard cache and host copy in the folder `staging`. Also a `Follower`."""

    url = "local"

    def __init__(
        self, config: Config, store: Store, staging: Path, engines: Discovery[EngineSync], peers: httpx.AsyncClient
    ) -> None:
        node = config.node
        self._store = store
        self._peers = peers
        self.shard_cache = ShardCache(staging / "shards")
        self._copy = HostCopy(staging, (node.machine, len(node.machines)) if node.own_experts_only else (0, 1))
        self._is_follower = node.machine > 0
        self._own_ranks = OwnRanks(config.controller.audit_skip)
        self._engines = engines
        self._known: set[str] = set()
        # Serialise access to the host copy: after a controller restarts, its earlier request may still be running.
        self._busy = anyio.Lock()

    async def version(self) -> int | None:
        async with self._busy:
            return self._copy.version

    async def needed_keys(self, hop: ChainHop) -> list[str]:
        async with self._busy:
            return [blob.key for blob in self._copy.needed_blobs(hop)]

    async def download(self, piece: Piece) -> None:
        data = await anyio.to_thread.run_sync(
            self._store.get, piece.key, piece.start, piece.start + piece.size, abandon_on_cancel=True
        )
        await anyio.to_thread.run_sync(self.shard_cache.put, piece, data)

    async def copy_from(self, peer: str, piece: Piece) -> bool:
        try:
            response = await self._peers.get(f"{peer}/piece", params=piece.model_dump())
            response.raise_for_status()
        except httpx.HTTPError:
            return False
        if len(response.content) != piece.size:
            return False
        await anyio.to_thread.run_sync(self.shard_cache.put, piece, response.content)
        return True

    async def stage(self, hop: ChainHop) -> None:
        advance = self._copy.load_snapshot if hop.as_snapshot else self._copy.stage_delta
        async with self._busy:
            try:
                await anyio.to_thread.run_sync(advance, hop.manifest, self.shard_cache.fetch)
            finally:
                self.shard_cache.clear()

    async def apply(self, audit: bool) -> list[EngineReport]:
        """Update all the engines concurrently. An engine that discovery no longer lists is reported as an error."""
        if self._is_follower:
            async with self._busy:
                self._copy.keep_last_patches(_PATCHES_KEPT_BY_FOLLOWERS)
            return []
        reports = {sync: EngineReport(engine=sync.engine.url) for sync in await self._engines.clients()}
        listed = {report.engine for report in reports.values()}
        gone = [EngineReport(engine=url, error=f"engine {url} is no longer listed") for url in self._known - listed]
        self._known = listed

        async def update(sync: EngineSync, report: EngineReport) -> None:
            assert self._copy.manifest
            try:
                result = await sync.catch_up(self._copy, audit=audit)
                if result:
                    report.pause_s = result.pause_s
                    report.audited = result.audited
                report.version = sync.version
                report.checksum = self._copy.manifest.checksum
            except (EngineUnavailable, EngineRefused) as error:
                report.error = str(error)

        async with self._busy:
            if self._copy.manifest is None:
                raise NodeLost("no version is staged")
            async with anyio.create_task_group() as updates:
                for sync, report in reports.items():
                    updates.start_soon(update, sync, report)
            self._copy.discard_patches()
        return [*gone, *reports.values()]

    async def folder(self, version: int) -> Path:
        async with self._staged(version) as model:
            return model.folder

    async def audit_ranks(self, version: int, ranks: list[RankChecksums], server_info: ServerInfo) -> Findings:
        async with self._staged(version) as model:
            return await anyio.to_thread.run_sync(self._own_ranks.audit, model, ranks, server_info)

    async def write_rank_patches(self, base: int, version: int) -> list[Path] | None:
        async with self._staged(version):
            patches = self._copy.patches_from(base)
            return await anyio.to_thread.run_sync(self._own_ranks.write_patches, patches) if patches else None

    @asynccontextmanager
    async def _staged(self, version: int) -> AsyncIterator[StagedModel]:
        """Hold the host copy for the node that drives the engine, which expects it to be at `version`."""
        async with self._busy:
            if self._copy.version != version:
                raise NodeLost(f"it has staged version {self._copy.version}, not {version}")
            yield self._copy.model


@asynccontextmanager
async def open_local_node(
    config: Config, store: Store, connect_follower: Callable[[str, httpx.AsyncClient], Follower] | None = None
) -> AsyncIterator[LocalNode]:
    """Open a node for the configured engines, with a temporary staging folder that is removed on exit."""
    if parent := config.node.staging_dir:
        parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="swe-events-staging-", dir=parent) as staging:
        async with (
            cluster_client(config.engine.timeout_s, admin=True) as http,
            cluster_client(config.controller.node_timeout_s / 2, admin=True) as peers,
        ):
            followers = [connect_follower(url, peers) for url in config.node.machines[1:]] if connect_follower else []

            def connect(url: str) -> EngineSync:
                return EngineSync(updater_for(url, http, config.engine, config.controller, followers))

            engines = Discovery(config.engine.addresses, connect)
            yield LocalNode(config, store, Path(staging).absolute(), engines, peers)
