"""Arguments' types, a model's own response template, and a request's template variables."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers.cli.serving.utils import get_response_template

from swe_events.errors import RunError
from swe_events.models.tokenizer import Tokenizer
from swe_events.rollout.proxy.apis.chat_completions import read_request
from swe_events.rollout.proxy.chat import Call, Chat, ChatMessage, Refusal
from swe_events.rollout.proxy.template import ChatTemplate
from swe_events.rollout.proxy.tool_parsers import TOOL_PARSERS
from tests.byte_tokenizer import write_byte_tokenizer
from tests.scripted import assert_trained_as_sampled, scripted_session

STRING, NULL, INTEGER = ({"type": kind} for kind in ("string", "null", "integer"))
DEFINITIONS = {"Version": STRING, "a/b": INTEGER, "Loop": {"anyOf": [{"$ref": "#/$defs/Loop"}, INTEGER]}}
ASKED = [ChatMessage("user", "Fix it.")]


def tools_with(**properties):
    parameters = {"type": "object", "properties": properties, "$defs": DEFINITIONS}
    return [{"type": "function", "function": {"name": "f", "parameters": parameters}}]


def between_tags(text):
    return f"<tool_call>\n<function=f>\n<parameter=x>\n{text}\n</parameter>\n</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        (STRING, "3.10", "3.10"),
        (STRING, "null", "null"),
        ({"type": ["string", "null"]}, "null", None),
        ({"type": ["string", "null"]}, '"quoted"', '"quoted"'),
        (STRING | {"nullable": True}, "None", None),
        ({"anyOf": [STRING, NULL]}, "null", None),
        ({"oneOf": [STRING, NULL]}, "42", "42"),
        ({"anyOf": [STRING, {"type": "array"}]}, '["a"]', ["a"]),
        ({"$ref": "#/$defs/Version"}, "3.10", "3.10"),
        ({"allOf": [{"$ref": "#/$defs/a~1b"}], "description": "."}, "3.0", 3),
        ({"$ref": "#/$defs/Loop"}, "7", 7),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"enum": [1, 2]}, "1", 1),
        ({"enum": ["None", None]}, "None", "None"),
        ({"const": "true"}, "true", "true"),
        ({"type": "boolean"}, "True", True),
        ({"type": "number"}, "3", 3),
        ({"type": "number"}, "NaN", "NaN"),
        (INTEGER, "true", "true"),
        (INTEGER, "9" * 30, "9" * 30),
        ({"type": "object"}, "{'a': [None]}", {"a": [None]}),
        ({}, "[1]", [1]),
        (None, "1", "1"),
    ],
    ids=str,
)
def test_bare_argument_takes_the_type_of_its_schema(schema, text, value):
    _, [call] = TOOL_PARSERS["qwen-coder"].parse(between_tags(text), tools_with(x=schema))
    assert repr(call.arguments) == repr({"x": value})


def test_quoted_argument_is_converted_only_where_no_string_is_allowed():
    tools = tools_with(count=INTEGER, either={"anyOf": [STRING, INTEGER]}, free={})
    text = '<tool_call>{"name": "f", "arguments": {"count": "3", "either": "3", "free": "3"}}</tool_call>'
    assert TOOL_PARSERS["hermes"].parse(text, tools)[1] == (Call("f", {"count": 3, "either": "3", "free": "3"}),)


keywords = st.sampled_from(["type", "enum", "const", "anyOf", "allOf", "$ref", "nullable", "properties"])
leaves = st.sampled_from(["integer", "#", "#/properties/x", "#/$defs/Loop/anyOf/9", None, 1, True])
schemas = st.recursive(leaves, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(keywords, inner, max_size=3))


@given(schemas, st.sampled_from(["1", "{1, 2}", "[" * 500, "{[]: 1}", "1e999", "\0"]))
def test_no_schema_however_malformed_loses_a_call(schema, text):
    assert TOOL_PARSERS["qwen-coder"].parse(between_tags(text), tools_with(x=schema))[1]


UNHEARD_OF = (
    "{% for m in messages %}<|turn|>{{ m.role }}:{% if m.reasoning_content %}((({{ m.reasoning_content }}))){% endif %}"
    "{{ m.content }}{% for c in m.tool_calls %}@{{ c.function.name }}[{% for k, v in c.function.arguments.items() %}"
    "<{{ k }}>{{ v }}</>{% endfor %}]@{% endfor %}<|over|>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant:{{ '(((' if enable_thinking }}{% endif %}"
)
DECLARED = {
    "start_anchor": "<|turn|>assistant:",
    "fields": {
        "thinking": {"open": "(((", "close": ")))"},
        "tool_calls": {
            "open_pattern": r"@(?P<name>\w+)\[",
            "close": "]@",
            "repeats": True,
            "content": "xml-inline",
            "content_args": {"tag_pattern": r"<(?P<key>\w+)>(?P<value>.*?)</>"},
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
        },
        "content": {"close": "<|over|>"},
    },
}
TOOLS = tools_with(x={"$ref": "#/$defs/Version"}, n={"$ref": "#/$defs/Loop"})
CALL = Call("f", {"x": "3.10", "n": 2})


def template_with(folder, source, **options):
    return ChatTemplate(Tokenizer(write_byte_tokenizer(folder, source, special=["<|turn|>", "<|over|>"], **options)))


@pytest.mark.parametrize(
    ("text", "end", "meant"),
    [
        ("Hm.)))So @f[<x>3.10</><n>2</>]@it is.", "<|over|>", ChatMessage("assistant", "So it is.", "Hm.", (CALL,))),
        ("Hm. @f[<x>3.10</><n>2</>]@", "<|over|>", ChatMessage("assistant", "", "Hm.", (CALL,))),
        ("Hm. @f[]@", "", ChatMessage("assistant", "", "Hm. @f[]@")),
        ("Hm.)))Done.", "</s>", ChatMessage("assistant", "Done.", "Hm.")),
        ("Hm.)))@f[<x>3.10</>", "<|over|>", ChatMessage("assistant", "@f[<x>3.10</>", "Hm.")),
        ("Hm.)))@f[]@ @f[<x>3.10</>", "", ChatMessage("assistant", "@f[<x>3.10</>", "Hm.", (Call("f", {}),))),
    ],
    ids=["whole", "unclosed reasoning", "cut off", "unlisted end token", "unclosed call", "half a second call"],
)
def test_response_template_reads_a_syntax_that_we_do_not_know(tmp_path, text, end, meant):
    template = template_with(tmp_path, UNHEARD_OF, response_template=DECLARED)
    assert template.parse(text, template.render(Chat(ASKED, TOOLS, True)), TOOLS, end) == meant


@pytest.mark.anyio
async def test_model_with_a_response_template_is_shown_its_own_syntax_and_stays_in_one_segment(tmp_path):
    template = template_with(tmp_path, UNHEARD_OF, response_template=DECLARED)
    session, engine_pool = scripted_session(template, [template.encode("(((Hm.)))@f[<n>2</>]@<|over|>"), "Done."])
    reply = (await session.reply(Chat(ASKED, TOOLS))).message
    await session.reply(Chat([*ASKED, reply, ChatMessage("tool", "ok", call_id=reply.calls[0].id)], TOOLS))
    assert "@NAME[<KEY>VALUE</>]@" in engine_pool.prompt_text()
    assert len(assert_trained_as_sampled(session, engine_pool)) == 1


@pytest.mark.parametrize(
    ("model_type", "call"),
    [
        ("qwen3_5", between_tags("{{ c.function.arguments.values() | first }}").replace("=x", "={{ key }}")),
        ("qwen3", '<tool_call>{"name": "f", "arguments": {{ c.function.arguments | tojson }}}</tool_call>'),
    ],
    ids=["it strips whitespace", "it ends a call within a string"],
)
def test_response_template_may_not_alter_an_argument_that_our_parser_keeps(tmp_path, model_type, call):
    declared = get_response_template(None, type("Config", (), {"model_type": model_type}))
    call = call.replace("=f>", "={{ c.function.name }}>").replace('"f"', '"{{ c.function.name }}"')
    source = "{% for m in messages %}{{ m.content }}{% for c in m.tool_calls %}"
    source += "{% set key = c.function.arguments | first %}" + call + "{% endfor %}<|over|>{% endfor %}"
    template = template_with(tmp_path, source, response_template=declared)
    reply = ChatMessage("assistant", calls=(Call("f", {"x": "    print('</tool_call>')\n"}),))
    text = template.render(Chat([reply])).removesuffix("<|over|>")
    assert template.parse(text, "", TOOLS, "<|over|>") == reply


def test_invalid_response_template_is_refused_by_name(tmp_path):
    with pytest.raises(RunError, match=r"response_template.*must define 'start_anchor'"):
        template_with(tmp_path, UNHEARD_OF, response_template={"fields": DECLARED["fields"]})


def rendered(folder, **fields):
    body = json.dumps({"messages": [{"role": "user", "content": "Hi."}], **fields})
    template = template_with(folder, "{{ enable_thinking }} {{ reasoning_effort }} {{ mood }}")
    return template, template.render(read_request(body.encode()).chat)


def test_template_variables_of_a_request_reach_the_template_as_text(tmp_path):
    variables = {"enable_thinking": False, "mood": "<|over|>"}
    template, text = rendered(tmp_path, chat_template_kwargs=variables, reasoning_effort="low")
    assert template.tokenizer.decode(template.encode(text)) == "False low <|over|>"


@pytest.mark.parametrize("name", ["chat_template", "tokenize", "add_generation_prompt", "messages", "eos_token"])
def test_template_variable_that_would_change_how_it_is_applied_is_refused(tmp_path, name):
    with pytest.raises(Refusal, match=f"cannot set {name}"):
        rendered(tmp_path, chat_template_kwargs={name: "x"})
