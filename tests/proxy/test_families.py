"""Published chat templates: each family's calls and reasoning are read back, and trained as they were sampled.

What a family writes for a call comes from its template, rendered here by plain Jinja.
"""

import functools
import json
import re
from dataclasses import dataclass, replace
from pathlib import Path

import anyio
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jinja2.sandbox import SandboxedEnvironment

from swe_events.models.reasoning import answer_of
from swe_events.models.tokenizer import Tokenizer
from swe_events.rollout.proxy.chat import Call, Chat, ChatMessage, Refusal
from swe_events.rollout.proxy.template import ChatTemplate
from swe_events.sft.examples import to_segments
from tests.byte_tokenizer import write_byte_tokenizer
from tests.scripted import assert_trained_as_sampled, scripted_session

PUBLISHED = Path(__file__).parents[3] / "shared" / "data" / "templates"
OURS = Path(__file__).parent / "templates"


@dataclass(frozen=True)
class Family:
    """What a model of one family samples, according to its publisher."""

    parser: str | None
    call_start: str = "<tool_call>"
    answer_end: str = "<|im_end|>"
    other_call_end: str = ""
    reasoning: tuple[str, str] | None = None
    answer_start: str = ""
    is_terse: bool = False
    """A reply with a call has one, and nothing but reasoning before it."""

    @property
    def call_end(self):
        return self.other_call_end or self.answer_end


THINK = ("<think>", "</think>")
DEEPSEEK_END = "<\uff5cend\u2581of\u2581sentence\uff5c>"
GLM = Family("glm", "<tool_call>", "<|user|>", "<|observation|>", THINK)
KIMI = Family("kimi", "<|tool_calls_section_begin|>")
LLAMA = Family("llama", '{"name": "edit-file", "parameters', "<|eot_id|>", is_terse=True)
MISTRAL = Family("mistral", "[TOOL_CALLS]", "</s>")
FAMILIES = {
    "GLM-4.6": GLM,
    "GLM-4.7-Flash": GLM,
    "HuggingFaceTB-SmolLM3-3B": Family(None, reasoning=THINK),
    "Kimi-K2-Instruct": KIMI,
    "Mistral-Small-3.2-24B-Instruct-2506": MISTRAL,
    "NousResearch-Hermes-3-Llama-3.1-8B-tool_use": Family("hermes"),
    "Qwen-QwQ-32B": Family("hermes", reasoning=THINK),
    "Qwen-Qwen2.5-7B-Instruct": Family("hermes"),
    "Qwen-Qwen3-0.6B": Family("hermes", reasoning=THINK),
    "Qwen3-Coder": Family("qwen-coder"),
    "Qwen3.5-4B": Family("qwen-coder", reasoning=THINK),
    "deepseek-ai-DeepSeek-V3.1": Family("deepseek-v3.1", "<\uff5ctool\u2581calls", DEEPSEEK_END, reasoning=THINK),
    "deepseek-ai-DeepSeek-V3.2": Family("deepseek-v3.2", "<\uff5cDSML\uff5cfunction", DEEPSEEK_END, reasoning=THINK),
    "google-gemma-4-31B-it": Family(
        "gemma", "<|tool_call>", "<turn|>", "<|tool_response>", ("<|channel>thought\n", "<channel|>")
    ),
    "ibm-granite-granite-3.3-2B-Instruct": Family(None, answer_end="<|end_of_text|>", reasoning=THINK),
    "meta-llama-Llama-3.1-8B-Instruct": LLAMA,
    "meta-llama-Llama-3.2-3B-Instruct": LLAMA,
    "mistralai-Ministral-3-14B-Reasoning-2512": replace(MISTRAL, reasoning=("[THINK]", "[/THINK]")),
    "mistralai-Mistral-Nemo-Instruct-2407": replace(MISTRAL, parser="mistral-nemo"),
    "openai-gpt-oss-120b": Family(
        "harmony",
        " to=functions.",
        "<|return|>",
        "<|call|>",
        ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
        answer_start="<|channel|>final<|message|>",
        is_terse=True,
    ),
    "kimi-ids": KIMI,
    "minimax": Family("minimax", "<minimax:tool_call>", "[e~[", reasoning=THINK),
}
SPECIAL = r'<[|\uff5c][\w\u2581"]+[|\uff5c]?>|<\w+\|>|\[/?[A-Z_]{4,}\]|\[e~\[|\]~!?b[\[\]]'

TYPES = {"text": "string", "count": "integer", "ratio": "number", "-i": "boolean", "items": "array", "extra": "object"}
PARAMETERS = {"type": "object", "properties": {key: {"type": kind, "description": "."} for key, kind in TYPES.items()}}
TOOLS = [{"type": "function", "function": {"name": "edit-file", "description": "Edits.", "parameters": PARAMETERS}}]
TASK = [ChatMessage("user", "Fix it.")]

PIECES = [
    "hello",
    "3.10",
    "true",
    "null",
    "  x = {'é': 1}",
    "\n",
    '"',
    "\\n",
    "}",
    "a:b,c",
    "🙂",
    "<think>",
    "</think>",
]
PIECES += ["</tool_call>", "</parameter>.", "</arg_value>."]
code = st.lists(st.sampled_from(PIECES), max_size=4).map("".join)
arguments = st.fixed_dictionaries(
    {},
    optional={
        "text": code,
        "count": st.integers(-9, 9),
        "ratio": st.sampled_from([0.5, -2.0, 1e-07]),
        "-i": st.booleans(),
        "items": st.lists(code | st.none(), max_size=2),
        "extra": st.dictionaries(st.sampled_from(["a b", "é"]), code | st.booleans(), max_size=2),
    },
)
prose = st.lists(st.sampled_from(["hello", "日本語", "a\nb", '"x"']), min_size=1, max_size=3).map(" ".join)
turns = st.fixed_dictionaries(
    {
        "reasoning": st.just("") | prose,
        "content": prose,
        "has_preamble": st.booleans(),
        "calls": st.lists(arguments, max_size=2),
        "harness": st.sampled_from(["keeps"] * 4 + ["drops reasoning", "retries"]),
    }
)


@functools.cache
def source_of(name):
    path = next((path for folder in (OURS, PUBLISHED) if (path := folder / f"{name}.jinja").exists()), None)
    return path.read_text() if path else pytest.skip(f"needs the published templates in {PUBLISHED}")


@functools.cache
def compiled(name):
    jinja = SandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
    jinja.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    jinja.filters["from_json"] = json.loads
    return jinja.from_string(source_of(name), {"bos_token": "<s>", "eos_token": "</s>", "strftime_now": str})


@pytest.fixture(scope="module")
def template_of(tmp_path_factory):
    """By name, a template on a tokenizer that calls only `</s>` an end token, and has one token for "hello"."""

    @functools.cache
    def load(name):
        special = sorted({*re.findall(SPECIAL, source_of(name)), FAMILIES[name].answer_end})
        folder = write_byte_tokenizer(tmp_path_factory.mktemp("t"), source_of(name), special=special, words=["hello"])
        return ChatTemplate(Tokenizer(folder))

    return load


def written_calls(name, calls, first=0):
    """The calls as the family's template writes them, up to the end token. `first` is the number of earlier calls."""
    family = FAMILIES[name]
    functions = [{"name": "edit-file", "arguments": given} for given in calls]
    if not family.parser:
        return "".join(f"<tool_call>{json.dumps(function)}</tool_call>" for function in functions)
    pattern = "functions.edit-file:{}" if name == "kimi-ids" else "call{:05}"
    ids = [pattern.format(first + place) for place in range(len(calls))]
    listed = [{"id": call_id, "type": "function", "function": it} for call_id, it in zip(ids, functions, strict=True)]
    messages = [{"role": "user", "content": "Fix it."}, {"role": "assistant", "content": "", "tool_calls": listed}]
    messages += [{"role": "tool", "content": "ok", "tool_call_id": call_id} for call_id in ids]
    text = compiled(name).render(messages=messages, tools=TOOLS).partition("Fix it.")[2]
    return text[text.index(family.call_start) :].partition(family.call_end)[0]


def speak(name, prompt, turn, first=0):
    """The text that a model samples for this turn after `prompt`, and the message that it means."""
    family = FAMILIES[name]
    calls = turn["calls"][: 1 if family.is_terse else None]
    content = turn["content"] if not calls or (turn["has_preamble"] and not family.is_terse) else ""
    text = reasoning = ""
    if family.reasoning:
        opening, closing = family.reasoning
        is_open = prompt.rstrip().endswith(opening.strip())
        is_off = prompt.rstrip().endswith(("</think>", "<channel|>"))
        if is_open or (turn["reasoning"] and not is_off):
            reasoning = turn["reasoning"]
            text = f"{'' if is_open else opening}{reasoning}{closing}"
    if calls:
        text += content + written_calls(name, calls, first) + family.call_end
    else:
        text += family.answer_start + content + family.answer_end
    return text, ChatMessage("assistant", content, reasoning, tuple(Call("edit-file", given) for given in calls))


async def converse(template, name, plan, thinking):
    session, engine_pool = scripted_session(template, max_new_tokens=4000)
    messages = TASK
    for number, turn in enumerate(plan):
        chat = Chat(messages, TOOLS, thinking)
        text, meant = speak(name, template.render(chat), turn, sum(len(message.calls) for message in messages))
        # "hello" is sampled in pieces, which tokenising the text again would join.
        engine_pool.script.append([token for piece in re.split("(?<=hel)", text) for token in template.encode(piece)])
        reply = (await session.reply(chat)).message
        assert reply == meant
        assert json.dumps([call.arguments for call in reply.calls], sort_keys=True) == json.dumps(
            [call.arguments for call in meant.calls], sort_keys=True
        )
        inputs = [message.content for message in messages if message.role != "assistant"]
        assert re.findall(r"Fix it\.|Input \d\.\d", engine_pool.prompt_text()) == inputs
        if turn["harness"] != "retries":
            results = [
                ChatMessage("tool", f"Input {number}.{place}", call_id=call.id)
                for place, call in enumerate(reply.calls)
            ]
            kept = replace(reply, reasoning="") if turn["harness"] == "drops reasoning" else reply
            messages = [*messages, kept, *(results or [ChatMessage("user", f"Input {number}.0")])]
    return session, engine_pool


def test_every_published_template_is_tested():
    source_of("GLM-4.6")
    assert {path.stem for folder in (OURS, PUBLISHED) for path in folder.glob("*.jinja")} == set(FAMILIES)


@pytest.mark.parametrize("name", FAMILIES)
def test_syntax_and_end_tokens_are_found_from_the_template_alone(template_of, name):
    template, family = template_of(name), FAMILIES[name]
    assert template.tool_parser == family.parser
    assert set(template.tokenizer.end_tokens.values()) == {"</s>", family.answer_end, family.call_end}


@pytest.mark.parametrize("name", FAMILIES)
@settings(max_examples=12)
@given(plan=st.lists(turns, min_size=2, max_size=4), thinking=st.sampled_from([True, None, False]))
def test_replies_are_read_back_and_trained_tokens_are_the_sampled_ones(template_of, name, plan, thinking):
    assert_trained_as_sampled(*anyio.run(converse, template_of(name), name, plan, thinking))


CALLING = {"reasoning": "hello", "content": "hello", "has_preamble": True, "calls": [{"text": "hello"}] * 2}
# These rewrite the history: they leave out its reasoning or, for Hermes 3, add a newline to an earlier result.
REWRITING = {"HuggingFaceTB-SmolLM3-3B", "Qwen-QwQ-32B", "ibm-granite-granite-3.3-2B-Instruct"}
REWRITING |= {"deepseek-ai-DeepSeek-V3.1", "NousResearch-Hermes-3-Llama-3.1-8B-tool_use"}


@pytest.mark.parametrize("name", sorted(FAMILIES.keys() - REWRITING))
def test_a_run_of_calls_is_one_segment(template_of, name):
    plan = [CALLING | {"harness": "keeps"}] * 3
    session, engine_pool = anyio.run(converse, template_of(name), name, plan, True)
    assert len(assert_trained_as_sampled(session, engine_pool)) == 1
    assert not engine_pool.prompt_text().rstrip().endswith(FAMILIES[name].answer_end)


@pytest.mark.parametrize("name", ["Kimi-K2-Instruct", "kimi-ids", "Mistral-Small-3.2-24B-Instruct-2506"])
def test_a_result_cites_the_id_that_the_model_gave_its_call(template_of, name):
    _, engine_pool = anyio.run(converse, template_of(name), name, [CALLING | {"harness": "keeps"}] * 2, None)
    ids = re.findall(r"call0000(\d)|edit-file:(\d)", engine_pool.prompt_text())
    assert ["".join(found) for found in ids] == ["0", "1", "0", "1"]


@pytest.mark.parametrize("name", [name for name, family in FAMILIES.items() if family.reasoning])
def test_grader_ends_the_reasoning_where_the_proxy_does(template_of, name):
    template = template_of(name)
    prompt = template.render(Chat(TASK, thinking=True))
    turn = {"reasoning": "Maybe:\n```python\nx = 1\n```\nNo.", "content": "```\nx = '</think>'\n```", "calls": []}
    text = speak(name, prompt, turn)[0].removesuffix(FAMILIES[name].answer_end)
    assert answer_of(text) == template.parse(text, prompt, []).content == turn["content"]


@pytest.mark.parametrize("name", [name for name, it in FAMILIES.items() if it.reasoning and it.parser != "harmony"])
def test_call_in_unclosed_reasoning_is_made_unless_the_reply_was_cut_off(template_of, name):
    template, family = template_of(name), FAMILIES[name]
    prompt = template.render(Chat(TASK, TOOLS, True))
    text, meant = speak(name, prompt, CALLING | {"has_preamble": False})
    text = text.replace(family.reasoning[1], "").removesuffix(family.call_end)
    assert template.parse(text, prompt, TOOLS, family.call_end) == meant
    assert template.parse(text, prompt, TOOLS).calls == ()


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("thinking", [True, False])
def test_sft_trains_on_replies_that_read_back_the_same(template_of, name, thinking):
    template = template_of(name)
    replies = [
        ChatMessage("assistant", calls=(Call("edit-file", {"text": " a\n"}, "call00000"),)),
        ChatMessage("assistant", "Done."),
    ]
    chat = Chat([*TASK, replies[0], ChatMessage("tool", "ok", call_id="call00000"), replies[1]], TOOLS, thinking)
    read = []
    for segment in to_segments(chat, template):
        for run in re.finditer("1+", "".join(map(str, segment.loss_mask))):
            prompt = segment.token_ids[: run.start()]
            text, end = template.tokenizer.reply_text(prompt, segment.token_ids[run.start() : run.end()])
            assert end
            read.append(template.parse(text, template.tokenizer.decode(prompt, keep_special=True), TOOLS, end))
    assert read == replies


def test_sft_refuses_calls_that_the_template_would_drop(template_of):
    reply = ChatMessage("assistant", calls=(Call("edit-file", {}, "a"), Call("edit-file", {"count": 1}, "b")))
    with pytest.raises(Refusal, match="does not write this reply"):
        to_segments(Chat([*TASK, reply], TOOLS), template_of("openai-gpt-oss-120b"))


def test_gpt_oss_may_name_the_tool_after_the_channel_and_speak_first(template_of):
    template = template_of("openai-gpt-oss-120b")
    parts = ["analysis<|message|>One.", "analysis<|message|>Two.", "commentary<|message|>Looking."]
    parts.append('commentary to=functions.edit-file <|constrain|>json<|message|>{"count": 2}')
    text = "<|end|><|start|>assistant".join(f"<|channel|>{part}" for part in parts)
    reply = template.parse(text, template.render(Chat(TASK, TOOLS)), TOOLS, "<|call|>")
    assert reply == ChatMessage("assistant", "Looking.", "One.\nTwo.", (Call("edit-file", {"count": 2}),))
    assert "Looking." in template.render(Chat([*TASK, reply, ChatMessage("tool", "ok")], TOOLS))
    assert template.opens_a_call(template.parse(text[:-1], "", TOOLS, "<|call|>").content)
