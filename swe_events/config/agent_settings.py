"""Config keys for agents and the recording proxy.

A harness is the program that drives an episode: it calls the model and runs the tools. It calls the model through
the proxy, which records the tokens for training.
"""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from swe_events.config.section import Section
from swe_events.config.task_settings import AbsolutePath

ToolName = Literal["bash", "view", "edit"]

_CONTEXT_FOR_ALL_TOOLS = 2048


class _Program(Section):
    command: list[str] = Field([])
    """Your harness: the program that runs an episode, as a list of arguments. If empty, a built-in agent is used."""
    env: list[Annotated[str, Field(pattern=r"^[A-Za-z_]\w*(=[^\x00]*)?$")]] = Field([])
    """Extra environment variables for the program. `NAME=value` sets one, and `NAME` copies the worker's value."""
    readable: list[AbsolutePath] = Field([])
    """Paths that the program may read, besides system folders, its installation and files named in its arguments."""
    allow: list[Annotated[str, Field(pattern=r"^[^\s/]+:\d{1,5}$")]] = Field([])
    """The `host:port` addresses that the program may reach besides the proxy, such as your tool servers."""
    untrained: list[re.Pattern[str]] = Field([])
    """A request whose first message matches one of these regular expressions, as for a title, is not trained."""


class Harness(_Program):
    """One entry of `agent.harnesses`."""

    name: str = Field(max_length=100)
    """Each of its trajectories has this name."""
    weight: float = Field(1, gt=0)
    """Its share of the groups, against the others' weights."""


class AgentConfig(_Program):
    """`[agent]`: the harness that runs a multi-turn episode, its limits, and context compaction."""

    harnesses: list[Harness] = Field([], max_length=100)
    """Several harnesses in place of `command`, each with a `name`, a `weight`, and its own of the five keys above."""
    max_programs: int = Field(32, ge=1)
    """Copies of the program that one worker runs at once."""
    max_turns: int = Field(100, ge=1, le=100_000)
    """An episode ends, and is graded as it stands, when its harness asks the model for more replies than this."""
    timeout_s: float = Field(1800, gt=0)
    """An episode ends once its harness and tools have taken this long. Waiting for the model does not count."""
    tool_timeout_s: float = Field(60, gt=0)
    """How long one command of the built-in agent may take."""
    tools: list[ToolName] = Field(["bash", "view", "edit"], min_length=1, max_length=3)
    """The built-in agent's tools in a repository. With `context_tokens` below 2,048, the default is `bash` alone."""
    view_lines: int = Field(100, ge=1, le=10_000)
    """How many lines the built-in agent's `view` tool shows."""
    system_prompt: str = (
        "You work in a repository through a shell. Each command starts afresh at its root. Do not use the network or "
        "the git history, and do not change existing tests. When the task is done, reply without calling a tool."
    )
    """The built-in agent's instructions."""
    thinking: bool | None = None
    """The chat template's `enable_thinking`, for requests that do not set it."""
    context_tokens: int | None = Field(None, ge=64)
    """The longest context of an episode. If unset, the most that the model and the local engine allow."""
    compaction: Literal["summarise", "truncate", "off"] = "summarise"
    """Near the context limit, replace the history with the model's summary, keep the history's end, or do nothing."""
    summary_tokens: int | None = Field(None, ge=1)
    """The longest summary. If unset, an eighth of the context, up to 4096."""
    summary_prompt: str = Field(
        "Your context is full. Write notes from which you can go on: what you found, what you changed and what is "
        "left to do. You will keep only the task, these notes and the result of your last action. Call no tool.",
        min_length=1,
    )
    """The message that asks the model for a summary."""

    def mix(self) -> list[Harness]:
        """The run's harnesses: `harnesses`, or else the one that this table describes, which has no name."""
        return self.harnesses or [Harness(name="", **{key: getattr(self, key) for key in _Program.model_fields})]

    def with_keys(self, keys: dict[str, Any]) -> Self:
        """A validated copy with these keys changed. A new `command` or `harnesses` replaces the whole program."""
        replaced = {"harnesses", *_Program.model_fields} if keys.keys() & {"command", "harnesses"} else set()
        return self.model_validate(self.model_dump(exclude=replaced, exclude_defaults=True) | keys) if keys else self

    def programs(self) -> list[Harness]:
        """Those of the harnesses that are external programs."""
        return [harness for harness in self.mix() if harness.command]

    @model_validator(mode="after")
    def _has_one_list_of_harnesses(self) -> Self:
        for key in _Program.model_fields:
            if self.harnesses and getattr(self, key):
                raise ValueError(f"with agent.harnesses, give {key} in each of those, and not as agent.{key}")
        return self

    @model_validator(mode="before")
    @classmethod
    def _fewer_tools_in_a_short_context(cls, given: Any) -> Any:
        """Default `tools` to `bash` alone in a short context, where describing all three would crowd out the task."""
        context = given.get("context_tokens") if isinstance(given, dict) else None
        if str(context).isdecimal() and int(str(context)) < _CONTEXT_FOR_ALL_TOOLS:
            return {"tools": ["bash"]} | given
        return given


class ProxyConfig(Section):
    """`[proxy]`: the service that external harnesses sample through."""

    host: str = "127.0.0.1"
    """The address that the `proxy` service binds. A worker's own proxy is always on loopback."""
    port: int = Field(30200, ge=1, le=65535)
    """The `proxy` service's port."""
