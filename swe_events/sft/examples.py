"""What SFT trains on: conversations, demonstrations of tasks' solutions, or a run's successful episodes."""

import random
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path

import anyio.to_thread
from pydantic import ValidationError

from swe_events.config import Config, load_config
from swe_events.config.agent_settings import AgentConfig
from swe_events.config.loading import CONFIG_FILE
from swe_events.engines.generation import Generation
from swe_events.errors import RunError, first_problem
from swe_events.events import KeepSets, Segment, Trajectory, VersionSpan
from swe_events.models.tokenizer import Tokenizer
from swe_events.rollout.proxy.apis.chat_completions import CompletionRequest
from swe_events.rollout.proxy.chat import Chat, Refusal
from swe_events.rollout.proxy.recording import Recording
from swe_events.rollout.proxy.template import ChatTemplate
from swe_events.sft.demonstrations import demonstrate
from swe_events.store import open_store
from swe_events.streams import subscribe
from swe_events.tasks.formats.rows import Row, as_list, read_rows
from swe_events.tasks.splits import load_tasks
from swe_events.weights.chain import write_companion_files

Example = list[Segment]
"""One conversation as segments: continuous token sequences, each with a loss mask that marks the assistant's tokens."""


async def read_examples(
    source: Path, model: Path, config: Config, most: int | None, say: Callable[[str], None]
) -> list[Example]:
    """Read the examples that fit the model's context from a run, a set of tasks or a file of conversations.

    The kind of source is detected from its content. From tasks, up to `most` examples are made, each a scripted
    conversation that applies the task's solution. `say` is called with progress messages.
    """
    trusted = config.model.trust_remote_code
    tokenizer = Tokenizer(model, trust_remote_code=trusted)
    template = ChatTemplate(tokenizer)
    if (source / CONFIG_FILE).exists() or source.name == CONFIG_FILE:
        examples = await anyio.to_thread.run_sync(_successful_episodes, source, tokenizer, trusted)
    elif source.is_dir() or next(read_rows(source), Row("", {})).has("repository", "instance_id"):
        examples = await _demonstrations(source, template, config, most, say)
    else:
        examples = [_to_example(row.place, _read_chat(row, config.agent), template) for row in read_rows(source)]
    if not examples:
        raise RunError(f"{source} holds no conversations; write one JSON object a line, with messages and tools")
    fitting = [
        example
        for example in examples
        if all(len(segment.token_ids) <= tokenizer.context_length for segment in example)
    ]
    too_long = f"longer than the model's context of {tokenizer.context_length} tokens"
    if not fitting:
        raise RunError(f"every conversation of {source} is {too_long}; shorten them, or choose another model")
    if len(fitting) < len(examples):
        say(f"Left out {len(examples) - len(fitting)} conversations that are {too_long}")
    return fitting


def to_segments(chat: Chat, template: ChatTemplate) -> Example:
    """Tokenise a conversation exactly as a rollout would record it, had the model sampled each of its replies.

    Raises `Refusal` if the chat template cannot render it.
    """
    recording = Recording(template)
    for place, message in enumerate(chat.messages):
        if message.role == "assistant":
            request = replace(chat, messages=chat.messages[:place])
            tokens = template.reply_tokens(request, message)
            keep_sets = KeepSets.from_lists([[token] for token in tokens])
            versions = [VersionSpan(version=0, start=0, end=len(tokens))]
            generation = Generation(tokens, [0.0] * len(tokens), keep_sets, versions, "stop", None)
            recording.add(recording.prompt_for(request), generation, message)
    return recording.segments()[0]


def _to_example(place: str, chat: Chat, template: ChatTemplate) -> Example:
    """Check and tokenise a conversation. `place` says where it came from, for error messages."""
    roles = [message.role for message in chat.messages]
    if "assistant" not in roles or roles[0] == "assistant":
        raise RunError(f'{place}: "messages" needs a request, and then an assistant\'s reply to train on')
    try:
        return to_segments(chat, template)
    except Refusal as error:
        raise RunError(f"{place}: {error}") from error


def _read_chat(row: Row, config: AgentConfig) -> Chat:
    row.require("messages")
    fields = {"messages": as_list(row.take("messages")), "tools": as_list(row.take("tools"))}
    options = row.take("chat_template_kwargs") or None
    try:
        chat = CompletionRequest.model_validate(fields | {"chat_template_kwargs": options}).chat()
    except ValidationError as error:
        raise RunError(f"{row.place}: {first_problem(error)}") from error
    return replace(chat, thinking=config.thinking) if chat.thinking is None else chat


async def _demonstrations(
    source: Path, template: ChatTemplate, config: Config, most: int | None, say: Callable[[str], None]
) -> list[Example]:
    """Make a scripted conversation that solves each of up to `most` training tasks, taken in shuffled order."""
    if "edit" not in config.agent.tools:
        raise RunError('demonstrations need the edit tool; add "edit" to agent.tools')
    tasks = load_tasks(config.tasks.model_copy(update={"file": source, "sets": []})).train
    examples: list[Example] = []
    say(f"Deriving demonstrations from {min(len(tasks), most or len(tasks))} training tasks")
    for task in random.Random(config.seed).sample(tasks, len(tasks)):
        if len(examples) == most:
            break
        if chat := await demonstrate(task, config):
            examples.append(_to_example(f"task {task.id}", chat, template))
    if not examples:
        raise RunError(f"no training task in {source} has a solution that edits text files; add some")
    return examples


def _successful_episodes(run: Path, tokenizer: Tokenizer, trust_remote_code: bool) -> list[Example]:
    """A run's distinct training episodes that passed.

    Their token ids are used without re-tokenising, so the model must have the same vocabulary as the run's.
    """
    with tempfile.TemporaryDirectory(prefix="swe-events-tokenizer-") as folder:
        write_companion_files(open_store(load_config(run)), Path(folder))
        if Tokenizer(Path(folder), trust_remote_code=trust_remote_code).vocabulary != tokenizer.vocabulary:
            raise RunError(f"{run} was sampled with another tokenizer; give --model one of the run's own family")
    distinct: dict[tuple[int, ...], Example] = {}
    for episode in _passed(subscribe(run, Trajectory)):
        tokens = tuple(chain.from_iterable(segment.token_ids for segment in episode.segments))
        distinct[tokens] = episode.segments
    if not distinct:
        raise RunError(f"{run} has no successful episode yet; train it further, or give a file of conversations")
    return list(distinct.values())


def _passed(episodes: Iterator[Trajectory]) -> Iterator[Trajectory]:
    return (
        episode for episode in episodes if episode.purpose == "train" and episode.verdict and episode.verdict.passed
    )
