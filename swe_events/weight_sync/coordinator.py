"""The weight controller's logic: bringing a cluster's nodes to the store's newest version.

A node delivers weights to one machine's engines. It first stages a version (builds and verifies it in a local folder
while the engines go on serving), and then applies it (updates the engines).

Nodes at the same version advance together, as a cohort. A node that is new or lagging forms its own cohort, so it never
holds up the rest.
"""

import math
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from operator import methodcaller

import anyio
import anyio.to_thread
import structlog
from anyio.abc import TaskGroup

from swe_events.config import Config
from swe_events.errors import RunError, one_line
from swe_events.store import Store
from swe_events.weight_sync.broadcast import broadcast
from swe_events.weight_sync.node import EngineReport, Node, NodeLost
from swe_events.weights.chain import ChainHop, latest_version, path_to
from swe_events.weights.damage import is_damage
from swe_events.weights.manifest import Blob, Manifest

log = structlog.get_logger(__name__)

NodeErrors = dict[Node, Exception]
_RECHECK_S = 20


class Coordinator:
    """Has nodes download, stage and apply new versions, in background `tasks`.

    It calls `report` whenever an engine is updated or its status changes, and `report_damage` every so often while
    what the store holds keeps a node from the newest version.
    """

    def __init__(
        self,
        config: Config,
        store: Store,
        tasks: TaskGroup,
        report: Callable[[EngineReport], None],
        report_damage: Callable[[str], None] = lambda _: None,
    ) -> None:
        self._report_damage = report_damage
        self._damage_reported_at = -math.inf
        self._met_damage: set[Node] = set()
        """Nodes whose last attempt failed on damaged weights. They skip to a later snapshot if there is one."""
        self._listed_at = time.monotonic()
        self._config = config
        self._store = store
        self._nodes: Sequence[Node] = []
        self._tasks = tasks
        self._report = report
        self._staged: dict[Node, int | None] = {}
        """The version that each node has staged. A node with no entry has not been asked yet, or was lost."""
        self._due: set[Node] = set()
        """Nodes that are waiting for a job."""
        self._busy: set[Node] = set()
        """Nodes that have a job running."""
        self._staging: set[Node] = set()
        """Nodes that are downloading or staging a version."""
        self._reports: defaultdict[Node, dict[str, EngineReport]] = defaultdict(dict)
        """The last report given to the `report` callback for each engine, by node and engine URL."""
        self._last_served = self._last_failed = time.monotonic()
        self._last_error = ""

    def wake(self, nodes: Sequence[Node]) -> None:
        """Set the cluster's current nodes, and start updating them in the background.

        A node that is busy is updated again when it finishes.
        """
        for node in self._reports.keys() - nodes - self._busy:
            self._mark_lost(node, NodeLost(f"node {node.url} is no longer listed"))
            del self._reports[node]
        self._nodes = nodes
        self._due = set(nodes)
        self._dispatch()

    def check_progress(self) -> None:
        """Raise if every update has failed for over `engine.timeout_s`, unless a node is still staging a version."""
        timeout_s = self._config.engine.timeout_s
        if self._last_failed - self._last_served > timeout_s and not self._staging:
            raise RunError(f"no engine has been current for {timeout_s:g} s: {self._last_error}")

    def _dispatch(self) -> None:
        """Group the nodes that are due and not busy by staged version, and start one job for each cohort."""
        ready = [node for node in self._nodes if node in self._due and node not in self._busy]
        cohorts = defaultdict(list)
        for node in ready:
            cohorts[self._staged.get(node, "unknown")].append(node)
        for version, cohort in cohorts.items():
            self._busy.update(cohort)
            self._due.difference_update(cohort)
            job = self._query_versions if version == "unknown" else self._advance
            self._tasks.start_soon(self._run_job, job, cohort)

    async def _run_job(self, job: Callable[[list[Node]], Awaitable[None]], cohort: list[Node]) -> None:
        await job(cohort)
        self._busy.difference_update(cohort)
        self._dispatch()

    async def _query_versions(self, cohort: list[Node]) -> None:
        """Ask each node which version it has staged, and make it due for an update."""

        async def query(node: Node) -> None:
            self._staged[node] = await node.version()
            self._due.add(node)

        errors = await _on_each(cohort, query)
        for node, error in errors.items():
            self._mark_lost(node, error)

    async def _advance(self, cohort: list[Node]) -> None:
        """Stage the newest version on a cohort's nodes, one snapshot or delta at a time, then update their engines."""
        current = self._staged[cohort[0]]
        errors: NodeErrors = {}
        reached = None

        def healthy() -> list[Node]:
            return [node for node in cohort if node not in errors]

        try:
            target = await anyio.to_thread.run_sync(self._newest_version, current, abandon_on_cancel=True)
            if target is None:
                self._last_served = time.monotonic()
                return
            plan = partial(self._plan, target, current, not self._met_damage.isdisjoint(cohort))
            hops = await anyio.to_thread.run_sync(plan, abandon_on_cancel=True)
            for hop in hops:
                self._staging.update(cohort)
                errors |= await _deliver(hop, healthy())
                errors |= await _on_each(healthy(), methodcaller("stage", hop))
                self._staged |= dict.fromkeys(healthy(), hop.manifest.version)
                reached = hop.manifest
        except (RunError, OSError) as error:
            errors = dict.fromkeys(cohort, error) | errors
        self._staging.difference_update(cohort)
        self._note_damage(cohort, errors)
        # A node that failed to stage a version, but still answers, updates its engines to the last one it did stage.
        answering = [node for node in cohort if not isinstance(errors.get(node), NodeLost)]
        lost = await _on_each(answering, partial(self._apply, self._is_audited(reached), errors))
        for node, cause in (lost | errors).items():
            if node in lost or node not in answering:
                self._mark_lost(node, cause)

    def _newest_version(self, current: int | None) -> int | None:
        """Look for the next manifests. Now and then list them all instead, as one that is lost would hide the rest."""
        if current is None or time.monotonic() - self._listed_at < _RECHECK_S:
            return latest_version(self._store, current)
        self._listed_at = time.monotonic()
        return max(current, latest_version(self._store) or 0)

    def _plan(self, target: int, current: int | None, avoids_deltas: bool) -> list[ChainHop]:
        if avoids_deltas and current is not None and target > current:
            from_snapshot = path_to(self._store, target)
            if from_snapshot[0].manifest.version > current:
                return from_snapshot
        return path_to(self._store, target, current)

    def _note_damage(self, cohort: list[Node], errors: NodeErrors) -> None:
        damaged = {node: error for node, error in errors.items() if is_damage(error)}
        # A download can be corrupt by chance, so only a second failure in a row is reported.
        again = [error for node, error in damaged.items() if node in self._met_damage]
        self._met_damage = self._met_damage.difference(cohort) | damaged.keys()
        if again and time.monotonic() - self._damage_reported_at > _RECHECK_S:
            self._damage_reported_at = time.monotonic()
            self._report_damage(one_line(again[0]))

    def _is_audited(self, manifest: Manifest | None) -> bool:
        """Whether to verify engines' weight checksums: every `controller.audit_every` versions, and the last."""
        every = self._config.controller.audit_every
        return manifest is not None and (manifest.version % every == 0 or manifest.step >= self._config.steps)

    async def _apply(self, audit: bool, errors: NodeErrors, node: Node) -> None:
        """Have a node update its engines, and publish their reports with any error from staging."""
        for report in await node.apply(audit):
            if report.version is not None:
                self._staged[node] = report.version
            report.error = report.error or (one_line(errors[node]) if node in errors else None)
            self._publish(node, report)

    def _mark_lost(self, node: Node, error: Exception) -> None:
        """Forget the node's staged version, and report an error for its engines, since what they serve is unknown."""
        self._staged.pop(node, None)
        self._last_failed = time.monotonic()
        self._last_error = one_line(error)
        log.warning("node lost", node=node.url, reason=self._last_error)
        for engine in list(self._reports[node]):
            self._publish(node, EngineReport(engine=engine, error=self._last_error))

    def _publish(self, node: Node, report: EngineReport) -> None:
        """Record a success or failure, and call the `report` callback if the engine was updated or changed status."""
        if report.error:
            self._last_failed = time.monotonic()
            self._last_error = report.error
        else:
            self._last_served = time.monotonic()
        last = self._reports[node].get(report.engine)
        if report.pause_s is not None or last is None or (last.version, last.error) != (report.version, report.error):
            self._reports[node][report.engine] = report
            self._report(report)


async def _deliver(hop: ChainHop, nodes: Sequence[Node]) -> NodeErrors:
    """Get each of a hop's stored objects to the nodes that need it. Returns each failed node's error."""
    needed: dict[Node, set[str]] = {}

    async def ask(node: Node) -> None:
        needed[node] = set(await node.needed_keys(hop))

    async def send(blobs: list[Blob], receivers: Sequence[Node]) -> None:
        errors.update(await broadcast(blobs, receivers))

    errors = await _on_each(nodes, ask)
    by_receivers = defaultdict(list)
    for blob in hop.blobs():
        by_receivers[tuple(node for node in nodes if blob.key in needed.get(node, ()))].append(blob)
    async with anyio.create_task_group() as tasks:
        for receivers, blobs in by_receivers.items():
            tasks.start_soon(send, blobs, receivers)
    return errors


async def _on_each(nodes: Sequence[Node], action: Callable[[Node], Awaitable[None]]) -> NodeErrors:
    """Run `action` on all the nodes concurrently, and return the error of each node where it failed."""
    errors: NodeErrors = {}

    async def attempt(node: Node) -> None:
        try:
            await action(node)
        except (NodeLost, RunError, OSError) as error:
            errors[node] = error

    async with anyio.create_task_group() as tasks:
        for node in nodes:
            tasks.start_soon(attempt, node)
    return errors
