"""Admission of episodes by the engines' KV cache, so that contexts in progress do not evict one another."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import anyio

from swe_events.rollout.proxy.session import Session

_WEIGHT_OF_LATEST = 0.05


class KvBudget:
    """Lets an episode start only if its context is likely to fit beside those in progress. One may always start."""

    def __init__(self, tokens: int | None) -> None:
        self._tokens = tokens
        self._sessions: set[Session] = set()
        self._usual: float | None = None
        """A moving average of finished episodes' longest contexts."""
        self._ended = anyio.Event()
        self._queue = anyio.Lock()

    @asynccontextmanager
    async def admitting(self, session: Session) -> AsyncIterator[None]:
        """Wait for room, and hold it for the block. Until an episode has ended, each counts as a full context."""
        if self._tokens is None:
            yield
            return
        async with self._queue:
            while self._sessions and sum(map(self._expected, [*self._sessions, session])) > self._tokens:
                await self._ended.wait()
            self._sessions.add(session)
        try:
            yield
        finally:
            self._sessions.remove(session)
            if session.turns:
                usual = self._usual or session.longest_context
                self._usual = usual + _WEIGHT_OF_LATEST * (session.longest_context - usual)
            self._ended.set()
            self._ended = anyio.Event()

    def _expected(self, session: Session) -> float:
        return max(session.longest_context, self._usual or session.context_tokens)
