"""The single-turn agent for a model behind an OpenAI-compatible address."""

from dataclasses import dataclass

from swe_events.engines.errors import EngineRefused
from swe_events.engines.generation import Generation
from swe_events.events import Costs, Failure, Sampling
from swe_events.events.task import Task
from swe_events.rollout.agents.agent import EpisodeAgent, Rollout
from swe_events.rollout.grading.own_reward import EpisodeRecord
from swe_events.rollout.grading.rewards import Grader, Score
from swe_events.rollout.proxy.chat import Chat, ChatMessage
from swe_events.rollout.proxy.journal import Journal
from swe_events.rollout.proxy.limits import Reply
from swe_events.rollout.proxy.served_model import ServedModel


@dataclass(frozen=True)
class ServedSingleTurnAgent(EpisodeAgent):
    """Has the server continue a task's code or answer its messages, and grades the text."""

    model: ServedModel
    grader: Grader
    thinking: bool | None

    async def episode(
        self, task: Task, sampling: Sampling, min_version: int, journal: Journal | None = None
    ) -> Rollout:
        try:
            reply = await self._ask(task, sampling)
        except EngineRefused as error:
            return Rollout(sampling, Score(None, failure=Failure(reason="engine_refused", detail=str(error))), Costs())
        text = task.until_stop(reply.message.content)
        cut_off = reply.finish_reason == "length" and text == reply.message.content
        costs = Costs(prompt_tokens=reply.prompt_tokens, sampled_tokens=reply.sampled_tokens, turns=1)
        record = EpisodeRecord.of_answer(task, text, cut_off, costs)
        score = await self.grader(task, text, cut_off, None, record)
        return Rollout(sampling, score, costs, text, record.finish_reason, Generation.empty())

    async def _ask(self, task: Task, sampling: Sampling) -> Reply:
        code = task.code_prefix()
        if code is not None:
            return await self.model.complete(code, sampling, task.stop_strings())
        chat = Chat([ChatMessage(message.role, message.content) for message in task.messages()], [], self.thinking)
        return await self.model.chat(chat, sampling, sampling.max_new_tokens, task.stop_strings())
