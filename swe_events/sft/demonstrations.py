"""Demonstrations for SFT: scripted conversations in which the built-in agent's tools apply a task's known solution.

Every tool call is really run, so its result is what the agent would see.
"""

import difflib
import re
import shlex
from collections.abc import Iterator

from swe_events.config import Config
from swe_events.events.task import Task
from swe_events.rollout.agents.shell import opening
from swe_events.rollout.agents.tools import offered_tools, run_tool
from swe_events.rollout.grading.answers import changes_of_answer
from swe_events.rollout.proxy.chat import Call, Chat, ChatMessage
from swe_events.rollout.workspace.changes import Changes, Entry, UnusableChanges, read_entry
from swe_events.rollout.workspace.workspace import open_workspace

LAST_REPLY = "Done."
_WORD = re.compile(r"\w+|[<>=!+*/|&-]+|\s+|.", re.DOTALL)


async def demonstrate(task: Task, config: Config) -> Chat | None:
    """A conversation that views each place that the task's solution changes, edits it, and stops.

    None if the task has no repository or no solution, or if the `edit` tool cannot make the same changes.
    """
    if not (task.repository and task.solution):
        return None
    async with open_workspace(task, config) as workspace:
        try:
            solved, _ = await changes_of_answer(task.solution, workspace)
        except UnusableChanges:
            return None
    if not solved or not all(entry and entry.is_text for entry in solved.values()):
        return None
    messages = opening(task, config.agent.system_prompt)
    async with open_workspace(task, config) as workspace:
        originals = {path: read_entry(workspace.snapshot.folder, path) for path in solved}
        for number, call in enumerate(_calls(task, originals, solved)):
            if call.name in config.agent.tools:
                call = Call(call.name, call.arguments, f"call{number:05d}")
                result = await run_tool(workspace, call, config.agent)
                messages += [ChatMessage("assistant", calls=(call,)), ChatMessage("tool", result, call_id=call.id)]
        if await workspace.changes() != solved:
            return None
    return Chat([*messages, ChatMessage("assistant", LAST_REPLY)], offered_tools(config.agent), config.agent.thinking)


def _calls(task: Task, originals: Changes, solved: Changes) -> Iterator[Call]:
    """The tool calls that turn `originals` into `solved`, with a `grep` for each function that the task names."""
    statement = task.prompt_text()
    for path, fixed in solved.items():
        assert fixed
        original = originals[path]
        if not original or not original.content:
            yield Call("edit", {"path": path, "old": "", "new": fixed.content.decode()})
            continue
        for name in re.findall(rf"{re.escape(path)}, function (?:\w+\.)*(\w+)", statement):
            yield Call("bash", {"command": shlex.join(["grep", "-n", f"def {name}(", path])})
        for line, old, new in replacements(original, fixed):
            yield Call("view", {"path": path, "line": line})
            yield Call("edit", {"path": path, "line": line, "old": old, "new": new})


def replacements(before: Entry, after: Entry) -> Iterator[tuple[int, str, str]]:
    """Yield `(line number, old text, new text)` edits that turn `before` into `after` when applied in order."""
    old_lines = before.lines()
    new_lines = after.lines()
    for change, start, end, new_start, new_end in difflib.SequenceMatcher(None, old_lines, new_lines).get_opcodes():
        if change == "equal":
            continue
        if change == "insert" and start:  # An edit needs some old text, so include a neighbouring line.
            start -= 1
            new_start -= 1
        elif change == "insert":
            end += 1
            new_end += 1
        old = "".join(old_lines[start:end])
        new = "".join(new_lines[new_start:new_end])
        if end - start == 1:
            old, new = _shortest_edit(old, new)
        yield new_start + 1, old, new


def _shortest_edit(line: str, new_text: str) -> tuple[str, str]:
    """Trim a one-line edit to the words that differ, keeping both texts non-blank and the old one unique in `line`."""
    old = _WORD.findall(line)
    new = _WORD.findall(new_text)
    shortest = min(len(old), len(new))
    # Count the words that `old` and `new` share at the start (`head`) and at the end (`tail`).
    head = next((place for place in range(shortest) if old[place] != new[place]), shortest)
    tail = next((place for place in range(shortest - head) if old[-1 - place] != new[-1 - place]), shortest - head)
    while True:
        old_part = "".join(old[head : len(old) - tail])
        new_part = "".join(new[head : len(new) - tail])
        is_clear = old_part.strip() and new_part.strip() and line.count(old_part) == 1
        if is_clear or not (head or tail):
            return old_part, new_part
        if head:
            head -= 1
        else:
            tail -= 1
