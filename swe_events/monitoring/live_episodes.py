"""The episodes that are in progress, from the `turns` topic."""

import heapq
from collections.abc import Callable
from dataclasses import dataclass

from swe_events.events import TurnTaken

_SHOWN = 20
_SHOWN_CHARACTERS = 200


@dataclass(frozen=True)
class LiveEpisode:
    """An episode in progress, as of its latest turn."""

    group: int
    index: int
    task_id: str
    turns: int
    at: float
    """When it took that turn."""
    action: str
    """The start of that turn's first tool call, or else of its text."""


class LiveEpisodes:
    """Keeps each episode from its first turn until it is graded, or its group is closed."""

    def __init__(self) -> None:
        self._episodes: dict[tuple[int, int], LiveEpisode] = {}

    def add(self, event: TurnTaken) -> None:
        turn = event.turn
        if turn is None:
            self._episodes.pop((event.group, event.index), None)
            return
        action = next((f"{call.name} {call.arguments}" for call in turn.tool_calls), turn.content)
        self._episodes[event.group, event.index] = LiveEpisode(
            event.group, event.index, event.task_id, event.turns, event.time.timestamp(), action[:_SHOWN_CHARACTERS]
        )

    def longest(self, is_closed: Callable[[int], bool]) -> tuple[int, list[LiveEpisode]]:
        """How many are in progress, and those with the most turns."""
        self._episodes = {key: each for key, each in self._episodes.items() if not is_closed(each.group)}
        return len(self._episodes), heapq.nlargest(_SHOWN, self._episodes.values(), key=lambda each: each.turns)
