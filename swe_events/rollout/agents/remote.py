"""Episodes for harnesses (external agent programs) that run on other machines and call the model through our proxy.

A launcher is the user's own program: it claims an episode over HTTP, runs a harness on it, and posts the result.
"""

import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Annotated

import anyio
from pydantic import BaseModel, Field, ValidationError
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from swe_events.errors import first_problem
from swe_events.events import Failure, Verdict
from swe_events.events.episodes import MAX_REWARD
from swe_events.events.task import Task
from swe_events.rollout.agents.multi_turn import MultiTurnAgent, drive
from swe_events.rollout.grading.rewards import Score
from swe_events.rollout.proxy.chat import Refusal
from swe_events.rollout.proxy.limits import LimitedSession
from swe_events.rollout.proxy.server import Endpoint, Proxy, json_reply
from swe_events.service.admin_key import has_bearer_token

CLAIM_WAIT_S = 20


class HarnessResult(BaseModel, extra="forbid"):
    """What a launcher posts when its harness ends: a completion to grade, a reward it computed, or an error."""

    completion: str | None = None
    reward: Annotated[float, Field(ge=-MAX_REWARD, le=MAX_REWARD)] | None = None
    error: Annotated[str, Field(min_length=1)] | None = None


@dataclass
class Lease:
    """An episode that is offered to launchers, and its result once one has been posted."""

    task: Task
    endpoint: Endpoint
    result: HarnessResult | None = None
    claimed: anyio.Event = field(default_factory=anyio.Event)
    returned: anyio.Event = field(default_factory=anyio.Event)


class EpisodeQueue:
    """The HTTP routes on which launchers claim episodes and post results.

    Both routes need the launchers' API key. A harness is not given that key, so the model cannot post its own reward.
    """

    def __init__(self, key: str) -> None:
        self._key = key
        self._offers, self._claims = anyio.create_memory_object_stream[Lease](math.inf)
        self._leases: dict[str, Lease] = {}

    def routes(self) -> list[Route]:
        return [
            Route("/episodes", self._claim, methods=["POST"]),
            Route("/episodes/{episode}/result", self._take_result, methods=["POST"]),
        ]

    @asynccontextmanager
    async def leasing(self, task: Task, endpoint: Endpoint) -> AsyncIterator[Lease]:
        """Offer an episode, and wait until a launcher claims it. A result can be posted until the block ends."""
        lease = Lease(task, endpoint)
        self._leases[endpoint.episode] = lease
        try:
            self._offers.send_nowait(lease)
            await lease.claimed.wait()
            yield lease
        finally:
            del self._leases[endpoint.episode]

    async def _claim(self, http: Request) -> Response:
        """Long-poll for an episode. Replies 204 if none is offered within `CLAIM_WAIT_S`."""
        self._check_key(http)
        with anyio.move_on_after(CLAIM_WAIT_S) as waiting:
            lease = await self._claims.receive()
            while lease.endpoint.episode not in self._leases:  # Skip episodes that were cancelled while queued.
                lease = await self._claims.receive()
        if waiting.cancelled_caught:
            return Response(status_code=204)
        if await http.is_disconnected():
            self._offers.send_nowait(lease)
            return Response(status_code=204)
        lease.claimed.set()
        episode, key = lease.endpoint
        base_url = lease.endpoint.base_url(str(http.base_url).rstrip("/"))
        task = lease.task.model_dump(mode="json", exclude_defaults=True)
        return json_reply({"episode": episode, "base_url": base_url, "api_key": key, "task": task})

    async def _take_result(self, http: Request) -> Response:
        self._check_key(http)
        try:
            result = HarnessResult.model_validate_json(await http.body() or b"{}")
        except ValidationError as error:
            raise Refusal(first_problem(error)) from error
        lease = self._leases.get(http.path_params["episode"])
        if not lease or lease.result:
            raise Refusal("this episode is over, or never was", "episode_over", 404)
        lease.result = result
        lease.returned.set()
        return Response(status_code=204)

    def _check_key(self, http: Request) -> None:
        if not has_bearer_token(http.headers, self._key):
            raise Refusal("send the proxy's SWE_EVENTS_PROXY_KEY as a bearer token", "invalid_api_key", 401)


@dataclass(frozen=True)
class RemoteAgent(MultiTurnAgent):
    """Offers each episode to the launchers, serves its harness's requests, and scores the posted result."""

    proxy: Proxy
    episode_queue: EpisodeQueue

    async def work(self, task: Task, session: LimitedSession) -> tuple[str, Score]:
        """Have a launcher run one episode. Returns the completion and its score.

        A posted reward is used as it is. Otherwise the posted completion is graded, or else the model's last reply.
        An error gives no reward. If no result is posted in time, the reward is 0.
        """
        session.untrained = self.config.agent.untrained
        with self.proxy.serving(session) as endpoint:
            async with self.episode_queue.leasing(task, endpoint) as lease:
                failure = await drive(session, lease.returned.wait)
                # If the turn limit ended the session, keep waiting: the launcher has yet to post the result.
                if not failure and session.finish_reason == "length":
                    with anyio.move_on_after(session.seconds_left()):
                        await lease.returned.wait()
        if lease.result and lease.result.error:
            failure = session.failure or Failure(reason="harness_error", detail=lease.result.error[:1000])
        if failure:
            return "", Score(None, failure=failure)
        result = lease.result
        if not result:
            return "", Score(0.0, Verdict(passed=False, detail="no result came within agent.timeout_s"))
        if result.reward is None:
            return await self.grade_answer(task, session, result.completion)
        completion = session.last_reply().content if result.completion is None else result.completion
        return completion, Score(result.reward, Verdict(passed=result.reward >= 1))
