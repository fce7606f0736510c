"""Tool calls and reasoning. What each family writes is taken from its own chat template."""

import json

import anyio
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from swe_events.rollout.proxy.chat import Call, Chat, ChatMessage
from swe_events.rollout.proxy.tool_parsers import TOOL_PARSERS
from tests.scripted import assert_trained_as_sampled, scripted_session

FAMILIES = {
    **{"qwen2_5": "hermes", "qwen3": "hermes", "qwen3_coder": "qwen-coder", "qwen3_5_think": "qwen-coder"},
    **{"glm4moe": "glm", "glm4_7": "glm", "llama3_1": "llama", "mistral_medium_3_5": "mistral"},
    **{"deepseekv3": "deepseek-v3", "deepseekv3_v5": "deepseek-v3.1"},
    **{"olmo3_instruct": "olmo", "deepseekv4_1_flash": "deepseek-v3.2"},
}
TYPES = {"text": "string", "count": "integer", "flag": "boolean", "items": "array"}
PARAMETERS = {"type": "object", "properties": {key: {"type": kind, "description": ""} for key, kind in TYPES.items()}}
TOOLS = [{"type": "function", "function": {"name": "edit_file", "description": "Edits.", "parameters": PARAMETERS}}]
ASKED = [ChatMessage("user", "Fix it.")]

code = st.lists(st.sampled_from(["7", "true", "  x = {'é': 1}", "\n", '"', "\\n", "</tool_call>", "}"])).map("".join)
arguments = st.fixed_dictionaries(
    {"text": code}, optional={"count": st.integers(-9, 9), "flag": st.booleans(), "items": st.lists(code, max_size=2)}
)


def as_the_family_writes(template, reference, family, given_arguments):
    """The reply's tokens: what the template puts between a prompt and the end of the turn."""
    value = json.dumps(given_arguments) if family.startswith("deepseekv3") else given_arguments
    calls = [{"id": "a" * 9, "type": "function", "function": {"name": "edit_file", "arguments": value}}]
    messages = [{"role": "user", "content": "Fix it."}, {"role": "assistant", "content": "", "tool_calls": calls}]
    messages.append({"role": "tool", "content": "ok", "tool_call_id": "a" * 9})
    prompt, whole = (
        reference.apply_chat_template(messages[:count], TOOLS, tokenize=False, add_generation_prompt=True)
        for count in (1, 3)
    )
    is_open = prompt.rstrip().endswith("<think>")
    text = whole[len(prompt.rpartition("<think>")[0] if is_open else prompt) :]
    text = f"</think>{text.rpartition('</think>')[2]}" if is_open else text
    tokens = reference.encode(text, add_special_tokens=False)
    return tokens[: 1 + next(place for place, token in enumerate(tokens) if token in template.tokenizer.end_tokens)]


@pytest.mark.parametrize("family", FAMILIES)
@settings(max_examples=15)
@given(given_arguments=arguments)
def test_call_is_read_back_as_the_familys_template_wrote_it(templates, family, given_arguments):
    template, reference = templates(family)
    session, engine_pool = scripted_session(
        template, [as_the_family_writes(template, reference, family, given_arguments)]
    )
    engine_pool.otherwise = "Done."

    async def two_turns():
        reply = (await session.reply(Chat(ASKED, TOOLS))).message
        await session.reply(Chat([*ASKED, reply, ChatMessage("tool", "its result", call_id=reply.calls[0].id)], TOOLS))
        return reply

    assert (template.tool_parser, anyio.run(two_turns).calls) == (
        FAMILIES[family],
        (Call("edit_file", given_arguments),),
    )
    assert "Edits." in engine_pool.prompt_text() and "its result" in engine_pool.prompt_text()
    # These two leave out of the history a `<think>` that they put in the prompt.
    assert len(assert_trained_as_sampled(session, engine_pool)) == 1 + (family in ("glm4_7", "deepseekv3"))


@pytest.mark.parametrize(
    ("family", "text", "reasoning", "content"),
    [
        ("qwen3", "<think>\nHm.\n</think>\n\nYes.", "Hm.", "Yes."),
        ("qwen3", "<think>\nHm, and", "Hm, and", ""),
        ("qwen3", "Write <think> to think.", "", "Write <think> to think."),
        ("qwen3_5_think", "Hm.\n</think>\n\nYes.", "Hm.", "Yes."),
        ("deepseek_r1_distill", "Hm.\n</think>\n\nYes.", "Hm.", "Yes."),
        ("glm4moe", "\n<think>Hm.</think>\nYes.", "Hm.", "Yes."),
        ("chatml", "<think>Hm.</think>", "", "<think>Hm.</think>"),
    ],
)
def test_reasoning_is_told_from_the_answer(templates, family, text, reasoning, content):
    template, _ = templates(family)
    assert template.parse(text, template.render(Chat(ASKED)), []) == ChatMessage("assistant", content, reasoning)


@pytest.mark.parametrize(
    "body",
    [
        *('{"name": "a", "arguments": {"x": 1}', '{"name": 1}', '["a"]', '{"name": "a", "arguments": [1]}', "[" * 9000),
        *('{"name": "a", "arguments": {"x": NaN}}', '{"name": "a", "arguments": {"x": "\\ud800"}}'),
    ],
    ids=lambda body: body[:40],
)
def test_malformed_call_stays_in_the_text_and_spares_the_next(body):
    broken = f"<tool_call>{body}</tool_call>"
    assert TOOL_PARSERS["hermes"].parse(broken + '<tool_call>{"name": "b"}</tool_call>', []) == (
        broken,
        (Call("b", {}),),
    )


FRAGMENTS = ["<tool_call>", "</tool_call>", "<function=f>", "</function>", "<parameter=a>", "</parameter>", "f", "\n"]
FRAGMENTS += [
    '{"name": "f"',
    "}",
    "{}",
    "[TOOL_CALLS]",
    "[ARGS]",
    "<arg_key>a</arg_key>",
    "<arg_value>",
    "</arg_value>",
]
FRAGMENTS += ["<|tool_call>call:f", "{a:", '<|"|>', "<tool_call|>", "<function_calls>", "f(a=", "1", ")", "[", "]"]
FRAGMENTS += [" to=f<|message|>", '<invoke name="f">', "</invoke>", "</function_calls>"]


@given(st.lists(st.sampled_from(FRAGMENTS)).map("".join), st.sampled_from(sorted(TOOL_PARSERS)))
def test_any_text_parses_and_without_a_call_it_is_unchanged(text, name):
    prose, calls = TOOL_PARSERS[name].parse(text, [{"function": {"name": "f", "parameters": 3}}])
    assert len(prose) < len(text) if calls else prose == text
