"""Invariants 1, 2 and 4, from the engine's routes to the trainer's log-probs."""

import anyio
import pytest

from swe_events.engines.pool import open_engine_pool
from swe_events.events import Sampling, wire
from swe_events.models.hub import fetch_model
from swe_events.rl.estimates import wilson_interval
from swe_events.rollout.agents.factory import agent_with_own_engine
from swe_events.rollout.agents.single_turn import SingleTurnAgent
from swe_events.rollout.grading.rewards import open_grader
from swe_events.runs.child_process import free_ports
from swe_events.tasks.builtin.functions import builtin_tasks
from swe_events.trainer.episode import tokens_by_version
from swe_events.trainer.learner import Learner
from swe_events.trainer.packing import pack
from tests.builders import STEP_SETTINGS, assignment
from tests.harness import join, served_engine
from tests.hub import GPT2, default_model
from tests.learning import ALONE, load_learner, load_sharded_policy, log_ratios
from tests.mixtures import RAMBLE
from tests.tiny import WORDS

pytestmark = pytest.mark.anyio

SETTINGS = [(0.7, 0.9), (0.7, 1), (1, 0.9), (1, 1), (0.6, 0.8)]


async def sample(agent, task, size, **settings):
    sampling = Sampling(**{"temperature": 1, "top_p": 1, "top_k": 1024, "max_new_tokens": 12, "seed": 0} | settings)
    events = await agent.attempt(assignment(0, task=task, size=size, sampling=sampling))
    return join([wire.decode(event.topic, wire.encode(event)) for event in events])


async def test_trainer_sees_the_sampled_ids_even_where_the_tokenizer_would_merge_them(make_config, other_model):
    async with agent_with_own_engine(make_config(), other_model, 0) as agent:
        episodes = await sample(agent, RAMBLE, 64, temperature=5, max_new_tokens=60)
    pair = (WORDS.index(" f"), WORDS.index("g"))
    [episode, *_] = [
        each for each in episodes if pair in zip(each.sampled_tokens(), each.sampled_tokens()[1:], strict=False)
    ]
    assert agent.single_turn.engine_pool.tokenizer.encode(
        agent.single_turn.engine_pool.tokenizer.decode(list(pair))
    ) == [WORDS.index(" fg")]
    tree, sampled, _ = pack([episode], [1], 512)
    assert sampled.ids.tolist() == episode.sampled_tokens()
    expected = agent.single_turn.engine_pool.tokenizer.prompt_ids(RAMBLE) + episode.sampled_tokens()
    assert tree.tokens(tree.chunks[0]).tolist() == expected[:-1]


@pytest.mark.parametrize("name", ["tiny", "GPT-2", "SmolLM2"])
async def test_engine_and_trainer_agree_at_zero_staleness(make_config, other_model, name):
    hard = next(task for task in builtin_tasks() if task.id.startswith("spread/"))
    folder = {"tiny": lambda: other_model, "GPT-2": lambda: fetch_model(GPT2), "SmolLM2": default_model}[name]()
    task = RAMBLE if name == "tiny" else hard
    learner = Learner(load_sharded_policy(folder, ALONE, "model.dtype=float32"))
    async with agent_with_own_engine(make_config(), folder, 0) as agent:
        for temperature, top_p in SETTINGS:
            episodes = await sample(agent, task, 6, temperature=temperature, top_p=top_p)
            gap = log_ratios(learner, episodes).abs().max().item()
            print(f"temperature {temperature}, top-p {top_p}: largest gap {gap:.1e}")
            assert gap < 1e-4
            assert min(min(each.trajectory.segments[0].log_probs) for each in episodes) < -0.5


async def test_empty_and_cut_off_completions_are_scored_and_trained(make_config, other_model):
    async with agent_with_own_engine(make_config(), other_model, 0) as agent:
        episodes = await sample(agent, assignment(0).task, 64, temperature=5, max_new_tokens=2)
    assert any(each.trajectory.completion == "" for each in episodes)
    assert {each.trajectory.reward for each in episodes if each.trajectory.finish_reason == "length"} == {0}
    assert all(each.trajectory.failure is None for each in episodes)
    metrics, _ = load_learner(other_model).step(episodes, STEP_SETTINGS, {0: 0})
    assert metrics.max_log_ratio < 1e-4


async def test_prompt_beyond_the_context_is_a_failure_and_no_reward(make_config, other_model):
    task = RAMBLE.model_copy(update={"prompt": "#" + "a" * 3000 + "\nx = 1"})
    async with agent_with_own_engine(make_config(), other_model, 0) as agent:
        trajectories = await agent.attempt(assignment(0, task=task))
    assert [(each.reward, each.failure.reason) for each in trajectories] == [(None, "engine_refused")] * 2


async def test_episode_is_sampled_again_when_its_engine_goes_away(make_config, tiny_model):
    config, events = make_config(f"engine.port={free_ports(1)[0]}"), []
    async with (
        open_grader(config) as grader,
        open_engine_pool(config, tiny_model) as engine_pool,
        anyio.create_task_group() as tasks,
    ):

        async def rollout():
            events.extend(await SingleTurnAgent(engine_pool, grader).attempt(assignment(0)))

        async with served_engine(config, tiny_model, "0") as (first, _):
            await first.pause()
            tasks.start_soon(rollout)
            await anyio.sleep(0.5)
        async with served_engine(config, tiny_model, "1"):
            while not events:
                await anyio.sleep(0.05)
    assert [(each.trajectory.failure, tokens_by_version(each.trajectory)[0][0]) for each in join(events)] == [
        (None, 1)
    ] * 2


def test_interval_matches_the_published_wilson_example():
    # Newcombe (1998), 81 of 263.
    assert wilson_interval(81 / 263, 263) == pytest.approx((0.2553, 0.3662), abs=1e-4)
