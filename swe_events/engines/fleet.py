"""A worker's view of its engines: sample from one that is fresh enough, and ride out failures."""

import time
from collections.abc import Sequence

import anyio
import structlog

from swe_events.engines.client import EngineClient, EngineUnavailable, Generation
from swe_events.errors import RunError
from swe_events.events import Sampling

log = structlog.get_logger(__name__)


class Fleet:
    def __init__(self, engines: Sequence[EngineClient], timeout_s: float) -> None:
        self._engines = engines
        self._timeout_s = timeout_s
        self._waiting = anyio.Lock()
        self._turn = 0

    async def generate(
        self, prompt: list[int], samplings: Sequence[Sampling], stop: list[str], min_version: int
    ) -> list[Generation]:
        """All of a group's episodes go to one engine, which computes their prompt once."""
        deadline = None
        while True:
            try:
                engine, version = await self._fresh_engine(min_version)
                return await engine.generate(prompt, samplings, stop, version)
            except EngineUnavailable as error:
                deadline = deadline or time.monotonic() + self._timeout_s
                if time.monotonic() > deadline:
                    raise RunError(f"{error}, for {self._timeout_s:g} s; check the engine's log") from error
                log.warning("sampling again", reason=str(error))
                await anyio.sleep(0.5)

    async def _fresh_engine(self, min_version: int) -> tuple[EngineClient, int]:
        async with self._waiting:  # One group polls for all, and they start in the order they came.
            started = time.monotonic()
            while (waited := time.monotonic() - started) < self._timeout_s:
                for _ in self._engines:
                    self._turn += 1
                    engine = self._engines[self._turn % len(self._engines)]
                    try:
                        if (version := await engine.version()) is not None and version >= min_version:
                            return engine, version
                    except EngineUnavailable:
                        continue
                await anyio.sleep(min(1, 0.05 + waited / 20))
        urls = ", ".join(engine.url for engine in self._engines[:3])
        raise RunError(
            f"no engine ({urls}) served version {min_version} or later within {self._timeout_s:g} s; "
            "check that the engine and its controller are running"
        )
