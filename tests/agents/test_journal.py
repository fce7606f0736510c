"""An episode that goes on from its journal, with scripted replies and a real sandbox."""

import shutil

import anyio
import numpy as np
import pytest

from schemas.generate import ROOT
from swe_events.config import load_config
from swe_events.events.task import Task
from swe_events.models.tokenizer import Tokenizer
from swe_events.rollout.agents.kv_budget import KvBudget
from swe_events.rollout.agents.shell import ShellAgent
from swe_events.rollout.durable import EpisodeResult
from swe_events.rollout.proxy.chat import Chat, ChatMessage
from swe_events.rollout.proxy.journal import Journal, TurnRecord
from swe_events.rollout.proxy.template import ChatTemplate
from tests.builders import SAMPLING
from tests.scripted import ScriptedEnginePool, assert_trained_as_sampled, scripted_session
from tests.talker import bash_call, make_talker

pytestmark = [pytest.mark.anyio, pytest.mark.skipif(not shutil.which("bwrap"), reason="bubblewrap is not installed")]

TASK = Task(
    id="t", prompt="p", repository={"files": {"a": "a\n"}, "verifier": {"command": "true", "by_exit_code": True}}
)
LONG_REPLIES = SAMPLING.model_copy(update={"max_new_tokens": 200})


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return Tokenizer(make_talker(tmp_path_factory.mktemp("model"), [["x"]], context=100_000))


def journal_in(stored):
    async def append(record, _):
        stored.append(record.to_bytes())

    return Journal(append, [TurnRecord.from_bytes(data) for data in stored])


async def run(tokenizer, commands, stored, *settings):
    engine_pool = ScriptedEnginePool(tokenizer, ["".join(bash_call(command)) for command in commands], "Done.")
    agent = ShellAgent(engine_pool, None, load_config(None, ["engine.max_total_tokens=100000", *settings]))
    return await agent.episode(TASK, LONG_REPLIES, 0, journal_in(stored)), engine_pool


async def test_episode_goes_on_with_the_files_and_results_that_it_had_though_its_commands_are_random(tokenizer):
    noise = "echo $RANDOM$RANDOM | tee -a log; touch $RANDOM$RANDOM; rm -f a"
    commands = [
        "sleep 99 & echo kept > /tmp/note",
        noise,
        noise,
        "cat log /tmp/note; ls; cat /proc/*/comm | grep sleep",
    ]
    stored = []
    first, _ = await run(tokenizer, commands, stored)
    del stored[4:]
    second, engine_pool = await run(tokenizer, [], stored)
    assert len(engine_pool.log) == 1 and "kept" in second.turns[-1].inputs[0].content
    assert (second.turns, second.completion) == (first.turns, first.completion)
    assert [segment.token_ids for segment in second.segments] == [segment.token_ids for segment in first.segments]


async def test_compacted_episode_survives_two_takeovers_at_any_turn(tokenizer):
    settings = ["agent.context_tokens=1500", "agent.summary_tokens=20", "agent.max_turns=8"]

    async def go_on(stored):
        engine_pool = ScriptedEnginePool(tokenizer, otherwise="".join(bash_call("seq 30")))
        agent = ShellAgent(engine_pool, None, load_config(None, settings))
        return await agent.episode(TASK, LONG_REPLIES, 0, journal_in(stored)), len(engine_pool.log)

    whole, _ = await go_on(stored := [])
    assert len(whole.segments) > 1
    for kept in (count for count, turn in enumerate(whole.turns[:-1], 1) if turn.kind == "reply"):
        await go_on(again := stored[:kept])
        resumed, sampled = await go_on(again[: kept + 1] if whole.turns[kept].kind == "reply" else again[: kept + 2])
        assert sampled < len(whole.turns) - kept and resumed.turns == whole.turns
        assert [(each.token_ids, each.loss_mask) for each in resumed.segments] == [
            (each.token_ids, each.loss_mask) for each in whole.segments
        ]
        assert np.array_equal(resumed.experts.ids, whole.experts.ids)


async def test_harness_that_asks_something_else_is_sampled_anew_from_there(tokenizer):
    stored = []
    question = [ChatMessage("user", "a")]
    session, _ = scripted_session(ChatTemplate(tokenizer), ["One.", "Two."])
    session.journal = journal_in(stored)
    reply = (await session.reply(Chat(question))).message
    await session.reply(Chat([*question, reply, ChatMessage("user", "b")]))
    session, _ = scripted_session(ChatTemplate(tokenizer), ["Three."])
    session.journal = journal_in(stored)
    assert (await session.reply(Chat(question))).message == reply
    other = await session.reply(Chat([*question, reply, ChatMessage("user", "b"), ChatMessage("user", "c")]))
    assert [turn.content for turn in session.turns] == ["One.", other.message.content] == ["One.", "Three."]


@pytest.mark.parametrize("keeps_replies", [True, False], ids=["one-segment", "rewritten-history"])
async def test_record_holds_its_own_turn_and_does_not_grow_with_the_episode(tokenizer, keeps_replies):
    stored = []
    session, engine_pool = scripted_session(
        ChatTemplate(tokenizer), (), "engine.max_total_tokens=100000", otherwise="Ok"
    )
    session.journal = journal_in(stored)
    noise = np.random.default_rng(0)
    messages = []
    for _ in range(40):
        messages = [*messages, ChatMessage("user", noise.bytes(200).hex())]
        reply = (await session.reply(Chat(messages))).message
        messages = [*messages, reply if keeps_replies else ChatMessage("assistant", "Shortened")]
    assert len(assert_trained_as_sampled(session, engine_pool)) == (1 if keeps_replies else 40)
    assert len(stored[-1]) < 1.2 * len(stored[3])


def test_golden_journal_and_result_open():
    record = TurnRecord.from_bytes((ROOT / "schemas" / "examples" / "journal.zst").read_bytes())
    assert (record.reply.calls[0].arguments, record.files[0].content) == ({"command": "ls"}, b"b\n")
    masks, trajectory = EpisodeResult.events_in((ROOT / "schemas" / "examples" / "episode-result.zst").read_bytes())
    assert (trajectory.id, trajectory.masks_hash) == ("0-durable-0", masks.keep_sets.hash)


async def test_episodes_start_only_as_their_contexts_fit_in_the_kv_budget(tokenizer):
    budget = KvBudget(2500)
    running = []
    counts = []

    async def episode():
        session, _ = scripted_session(ChatTemplate(tokenizer), ["Ok"], "agent.context_tokens=1000")
        async with budget.admitting(session):
            running.append(session)
            counts.append(len(running))
            await session.reply(Chat([ChatMessage("user", "x" * 440)]))
            await anyio.sleep(0.1)
            running.remove(session)

    async with anyio.create_task_group() as episodes:
        for _ in range(12):
            episodes.start_soon(episode)
    # Two full contexts fit, and then five of the length that episodes turn out to have.
    assert counts[:2] == [1, 2] and max(counts) == 5
