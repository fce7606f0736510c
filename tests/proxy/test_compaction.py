"""Long conversations in a short context."""

import anyio
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from swe_events.rollout.proxy.chat import Chat, ChatMessage, Refusal
from tests.scripted import assert_trained_as_sampled, scripted_session

pytestmark = pytest.mark.anyio

TASK = [ChatMessage("system", "Be brief."), ChatMessage("user", "Count the sheep.")]
CONTEXT = 256


def session_in_small_context(template, *overrides):
    settings = [f"agent.context_tokens={CONTEXT}", "agent.summary_prompt=Sum up.", *overrides]
    session, engine_pool = scripted_session(template, [], *settings, max_new_tokens=20)
    generate = engine_pool.generate

    async def numbered(prompt, *rest):
        is_summary = "Sum up." in template.tokenizer.decode(prompt[-12:])
        engine_pool.otherwise = f"{'Summary' if is_summary else 'Reply'} {len(engine_pool.log)}."
        return await generate(prompt, *rest)

    engine_pool.generate = numbered
    return session, engine_pool


async def feed(session, outputs, messages=TASK):
    """As a harness does that knows nothing of compaction. Returns its last request."""
    for output in outputs:
        messages = [*messages, (await session.reply(Chat(messages))).message, ChatMessage("user", output)]
    await session.reply(Chat(messages))
    return Chat(messages)


def kinds(session):
    return [turn.kind for turn in session.turns]


@pytest.mark.parametrize("family", ["chatml", "qwen3"])
@settings(max_examples=15)
@given(sizes=st.lists(st.sampled_from([1, 10, 40, 150, 1000]), min_size=1, max_size=10))
def test_every_context_fits_and_every_sampled_token_is_trained_once(templates, family, sizes):
    session, engine_pool = session_in_small_context(templates(family)[0])
    anyio.run(feed, session, [f"head{n} {'baa ' * size}tail{n}" for n, size in enumerate(sizes)])
    segments = assert_trained_as_sampled(session, engine_pool)
    assert max(len(segment.token_ids) for segment in segments) <= CONTEXT
    assert len(segments) == 1 + kinds(session).count("summary")
    replies = [engine_pool.prompt_text(n) for n, kind in enumerate(kinds(session)) if kind == "reply"]
    for n, prompt in enumerate(replies[1:]):
        assert all(part in prompt for part in ("Be brief.", "Count the sheep.", f"head{n}", f"tail{n}"))


async def test_model_goes_on_from_its_own_summary_and_the_next_summary_sees_it(templates):
    session, engine_pool = session_in_small_context(templates("chatml")[0])
    await feed(session, [f"Sheep {n}: {'baa ' * 15}" for n in range(12)])
    first, second, *_ = [n for n, kind in enumerate(kinds(session)) if kind == "summary"]
    assert "Sheep 0" in engine_pool.prompt_text(first) and "Sheep 0" not in engine_pool.prompt_text(first + 1)
    assert f"Summary {first}." in engine_pool.prompt_text(first + 1) and f"Summary {first}." in engine_pool.prompt_text(
        second
    )
    assert f"Summary {first}." not in engine_pool.prompt_text(second + 1)
    assert [turn.segment for turn in session.turns[first - 1 : first + 2]] == [0, 0, 1]
    assert session.costs().turns == 13


async def test_output_that_alone_overflows_the_context_loses_its_middle(templates):
    session, engine_pool = session_in_small_context(templates("chatml")[0])
    await feed(session, [f"start {'baa ' * 50_000}end"])
    assert kinds(session) == ["reply", "summary", "reply"]
    assert all(part in engine_pool.prompt_text() for part in ("start baa", "characters cut]", "baa end"))
    assert max(len(each.content) for turn in session.turns for each in turn.inputs) < 4100


async def test_request_sent_again_after_a_compaction_is_not_summarised_again(templates):
    session, engine_pool = session_in_small_context(templates("chatml")[0])
    await session.reply(await feed(session, ["baa " * 500]))
    assert kinds(session) == ["reply", "summary", "reply", "reply"] and engine_pool.log[-1][0] == engine_pool.log[-2][0]


async def test_truncation_keeps_the_end_of_the_history_and_samples_no_summary(templates):
    session, engine_pool = session_in_small_context(templates("chatml")[0], "agent.compaction=truncate")
    await feed(session, [f"{'baa ' * 15} Sheep {n}." for n in range(12)])
    assert set(kinds(session)) == {"reply"} and len(assert_trained_as_sampled(session, engine_pool)) > 1
    assert [f"Sheep {n}." in engine_pool.prompt_text() for n in (0, 10, 11)] == [False, True, True]


async def test_history_that_a_harness_brings_and_no_context_holds_is_truncated(templates):
    session, engine_pool = session_in_small_context(templates("chatml")[0])
    await session.reply(
        Chat([*TASK, ChatMessage("assistant", "baa " * 900 + "Nearly."), ChatMessage("user", "Go on.")])
    )
    assert (
        kinds(session) == ["reply"] and "Nearly." in engine_pool.prompt_text() and "Go on." in engine_pool.prompt_text()
    )


async def test_task_that_follows_a_made_up_reply_outlasts_compaction(templates):
    session, engine_pool = session_in_small_context(templates("chatml")[0])
    opening = [ChatMessage("user", "Context."), ChatMessage("assistant", "Got it."), ChatMessage("user", "Fix it.")]
    await feed(session, ["baa " * 20] * 8, opening)
    assert "summary" in kinds(session) and "Fix it." in engine_pool.prompt_text()


@pytest.mark.parametrize(
    ("mode", "task"), [("off", TASK), ("summarise", [ChatMessage("user", "baa " * 300)])], ids=["off", "long task"]
)
async def test_what_cannot_be_compacted_is_refused_as_openai_would(templates, mode, task):
    session, _ = session_in_small_context(templates("chatml")[0], f"agent.compaction={mode}")
    with pytest.raises(Refusal, match="maximum context length is 256 tokens") as refused:
        await feed(session, ["baa " * 300], task)
    assert refused.value.code == "context_length_exceeded"
