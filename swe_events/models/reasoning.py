"""Where a reply's reasoning ends and its answer begins. The proxy and the grader both ask here."""

import re
from dataclasses import dataclass
from typing import NamedTuple


class Split(NamedTuple):
    """A reply's reasoning and what follows it."""

    reasoning: str
    rest: str
    is_closed: bool = True
    """False if the reply ended within its reasoning."""


@dataclass(frozen=True)
class ReasoningSyntax:
    """The markers that a model family puts around its reasoning."""

    opening: str
    closing: str
    headers: str = "(?!)"
    """A pattern for the markup between a reply's parts, which is neither reasoning nor answer."""

    def split(self, text: str, prompt: str = "") -> Split:
        """Split sampled text. Reasoning counts only at its start, where the `prompt` may already have opened it."""
        prompt = prompt[-64:].rstrip()
        rest = text.lstrip() if prompt.endswith(self.closing) else text
        if prompt.endswith(self.opening):
            rest = self.opening + rest
        opening = re.compile(rf"(?:{self.headers})?(?:\s*{re.escape(self.opening)})+")
        thoughts = []
        is_closed = True
        while found := opening.match(rest):
            thought, closing, rest = rest[found.end() :].partition(self.closing)
            thoughts.append(thought)
            is_closed = bool(closing)
            rest = rest.lstrip()
        return Split("\n".join(thoughts).strip(), rest, is_closed)

    def without_headers(self, answer: str) -> str:
        """The answer's parts, a line apart."""
        return "\n".join(filter(None, re.split(self.headers, answer)))


THINK = ReasoningSyntax("<think>", "</think>")
REASONING_SYNTAXES = (
    ReasoningSyntax(  # gpt-oss
        "<|channel|>analysis<|message|>",
        "<|end|>",
        headers=r"<\|start\|>assistant|<\|channel\|>(?:final|commentary)[^<]*<\|message\|>|<\|end\|>",
    ),
    ReasoningSyntax("<|channel>thought", "<channel|>"),  # Gemma 4
    ReasoningSyntax("[THINK]", "[/THINK]"),  # Mistral
    ReasoningSyntax("<seed:think>", "</seed:think>"),
    THINK,
)

_FENCED = r"^[ \t]*```.*\n(?:(?![ \t]*```|</think>).*\n)*[ \t]*```(?!\w)"
_QUOTED = r"""(?P<quote>['"`])</think>(?P=quote)"""
_END_OF_THINK = re.compile(rf"{_FENCED}|{_QUOTED}|(?P<end></think>)", re.MULTILINE)


def reasoning_syntax(chat_template: str) -> ReasoningSyntax | None:
    """The syntax that a chat template's source mentions, if any."""
    mentioned = (syntax for syntax in REASONING_SYNTAXES if syntax.opening in chat_template)
    return next(mentioned, THINK if THINK.closing in chat_template else None)


def answer_of(completion: str) -> str:
    """What follows the reasoning, in a completion whose model and prompt are unknown.

    A `</think>` that nothing opened is taken to close the prompt's `<think>`, unless it is quoted or in a code block.
    """
    for syntax in REASONING_SYNTAXES:
        rest = syntax.split(completion).rest
        if rest != completion or re.match(syntax.headers, completion):
            return syntax.without_headers(rest)
    ends = (found.end() for found in _END_OF_THINK.finditer(completion) if found["end"])
    return completion[next(ends, 0) :]
