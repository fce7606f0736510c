"""An episode's journal: a record of each turn as it happens, from which another worker can go on with the episode.

That worker starts the agent again. While its requests have recorded replies, it gets those, and so repeats its tool
calls. With the last recorded turn, the repository's files are set to what they were then. A record holds only what its
turn added, so its size does not grow with the episode.
"""

import os
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Self

import anyio
import numpy as np
import orjson
import xxhash
import zstandard
from pydantic import BaseModel, ConfigDict

from swe_events.engines.generation import Generation
from swe_events.events import KeepSets, VersionSpan
from swe_events.events.episodes import Turn
from swe_events.events.routing import to_smallest_uint
from swe_events.events.segments import common_length
from swe_events.rollout.proxy.chat import Chat, ChatMessage
from swe_events.rollout.proxy.recording import Prompt, Routed, TurnNode
from swe_events.rollout.workspace.changes import Changes, Entry, UnusableChanges, read_entry
from swe_events.rollout.workspace.workspace import Workspace


class Stored(BaseModel):
    """What an episode keeps in the store, as compressed JSON."""

    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64", use_attribute_docstrings=True)

    def to_bytes(self) -> bytes:
        return zstandard.compress(self.model_dump_json().encode())

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        return cls.model_validate_json(zstandard.decompress(data))


class _File(Stored):
    """A file that has changed since the turn before."""

    path: bytes
    content: bytes | None
    """None if it was deleted."""
    mode: int = 0


class TurnRecord(Stored):
    """One sampled turn. Its messages, text and tokens leave out the start that they share with those of `base`."""

    version: Literal[1] = 1
    kind: Literal["reply", "summary"]
    outline: str
    """A hash of the request's roles and of the model's own messages in it, which stay the same if tools run again."""
    exact: str
    """A hash of all the request's messages."""
    base: int | None
    """An earlier record, by its number. So are `parent` and `routed_turn`."""
    shared: tuple[int, int, int]
    messages: list[ChatMessage]
    text: str
    new_token_ids: list[int]
    parent: int | None
    message_count: int
    routed_turn: int | None
    routed_inputs: int
    token_ids: list[int]
    log_probs: list[float]
    keep_sets: list[list[int]]
    versions: list[VersionSpan]
    finish_reason: str
    experts: bytes | None
    """As little-endian 16-bit numbers."""
    experts_shape: list[int]
    reply: ChatMessage
    stop_string: str | None
    engine: str | None
    files: list[_File]


@dataclass(frozen=True)
class SampledTurn:
    """What the model was given in one turn, and what it sampled."""

    kind: Literal["reply", "summary"]
    messages: list[ChatMessage]
    """The conversation as the model saw it, after any compaction."""
    prompt: Prompt
    generation: Generation
    reply: ChatMessage
    stop_string: str | None = None
    """The stop string at which the reply was cut, if any."""
    engine: str | None = None


class _Whole(NamedTuple):
    """A record's messages, text and tokens, with what they share put back."""

    messages: list[ChatMessage]
    text: str
    new_token_ids: list[int]


class Journal:
    """Writes an episode's turns through `append`, and gives back the `earlier` ones, from before a worker took over."""

    def __init__(
        self, append: Callable[[TurnRecord, Turn], Awaitable[None]], earlier: Sequence[TurnRecord] = ()
    ) -> None:
        self.workspace: Workspace | None = None
        """The workspace whose files are recorded with each turn, if the episode has one."""
        self._append = append
        self._earlier = earlier
        self._unused: defaultdict[str, list[int]] = defaultdict(list)
        """The numbers of the earlier records that have not been given back, by their outline."""
        self._wholes: list[_Whole] = []
        self._numbers: dict[TurnNode, int] = {}
        self._nodes: dict[int, TurnNode] = {}
        self._files: Changes = {}
        """Every file that any record has, as the latest has it."""
        self._one_at_a_time = anyio.Lock()
        for number, record in enumerate(earlier):
            self._unused[record.outline].append(number)
            self._wholes.append(self._made_whole(record))
            self._files |= _as_changes(record.files)

    async def write(self, request: Chat, turn: SampledTurn, node: TurnNode, readable: Turn) -> None:
        """Record a turn that answers `request`. Call it right after adding the turn's `node` to the recording."""
        with anyio.CancelScope(shield=True):  # A later turn may refer to this one.
            async with self._one_at_a_time:
                files = await self._changed_files()
                record = await anyio.to_thread.run_sync(self._record, request, turn, files)
                await self._append(record, readable)
                self._files |= files
                self._wholes.append(self._made_whole(record))
                self._note(len(self._wholes) - 1, node)

    async def repeat(self, request: Chat, add: Callable[[SampledTurn], TurnNode]) -> SampledTurn | None:
        """If this request was answered before, pass each of those turns to `add`, and return the last: the reply."""
        if not any(self._unused.values()):
            return None
        outline, exact = _hashes(request)
        unused = self._unused[outline]
        replies = [number for number in unused if self._earlier[number].kind == "reply"]
        # Prefer the very same request, as subagents that run side by side have the same outline.
        last = min(replies, key=lambda number: self._earlier[number].exact != exact, default=None)
        if last is None:
            return None
        numbers = [n for n in unused if n <= last and self._earlier[n].exact == self._earlier[last].exact]
        needed = {each for n in numbers for each in (self._earlier[n].parent, self._earlier[n].routed_turn)}
        if not needed <= {None, *numbers, *self._nodes}:
            return None
        for number in numbers:
            unused.remove(number)
            turn = self._as_turn(number)
            self._note(number, add(turn))
        if last == len(self._earlier) - 1 == len(self._wholes) - 1:
            await self._restore_files()
        return turn

    def _note(self, number: int, node: TurnNode) -> None:
        self._numbers[node] = number
        self._nodes[number] = node

    async def _changed_files(self) -> Changes:
        """How the working directory differs from what the records have."""
        if self.workspace:
            with suppress(UnusableChanges):
                now = await self.workspace.runtime.changes()
                original = self._as_in_snapshot(self._files.keys() - now.keys())
                return {path: entry for path, entry in (original | now).items() if self._files.get(path, 0) != entry}
        return {}

    async def _restore_files(self) -> None:
        """Undo whatever the repeated tool calls did differently this time."""
        if self.workspace:
            different = await self._changed_files()
            recorded = {path: self._files[path] for path in different.keys() & self._files.keys()}
            with suppress(PermissionError):
                await self.workspace.runtime.write(self._as_in_snapshot(different.keys() - recorded.keys()) | recorded)

    def _as_in_snapshot(self, paths: set[str]) -> Changes:
        assert self.workspace
        return {path: read_entry(self.workspace.snapshot.folder, path) for path in paths}

    def _record(self, request: Chat, turn: SampledTurn, files: Changes) -> TurnRecord:
        prompt = turn.prompt
        generation = turn.generation
        parent = self._numbers[prompt.parent] if prompt.parent else None
        base = parent if parent is not None or not self._wholes else len(self._wholes) - 1
        earlier = self._whole_of(base)
        messages = common_length(turn.messages, earlier.messages)
        characters = common_length(prompt.text, earlier.text)
        tokens = common_length(prompt.new_token_ids, earlier.new_token_ids)
        outline, exact = _hashes(request)
        return TurnRecord(
            kind=turn.kind,
            outline=outline,
            exact=exact,
            base=base,
            shared=(messages, characters, tokens),
            messages=turn.messages[messages:],
            text=prompt.text[characters:],
            new_token_ids=prompt.new_token_ids[tokens:],
            parent=parent,
            message_count=prompt.message_count,
            routed_turn=self._numbers[prompt.routed.turn] if prompt.routed.turn else None,
            routed_inputs=prompt.routed.inputs,
            token_ids=generation.token_ids,
            log_probs=generation.log_probs,
            keep_sets=generation.keep_sets.to_lists(),
            versions=generation.versions,
            finish_reason=generation.finish_reason,
            experts=None if generation.experts is None else generation.experts.astype("<u2").tobytes(),
            experts_shape=[] if generation.experts is None else list(generation.experts.shape),
            reply=turn.reply,
            stop_string=turn.stop_string,
            engine=turn.engine,
            files=[
                _File(path=os.fsencode(path), content=entry and entry.content, mode=entry.mode if entry else 0)
                for path, entry in files.items()
            ],
        )

    def _whole_of(self, number: int | None) -> _Whole:
        return _Whole([], "", []) if number is None else self._wholes[number]

    def _made_whole(self, record: TurnRecord) -> _Whole:
        base = self._whole_of(record.base)
        messages, characters, tokens = record.shared
        return _Whole(
            base.messages[:messages] + record.messages,
            base.text[:characters] + record.text,
            base.new_token_ids[:tokens] + record.new_token_ids,
        )

    def _as_turn(self, number: int) -> SampledTurn:
        record = self._earlier[number]
        whole = self._wholes[number]
        parent, routed_turn = (None if n is None else self._nodes[n] for n in (record.parent, record.routed_turn))
        routed = Routed(routed_turn, record.routed_inputs)
        prompt = Prompt(parent, whole.text, whole.new_token_ids, record.message_count, routed)
        keep_sets = KeepSets.from_lists(record.keep_sets)
        generation = Generation(record.token_ids, record.log_probs, keep_sets, record.versions, record.finish_reason)
        if record.experts is not None:
            experts = np.frombuffer(record.experts, "<u2").reshape(record.experts_shape)
            generation = replace(generation, experts=to_smallest_uint(experts))
        return SampledTurn(
            record.kind, whole.messages, prompt, generation, record.reply, record.stop_string, record.engine
        )


def _as_changes(files: list[_File]) -> Changes:
    return {os.fsdecode(file.path): None if file.content is None else Entry(file.content, file.mode) for file in files}


def _hashes(request: Chat) -> tuple[str, str]:
    """A request's `outline` and `exact` hashes. Ids of calls, and reasoning, are left out, as harnesses change them."""
    exact = [
        (message.role, message.content.strip(), [(call.name, call.arguments) for call in message.calls])
        for message in request.messages
    ]
    outline = [message if message[0] == "assistant" else message[0] for message in exact]
    first, second = (
        xxhash.xxh3_64_hexdigest(orjson.dumps(each, option=orjson.OPT_SORT_KEYS)) for each in (outline, exact)
    )
    return first, second
