"""The built-in agent for repositories: it carries out tool calls until the model replies without one.

The calls run in a workspace, a sandboxed copy of the task's files. A `Session` samples and records the replies.
"""

from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import partial

from swe_events.events import Failure
from swe_events.events.task import Task
from swe_events.rollout.agents.multi_turn import WorkspaceAgent, drive
from swe_events.rollout.agents.tools import offered_tools, run_tool
from swe_events.rollout.proxy.chat import Call, Chat, ChatMessage, Refusal
from swe_events.rollout.proxy.limits import CONTEXT_EXCEEDED, LimitedSession
from swe_events.rollout.workspace.capacity import command_slot
from swe_events.rollout.workspace.workspace import Workspace

CUT_OFF = "Your reply was cut off at the length limit. Go on, more briefly."
MALFORMED = "Your tool call could not be read. Write it again."


@dataclass(frozen=True)
class ShellAgent(WorkspaceAgent):
    """Alternates between the model's replies and its tool calls, which it runs in the workspace."""

    async def act(self, workspace: Workspace, session: LimitedSession) -> Failure | None:
        return await drive(session, partial(self._converse, workspace, session))

    async def _converse(self, workspace: Workspace, session: LimitedSession) -> None:
        """Sample replies and run their tool calls, until a complete reply has no call or a request is refused."""
        messages = opening(workspace.task, self.config.agent.system_prompt)
        while True:
            try:
                reply = await session.reply(Chat(messages, offered_tools(self.config.agent)))
            except Refusal as refusal:
                if session.turns:  # Still grade the episode: the model's own replies may have caused the refusal.
                    session.end("length" if refusal.code == CONTEXT_EXCEEDED else "stop")
                else:
                    session.end("error", Failure(reason="engine_refused", detail=str(refusal)))
                return
            messages = [*messages, reply.message]
            for call in reply.message.calls:
                messages.append(ChatMessage("tool", await self._execute(workspace, session, call), call_id=call.id))
            if reply.finish_reason == "length":
                messages.append(ChatMessage("user", CUT_OFF))
            elif not reply.message.calls:
                if not session.opens_a_call(reply.message.content):
                    return
                messages.append(ChatMessage("user", MALFORMED))

    async def _execute(self, workspace: Workspace, session: LimitedSession, call: Call) -> str:
        """Run one tool call, and return what the model is shown.

        A shell command first waits until the worker has memory for it. The wait does not count towards the time limit.
        """
        async with AsyncExitStack() as slot:
            if call.name == "bash":
                with session.clock_stopped():
                    await slot.enter_async_context(command_slot(self.config.sandbox))
            return await run_tool(workspace, call, self.config.agent)


def opening(task: Task, system_prompt: str) -> list[ChatMessage]:
    """An episode's first messages: the task's, after `system_prompt` unless the task has a system message."""
    messages = [ChatMessage(message.role, message.content) for message in task.messages()]
    if system_prompt and messages[0].role != "system":
        return [ChatMessage("system", system_prompt), *messages]
    return messages
