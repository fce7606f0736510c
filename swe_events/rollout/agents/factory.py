"""Build the agent that a config asks for, connected to a run's engines or to an in-process engine.

A harness is an external agent program, which calls the model through our proxy. A launcher is a user's program that
claims episodes from the proxy and runs a harness for each, on any machine.
"""

import random
import secrets
import tempfile
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

import anyio
import anyio.to_thread
import httpx
import structlog

from swe_events.config import Config
from swe_events.config.agent_settings import Harness
from swe_events.engines.pool import EnginePool, open_engine_pool
from swe_events.events import Sampling
from swe_events.events.task import Task
from swe_events.models.tokenizer import import_tokenizers_without_torch
from swe_events.rollout.agents.agent import Agent, Rollout
from swe_events.rollout.agents.harness import HarnessAgent, Program
from swe_events.rollout.agents.kv_budget import KvBudget
from swe_events.rollout.agents.multi_turn import MultiTurnAgent
from swe_events.rollout.agents.remote import EpisodeQueue, RemoteAgent
from swe_events.rollout.agents.served_single_turn import ServedSingleTurnAgent
from swe_events.rollout.agents.shell import ShellAgent
from swe_events.rollout.agents.single_turn import SingleTurnAgent
from swe_events.rollout.grading.rewards import Grader, open_grader
from swe_events.rollout.proxy.served_model import ServedModel, open_served_model
from swe_events.rollout.proxy.server import open_proxy
from swe_events.store import Store
from swe_events.store.keys import manifest_key
from swe_events.weights.chain import write_companion_files

log = structlog.get_logger(__name__)


@dataclass(frozen=True)
class MixedAgent(Agent):
    """Gives each group to one of its task set's harnesses, by their weights, so that its episodes can be compared."""

    single_turn: Agent
    weights_by_set: dict[str | None, list[tuple[MultiTurnAgent, float]]]
    """A task whose set is not listed gets the agents of the first."""

    def for_task(self, task: Task, label: object) -> Agent:
        """The built-in agent takes a task without a repository in a single turn."""
        weighted = self.weights_by_set.get(task.task_set) or next(iter(self.weights_by_set.values()))
        [(agent, _)] = random.Random(f"harness/{label}").choices(weighted, [weight for _, weight in weighted])
        return self.single_turn if isinstance(agent, ShellAgent) and not task.repository else agent

    async def rollout(self, task: Task, samplings: Sequence[Sampling], min_version: int) -> list[Rollout]:
        return await self.for_task(task, task.id).rollout(task, samplings, min_version)


@asynccontextmanager
async def open_agent(config: Config, model: EnginePool | ServedModel, grader: Grader) -> AsyncIterator[Agent]:
    """An agent that runs the config's harnesses through a local proxy. One without a command is the built-in agent."""
    budget = KvBudget(config.rollout.kv_cache_tokens)
    slots = anyio.Semaphore(config.agent.max_programs)

    def agent_for(harness: Harness, set_config: Config) -> MultiTurnAgent:
        name = harness.name or None
        if not (proxy and harness.command):
            return ShellAgent(model, grader, set_config, kv_budget=budget, name=name)
        program = Program.of(harness, config.tasks.import_path)
        return HarnessAgent(model, grader, set_config, harness, program, proxy, slots, kv_budget=budget, name=name)

    async with open_proxy("127.0.0.1") if config.programs() else nullcontext() as proxy:
        weights_by_set = {
            name: [(agent_for(harness, set_config), harness.weight) for harness in set_config.agent.mix()]
            for name, set_config in config.by_set().items()
        }
        if isinstance(model, ServedModel):
            yield MixedAgent(ServedSingleTurnAgent(model, grader, config.agent.thinking), weights_by_set)
        else:
            yield MixedAgent(SingleTurnAgent(model, grader), weights_by_set)


async def wait_for_first_version(store: Store) -> None:
    """Poll the store until weight version 0 is published."""
    log.info("waiting for version 0")
    while await anyio.to_thread.run_sync(store.size, manifest_key(0)) is None:
        await anyio.sleep(0.25)


@asynccontextmanager
async def agent_for_run(config: Config, store: Store) -> AsyncIterator[Agent]:
    """A rollout worker's agent, which samples from the run's engines."""
    async with (
        open_grader(config) as grader,
        _engine_pool_of_run(config, store) as engine_pool,
        open_agent(config, engine_pool, grader) as agent,
    ):
        yield agent


@asynccontextmanager
async def agent_for_launchers(config: Config, store: Store, key: str) -> AsyncIterator[Agent]:
    """The `proxy` service's agent, whose episodes are claimed over HTTP by launchers that present `key`."""
    episode_queue = EpisodeQueue(key)
    async with (
        open_grader(config) as grader,
        open_proxy(config.proxy.host, config.proxy.port, episode_queue.routes()) as proxy,
        _engine_pool_of_run(config, store) as engine_pool,
    ):
        budget = KvBudget(config.rollout.kv_cache_tokens)
        yield RemoteAgent(engine_pool, grader, config, proxy, episode_queue, kv_budget=budget)


@asynccontextmanager
async def agent_with_own_engine(config: Config, folder: Path, version: int) -> AsyncIterator[Agent]:
    """An agent whose engine serves the model in `folder` from inside this process, without opening a port."""
    async with open_grader(config) as grader:
        from swe_events.engines.local.app import engine_app

        with engine_app(config, folder, secrets.token_hex(), str(version)) as app:
            async with (
                open_engine_pool(config, folder, httpx.ASGITransport(app)) as engine_pool,
                open_agent(config, engine_pool, grader) as agent,
            ):
                yield agent


@asynccontextmanager
async def agent_at_address(config: Config, url: str, model_name: str | None) -> AsyncIterator[Agent]:
    """An agent that samples from an OpenAI-compatible server. Its episodes have no tokens to train on."""
    async with (
        open_grader(config) as grader,
        open_served_model(url, model_name, config) as model,
        open_agent(config, model, grader) as agent,
    ):
        yield agent


@asynccontextmanager
async def _engine_pool_of_run(config: Config, store: Store) -> AsyncIterator[EnginePool]:
    """Connect to the run's engines, once weight version 0 is published.

    The tokenizer comes from that version, so it matches the trainer's, and a worker needs no model hub.
    """
    # Avoid importing torch, unless a user's reward function might need it.
    if not any(tasks.reward for tasks in config.tasks.each_set()):
        await anyio.to_thread.run_sync(import_tokenizers_without_torch)
    await wait_for_first_version(store)
    with tempfile.TemporaryDirectory(prefix="swe-events-tokenizer-") as folder:
        await anyio.to_thread.run_sync(write_companion_files, store, Path(folder))
        async with open_engine_pool(config, Path(folder)) as engine_pool:
            yield engine_pool
