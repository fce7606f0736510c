"""Context compaction: keep a long conversation within the model's context, without the harness knowing.

The harness, an external agent program, goes on sending its whole history. The model sees the opening messages, then
notes that replace the older turns, then the newer messages. The notes are the model's summary of those turns, or their
last tokens.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, takewhile

from swe_events.rollout.proxy.chat import Chat, ChatMessage
from swe_events.rollout.proxy.template import as_text

NOTES_HEADING = "Your notes on the work so far:"
LATEST_HEADING = "Since then:"
_MAX_MADE_UP_REPLY = 200
"""In characters. A longer reply in the first request is history that the harness brings."""
_MAX_CHARACTERS_PER_TOKEN = 8


@dataclass(frozen=True)
class View:
    """A request as the model will see it, with any earlier compaction applied."""

    chat: Chat
    opening: list[ChatMessage]
    """The harness's messages before the first reply. They are never compacted."""
    latest: list[ChatMessage]
    """The harness's messages after the last reply, which the model has not seen yet."""
    can_shrink: bool
    """Whether anything is left to compact: a message that is neither in `opening` nor already compacted."""

    @property
    def history(self) -> list[ChatMessage]:
        """The messages before `latest`."""
        return self.chat.messages[: len(self.chat.messages) - len(self.latest)]

    def restarted(self, notes: str, latest: str) -> Chat:
        """The compacted conversation: the opening messages, then the notes and the latest input."""
        *earlier, last = self.opening or [ChatMessage("user")]
        text = f"{NOTES_HEADING}\n{notes}\n\n{LATEST_HEADING}\n{latest}"
        if last.role == "user":  # Append to the user's message: many chat templates refuse two user messages in a row.
            ending = [ChatMessage("user", f"{last.content}\n\n{text}")]
        else:
            ending = [last, ChatMessage("user", text)]
        return replace(self.chat, messages=[*earlier, *ending])

    def restarted_within(self, limit: int, notes: str, count_tokens: Callable[[Chat], int]) -> Chat:
        """Like `restarted`, cutting the middle of the latest input until the result fits in `limit` tokens."""
        latest = transcript(self.latest)
        keep = min(len(latest), limit * _MAX_CHARACTERS_PER_TOKEN)
        while keep and count_tokens(self.restarted(notes, clipped(latest, keep))) > limit:
            keep = keep * 3 // 4
        return self.restarted(notes, clipped(latest, keep))


class Compactions:
    """An episode's compactions so far: for each compacted prefix of a conversation, the messages that replace it."""

    def __init__(self) -> None:
        self._replacements: dict[int, list[ChatMessage]] = {}
        self._first_request: list[ChatMessage] | None = None

    def view(self, chat: Chat) -> View:
        """Replace the longest prefix of `chat` that has been compacted."""
        messages = chat.messages
        keys = _prefix_keys(messages)
        covered = max((count for count, key in enumerate(keys) if key in self._replacements), default=0)
        opening = list(takewhile(lambda message: message.role != "assistant", messages))
        # Qwen Code puts a made-up reply before the task.
        first = self._first_request = self._first_request or messages
        replies = [message.content for message in first if message.role == "assistant"]
        if len(replies) == 1 and len(replies[0]) <= _MAX_MADE_UP_REPLY and messages[: len(first)] == first:
            opening = first
        return View(
            replace(chat, messages=self._replacements.get(keys[covered], []) + messages[covered:]),
            opening,
            since_last_reply(messages[covered:]),
            can_shrink=len(messages) > max(covered, len(opening)),
        )

    def add(self, request: Chat, replacement: Chat) -> None:
        """Record that `replacement` stands for the messages of `request` in any later request that starts with them."""
        self._replacements[_prefix_keys(request.messages)[-1]] = replacement.messages


def since_last_reply(messages: Sequence[ChatMessage]) -> list[ChatMessage]:
    """The messages after the last assistant message."""
    return list(takewhile(lambda message: message.role != "assistant", reversed(messages)))[::-1]


def transcript(messages: Sequence[ChatMessage]) -> str:
    """The messages as one plain text."""
    return "\n\n".join(map(as_text, messages))


def clipped(text: str, keep: int) -> str:
    """Keep `keep` characters of the start and end of `text`, with a note of how many were cut between them."""
    if len(text) <= keep:
        return text
    return f"{text[: keep - keep // 2]}\n[{len(text) - keep} characters cut]\n{text[len(text) - keep // 2 :]}"


def _prefix_keys(messages: Sequence[ChatMessage]) -> list[int]:
    """A hash of `messages[:n]` for each n from 0. Reasoning is left out, as some harnesses drop it from old turns."""
    return list(accumulate(messages, lambda key, message: hash((key, message.role, as_text(message))), initial=0))
