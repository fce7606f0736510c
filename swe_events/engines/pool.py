"""A rollout worker's pool of engines: health checks, load balancing and failover.

A request goes to the least busy engine whose weights are recent enough, and resumes on another if that one fails.

A version is a numbered set of weights that the trainer published, and the controller is the service that loads each one
into the engines.
"""

import time
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from random import shuffle

import anyio
import anyio.to_thread
import httpx
import structlog

from swe_events.config import Config
from swe_events.config.settings import EngineConfig
from swe_events.engines.backends import sampler_for, sampler_urls
from swe_events.engines.client import EngineClient
from swe_events.engines.discovery import Discovery
from swe_events.engines.errors import ContextOverflow, EngineRefused, EngineUnavailable, UnpublishedWeights
from swe_events.engines.generation import UNFINISHED, Generation, GenerationRequest, PartialRollout
from swe_events.engines.http import ManyConnections, cluster_client
from swe_events.engines.interface import Sampler
from swe_events.errors import RunError
from swe_events.events import Sampling
from swe_events.models.experts import ExpertShape, expert_shape
from swe_events.models.hub import read_config
from swe_events.models.tokenizer import Tokenizer
from swe_events.retry import Retry
from swe_events.service.activity import counted

log = structlog.get_logger(__name__)

_PROBE_INTERVAL_S = 1


class Replica:
    """One engine in the pool, with its health, its weight version and this worker's load on it."""

    def __init__(self, engine: Sampler, config: EngineConfig, top_k: int, experts: ExpertShape | None) -> None:
        self.engine = engine
        self.is_listed = True
        """Whether service discovery still lists the engine."""
        self.load = 0
        """How many sequences this worker has in flight on the engine. Other workers' sequences are not counted."""
        self._config = config
        self._top_k = top_k
        self._experts = experts
        self._version: int | None = None
        self._error: str | None = f"engine {engine.url} has not answered yet"
        """Why the engine cannot be used, or None while it is healthy."""
        self._calls: set[anyio.CancelScope] = set()
        self._probe_requested = anyio.Event()
        self._last_unpaused = time.monotonic()

    def serves(self, min_version: int) -> bool:
        """Whether the engine is listed, healthy, and on `min_version` or later."""
        return self.is_listed and not self._error and self._version is not None and self._version >= min_version

    def describe(self) -> str:
        """The engine's error or version, for an error message."""
        return self._error or f"engine {self.engine.url} serves version {self._version}"

    def request_probe(self) -> None:
        """Make `watch` probe the engine now, without waiting for the interval."""
        self._probe_requested.set()

    async def watch(self) -> None:
        """Probe the engine's version and health until it is unlisted and has no requests in flight.

        A new or failed engine must sample a test token before it is used.
        """
        while self.is_listed or self.load:
            self._probe_requested = anyio.Event()
            try:
                self._version = await self.engine.version(self._config.probe_timeout_s)
                await self._check_pause()
                if self._error:
                    with anyio.fail_after(self._config.probe_timeout_s * 3):
                        await self._check_replies()
                    self._error = None
            except TimeoutError:
                self._error = f"engine {self.engine.url} answers, but samples nothing"
            except EngineUnavailable as error:
                self._error = str(error)
                for call in self._calls:  # Cancel the calls in flight, which a frozen engine would never answer.
                    call.cancel()
            with anyio.move_on_after(_PROBE_INTERVAL_S):
                await self._probe_requested.wait()

    @contextmanager
    def track_inflight(self, sequences: int) -> Iterator[None]:
        """Count the sequences as load during the block, and mark the engine as failed on `EngineUnavailable`.

        If a probe fails meanwhile, the block is cancelled and raises `EngineUnavailable`.
        """
        self.load += sequences
        try:
            with anyio.CancelScope() as call:
                self._calls.add(call)
                yield
            if call.cancelled_caught:
                raise EngineUnavailable(self._error)
        except EngineUnavailable as error:
            self._error = str(error)
            raise
        finally:
            self.load -= sequences
            self._calls.discard(call)

    async def current_version(self) -> int:
        """The engine's weight version: queried now if that is cheap, and otherwise from the last probe."""
        timeout_s = self._config.probe_timeout_s
        if self.engine.has_cheap_version_check:
            version = await self.engine.version(timeout_s)
        else:
            version = self._version
        if version is None:
            raise UnpublishedWeights(f"engine {self.engine.url} has lost its weights")
        return version

    async def generate(
        self, requests: Sequence[GenerationRequest], stop: list[str], cache_version: int, min_version: int
    ) -> list[Generation]:
        """Sample the requests. A generation with a token from before `min_version` comes back empty and unfinished.

        `cache_version` is part of the prefix cache's key, so that no KV from older weights is reused.
        """
        with self.track_inflight(len(requests)):
            generations = await self.engine.generate(requests, stop, cache_version, self._experts)
        # Discard stale generations: an engine that restarted may serve an older version than the last probe found.
        accepted = []
        for generation in generations:
            is_fresh = all(span.version >= min_version for span in generation.versions)
            accepted.append(generation if is_fresh else Generation.empty())
        return accepted

    async def _check_pause(self) -> None:
        """Raise if the engine has been paused for longer than `engine.max_pause_s`.

        A failed checksum audit or a dead controller leaves an engine paused, though it still answers probes.
        """
        config = self._config
        if time.monotonic() - self._last_unpaused < min(_PROBE_INTERVAL_S, config.max_pause_s) / 2:
            return
        if not await self.engine.is_paused(config.probe_timeout_s):
            self._last_unpaused = time.monotonic()
        elif time.monotonic() - self._last_unpaused > config.max_pause_s:
            raise EngineUnavailable(f"engine {self.engine.url} has been paused for over {config.max_pause_s:g} s")

    async def _check_replies(self) -> None:
        """Sample a test token. If the reply lacks what training needs, raise a `RunError` naming the flag to set."""
        sampling = Sampling(temperature=1, top_p=0.5, top_k=self._top_k, max_new_tokens=1, seed=0)
        try:
            with suppress(UnpublishedWeights):
                await self.engine.generate([GenerationRequest([0], sampling)], [], self._version or 0, self._experts)
        except EngineRefused as error:
            raise RunError(
                f"engine {self.engine.url} refuses our sampling settings ({error}); "
                "its --sampling-mask-max-tokens must be at least sampling.top_k"
            ) from error


@dataclass
class SessionAffinity:
    """Pins related calls, such as an episode's turns, to one replica and its prefix cache while it is usable."""

    replica: Replica | None = None
    version: int = 0
    """The replica's weight version when it was chosen. It is part of the prefix cache's key for these calls."""
    url: str | None = None
    """The address of the engine that was last used, perhaps by another worker. It is preferred when choosing."""


class EnginePool:
    """Samples completions from a changing set of engines, with load balancing and failover."""

    def __init__(self, config: EngineConfig, tokenizer: Tokenizer, discovery: Discovery[Replica]) -> None:
        self.tokenizer = tokenizer
        self._config = config
        self._discovery = discovery
        self._replicas: list[Replica] = []
        self._selection_lock = anyio.Lock()

    async def generate(
        self,
        prompt: list[int],
        samplings: Sequence[Sampling],
        stop: list[str],
        min_version: int,
        affinity: SessionAffinity | None = None,
        routed_inputs: int = 0,
    ) -> list[Generation]:
        """Sample one completion of the prompt for each of `samplings`, from weights of `min_version` or later.

        They all go to one engine, so that it computes the prompt once. MoE expert choices are not returned for the
        first `routed_inputs` tokens, because an earlier turn already recorded those choices.
        """
        if not prompt or not 0 <= min(prompt) <= max(prompt) < self.tokenizer.vocab_size:  # SGLang would crash.
            raise EngineRefused("the prompt is empty, or has a token outside the model's vocabulary")
        ends = list(self.tokenizer.end_tokens)
        slice_tokens = self._config.slice_tokens
        rollouts = [
            PartialRollout(prompt, sampling, stop, self.tokenizer.decode, slice_tokens, routed_inputs, ends)
            for sampling in samplings
        ]
        affinity = affinity or SessionAffinity()

        def unpin(error: EngineUnavailable) -> None:
            affinity.replica = None
            affinity.url = None
            log.warning("resuming elsewhere", reason=str(error))

        timeout_s = self._config.timeout_s
        retry = Retry(EngineUnavailable, timeout_s=timeout_s, on_retry=unpin)
        while not all(rollout.is_finished for rollout in rollouts):
            try:
                with counted("in_engines", len(rollouts)):
                    await retry.call_async(lambda: self._sample_slice(rollouts, stop, min_version, affinity))
            except EngineUnavailable as error:
                raise RunError(f"{error}, for {timeout_s:g} s; check the engine's log") from error
        return [rollout.so_far for rollout in rollouts]

    async def watch(self) -> None:
        """Keep the list of replicas up to date, and run each one's health checks. Runs until cancelled."""
        async with anyio.create_task_group() as watchers:
            while True:
                listed = await self._discovery.clients()
                for replica in set(listed).symmetric_difference(self._replicas):
                    replica.is_listed = replica in listed
                    log.info("engine joined" if replica.is_listed else "engine left", engine=replica.engine.url)
                    if replica.is_listed:
                        watchers.start_soon(replica.watch)
                self._replicas = listed
                await anyio.sleep(0.5)

    async def _sample_slice(
        self, rollouts: list[PartialRollout], stop: list[str], min_version: int, affinity: SessionAffinity
    ) -> None:
        """Send one request, of at most `engine.slice_tokens` new tokens, for each unfinished rollout.

        They go to the pinned replica if it is usable, and otherwise to the least busy one, which is then pinned.
        """
        rollouts = [rollout for rollout in rollouts if not rollout.is_finished]
        replica = affinity.replica
        version = affinity.version
        if not (replica and replica.serves(min_version)):
            replica = await self._least_busy(min_version, affinity.url)
            with replica.track_inflight(len(rollouts)):
                version = await replica.current_version()
            affinity.replica = replica
            affinity.version = version
            affinity.url = replica.engine.url
        try:
            requests = [rollout.next_request() for rollout in rollouts]
            generations = await replica.generate(requests, stop, version, min_version)
        except ContextOverflow:
            # On context overflow, retry with fewer tokens: only the engine knows its limit. Dropping the episode would
            # leave an over-long answer unscored, and so unpenalised.
            longest = max(rollouts, key=PartialRollout.next_total_tokens)
            if longest.shrink_slice():
                return
            raise
        for rollout, generation in zip(rollouts, generations, strict=True):
            rollout.extend(generation)
        if all(generation.finish_reason == UNFINISHED and not generation.token_ids for generation in generations):
            raise EngineUnavailable(f"engine {replica.engine.url} aborted our requests")

    async def _least_busy(self, min_version: int, preferred_url: str | None) -> Replica:
        """Wait until a replica serves `min_version` or later, and return the preferred one, or the least loaded."""
        async with self._selection_lock:  # The lock is fair, so callers get a replica in the order they arrived.
            started = time.monotonic()
            while not (fresh := [replica for replica in self._replicas if replica.serves(min_version)]):
                waited = time.monotonic() - started
                if waited > self._config.timeout_s:
                    states = "; ".join(replica.describe() for replica in self._replicas[:3]) or "none was found"
                    raise RunError(
                        f"no engine served version {min_version} or later within {self._config.timeout_s:g} s "
                        f"({states}); check that the engine and its controller are running"
                    )
                for replica in self._replicas:
                    replica.request_probe()
                await anyio.sleep(min(1, 0.03 + waited / 20))
            shuffle(fresh)  # Break ties at random, or every worker would start with the same engine.
            return min(fresh, key=lambda replica: (replica.engine.url != preferred_url, replica.load))


@asynccontextmanager
async def open_engine_pool(
    config: Config, model_folder: Path, transport: httpx.AsyncBaseTransport | None = None
) -> AsyncIterator[EnginePool]:
    """Open a pool of the configured engines, with discovery and health checks running in the background.

    `model_folder` needs only the model's config and tokenizer. With a `transport`, the pool has one engine, reached
    through that transport.
    """
    load_tokenizer = partial(Tokenizer, model_folder, trust_remote_code=config.model.trust_remote_code)
    tokenizer = await anyio.to_thread.run_sync(load_tokenizer)
    experts = expert_shape(read_config(model_folder))
    async with (
        cluster_client(config.engine.timeout_s, admin=False, transport=transport or ManyConnections()) as http,
        anyio.create_task_group() as background,
    ):

        def connect(url: str) -> Replica:
            sampler = EngineClient(url, http) if transport else sampler_for(url, http, config.engine)
            return Replica(sampler, config.engine, config.sampling.top_k, experts)

        urls = ["http://engine"] if transport else sampler_urls(config.engine)
        pool = EnginePool(config.engine, tokenizer, Discovery(urls, connect))
        background.start_soon(pool.watch)
        yield pool
        background.cancel_scope.cancel()
