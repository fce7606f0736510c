"""One coding task, as a line of a task file and as part of a `tasks` event."""

import codeop
import warnings
from typing import Annotated, Literal

import orjson
import xxhash
from pydantic import BaseModel, ConfigDict, Field, JsonValue

from swe_events.events.repository import Repository

Split = Literal["train", "held_out", "unseen"]
_TOP_LEVEL_STATEMENTS = ["\ndef ", "\nclass ", "\nif ", "\nprint", "\nassert ", "\n#", "\n```"]


class Case(BaseModel):
    """A test as an expression and its expected value. The two are compared outside the sandbox, to prevent cheating."""

    model_config = ConfigDict(frozen=True, use_attribute_docstrings=True)

    call: str
    """A Python expression, evaluated after the model's code has run."""
    expect: JsonValue


class Message(BaseModel):
    """One chat message of a task's prompt."""

    model_config = ConfigDict(frozen=True)

    role: str
    content: str


class Task(BaseModel):
    """A prompt, and the tests that grade the model's code. Unknown fields are kept for a user's reward function."""

    model_config = ConfigDict(frozen=True, extra="allow", use_attribute_docstrings=True)

    id: str = Field(min_length=1, max_length=200)
    prompt: Annotated[str, Field(min_length=1)] | Annotated[list[Message], Field(min_length=1)]
    tests: list[Case | str] = []
    """Each test is a `Case`, or Python code that raises if the model's code is wrong."""
    solution: str | None = None
    """The reference solution: a completion that passes, or for a repository task a diff or a shell script."""
    format: Literal["completion", "chat"] | None = None
    """Whether the model continues the prompt or replies to it. If unset, it continues a prompt that is Python code."""
    stop: list[Annotated[str, Field(min_length=1)]] | None = Field(None, max_length=32)
    """The completion ends before the first of these strings."""
    max_new_tokens: int | None = Field(None, ge=1)
    split: Split | None = None
    """`held_out` and `unseen` tasks are only evaluated. `unseen` is for kinds of task that are never trained on."""
    repository: Repository | None = None
    """If set, the prompt is an instruction, and an agent's changes to this repository are graded."""
    task_set: str | None = Field(None, max_length=100)
    """The name of the set that the task belongs to. Each set has curves of its own."""

    @property
    def is_held_out(self) -> bool:
        return self.split in ("held_out", "unseen")

    def content_hash(self) -> str:
        """A hash of the task's content, without its id, split and set."""
        content = self.model_dump(mode="json", exclude={"id", "split", "task_set"}, exclude_defaults=True)
        return xxhash.xxh3_64_hexdigest(orjson.dumps(content, option=orjson.OPT_SORT_KEYS))

    def code_prefix(self) -> str | None:
        """The code that the model continues, or None if the prompt is a chat."""
        if not isinstance(self.prompt, str) or self.format == "chat" or self.repository:
            return None
        return self.prompt if self.format == "completion" or starts_a_python_file(self.prompt) else None

    def messages(self) -> list[Message]:
        """The prompt as chat messages. A plain string becomes one user message."""
        return [Message(role="user", content=self.prompt)] if isinstance(self.prompt, str) else self.prompt

    def prompt_text(self) -> str:
        return "\n".join(message.content for message in self.messages())

    def stop_strings(self) -> list[str]:
        """`stop` if set. Otherwise, for a code prefix, the strings that end the line or function being completed."""
        prefix = self.code_prefix()
        if self.stop is not None or prefix is None:
            return self.stop or []
        return ["\n"] if prefix.rstrip(" ").endswith(" return") else _TOP_LEVEL_STATEMENTS

    def until_stop(self, text: str) -> str:
        """Cut `text` before the first stop string."""
        stops_at = [text.index(stop) for stop in self.stop_strings() if stop in text]
        return text[: min(stops_at, default=None)]


def starts_a_python_file(text: str) -> bool:
    """Whether `text` is valid Python, or the unfinished start of it."""
    for ending in ("", " None"):
        try:
            with warnings.catch_warnings(action="ignore"):
                codeop.compile_command(text + ending, symbol="exec")
        except (SyntaxError, ValueError, OverflowError, RecursionError, MemoryError):
            continue
        return True
    return False
