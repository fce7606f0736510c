"""An agent that runs a harness: an external agent program, given by `agent.command`.

The harness runs in the episode's workspace, a sandboxed copy of the task's files. It calls the model through our
proxy, whose `Session` records the episode's tokens and enforces its limits.
"""

import math
import os
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import anyio
import structlog

from swe_events.config.agent_settings import Harness
from swe_events.errors import RunError
from swe_events.events import Failure
from swe_events.events.task import Task
from swe_events.rollout.agents.multi_turn import WorkspaceAgent, commands_of, drive
from swe_events.rollout.grading.repository import SharedScores, find_violation
from swe_events.rollout.grading.rewards import Score
from swe_events.rollout.proxy.limits import LimitedSession
from swe_events.rollout.proxy.server import Proxy
from swe_events.rollout.workspace.capacity import command_slot
from swe_events.rollout.workspace.runtime import Access
from swe_events.rollout.workspace.workspace import Workspace

log = structlog.get_logger(__name__)

PROMPT_ARGUMENT = "{prompt}"
BASE_URL = "{base_url}"
API_KEY = "{api_key}"
"""Replaced only in variables, as any user of the machine can read a command line."""
TASK_FILE, RESULT_FILE = "/episode/task.json", "/episode/result"
MAX_RESULT_BYTES = 1 << 20
_SYSTEM_FOLDERS = ("/usr", "/bin", "/sbin")


@dataclass(frozen=True)
class Program:
    """A harness's command line, its environment variables, and the paths that the sandbox must let it read."""

    arguments: list[str]
    readable: list[Path]
    env: dict[str, str]
    is_installed: bool
    """Whether the program was found on this machine. If not, a task's image may still have it."""

    @classmethod
    def of(cls, harness: Harness, import_path: Path | None) -> Self:
        """Resolve a harness's command: find the program, and make absolute each argument that names a file."""
        name, *rest = harness.command
        folders = [*filter(None, [import_path]), Path.cwd()]
        # Search our Python's folder before PATH, where a version manager may have put a shim that fails in a sandbox.
        search = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])
        on_path = None if "/" in name else shutil.which(name, path=search)
        program = Path(on_path).absolute() if on_path else _find_file(name, folders)
        files = [_find_file(argument, folders) for argument in rest]
        readable = [*harness.readable, *filter(None, files)]
        interpreter = []
        if program and "node_modules" in program.resolve().parts:
            program = program.resolve()
            name = str(program)
            readable.append(Path(*program.parts[: program.parts.index("node_modules") + 1]))
            node = _own_node(program, search)
            readable += filter(None, [node])
            interpreter = [str(node)] if node else []
        elif program and not _is_in_system(program):
            if not _venv_of(program):
                program = program.resolve()
            name = str(program)
            readable.append(_venv_of(program) or program)
        arguments = [*interpreter, name, *(str(file or argument) for file, argument in zip(files, rest, strict=True))]
        return cls(arguments, readable, _variables(harness.env), program is not None)


@dataclass(frozen=True)
class HarnessAgent(WorkspaceAgent):
    """Runs one copy of the harness for each episode. `slots` limits how many run at once."""

    harness: Harness
    program: Program
    proxy: Proxy
    slots: anyio.Semaphore

    async def work(self, task: Task, session: LimitedSession) -> tuple[str, Score]:
        """Wait for a free slot, then run and grade one episode. Raises `RunError` if the harness is not installed."""
        if not (self.program.is_installed or (task.repository and task.repository.needs_container)):
            raise RunError(f"agent.command starts with {self.program.arguments[0]}, which is no file and not on PATH")
        async with self.slots:
            return await super().work(task, session)

    def access(self) -> Access:
        return Access(reachable=[self.proxy.address, *self.harness.allow], read_only=self.program.readable)

    async def act(self, workspace: Workspace, session: LimitedSession) -> Failure | None:
        """Run the harness until it exits or the session reaches a limit."""
        prompt = "\n\n".join(message.content for message in workspace.task.messages()).replace("\0", "")
        session.untrained = self.harness.untrained
        # Write only these fields to the task file: the model can read it, and the others may reveal the solution.
        task_json = workspace.task.model_dump_json(include={"id", "prompt", "harness"})
        await workspace.mount(str(Path(TASK_FILE).parent), {Path(TASK_FILE).name: task_json})

        async def run() -> None:
            base_url = endpoint.base_url(self.proxy.origin)
            arguments = [
                prompt if argument == PROMPT_ARGUMENT else argument.replace(BASE_URL, base_url)
                for argument in self.program.arguments
            ]
            env = {
                name: value.replace(BASE_URL, base_url).replace(API_KEY, endpoint.key)
                for name, value in self.program.env.items()
            }
            env |= {"OPENAI_BASE_URL": base_url, "OPENAI_API_BASE": base_url, "OPENAI_API_KEY": endpoint.key}
            env |= {"ANTHROPIC_BASE_URL": endpoint.root_url(self.proxy.origin), "ANTHROPIC_API_KEY": endpoint.key}
            result = await workspace.run_program(
                arguments,
                math.inf,  # The session enforces the time limit.
                env=env | {"SWE_EVENTS_TASK": TASK_FILE, "SWE_EVENTS_RESULT": RESULT_FILE},
            )
            output_tail = (result.text() + result.errors).replace(endpoint.key, "KEY").strip()[-500:]
            ending = f"exited with {result.exit_code}: {output_tail}"
            if not session.turns:
                session.end("error", Failure(reason="harness_error", detail=f"before any reply, the harness {ending}"))
            elif result.exit_code:
                log.info("harness failed, and is graded as it stands", task=workspace.task.id, ending=ending)

        async with command_slot(self.config.sandbox):  # Reserve memory before the episode's time limit starts.
            with self.proxy.serving(session) as endpoint:
                return await drive(session, run)

    async def grade(self, workspace: Workspace, session: LimitedSession, shared: SharedScores) -> tuple[str, Score]:
        """Grade the repository's changes. Without a repository, grade `RESULT_FILE`, or else the last reply."""
        if workspace.task.repository:
            return await super().grade(workspace, session, shared)
        violation = await find_violation(workspace, {}, commands_of(session))
        if violation:
            return "", Score.of(violation)
        result = await workspace.read(RESULT_FILE)
        answer = None if result is None else result[:MAX_RESULT_BYTES].decode(errors="replace")
        return await self.grade_answer(workspace.task, session, answer)


def _find_file(argument: str, folders: Sequence[Path]) -> Path | None:
    """The absolute path of the file that `argument` names, in the first of `folders` that has it."""
    paths = (folder / os.path.expanduser(argument) for folder in folders)  # noqa: PTH111  Path.expanduser can raise.
    return next((Path(os.path.normpath(path.absolute())) for path in paths if os.path.isfile(path)), None)  # noqa: PTH113


def _is_in_system(program: Path) -> bool:
    return any(program.is_relative_to(folder) for folder in _SYSTEM_FOLDERS)


def _own_node(script: Path, search: str) -> Path | None:
    """The Node.js that runs a script, unless it is the system's, which would replace an image's own if mounted."""
    with script.open("rb") as file:
        node = shutil.which("node", path=search) if b"node" in file.readline(100) else None
    return Path(node).resolve() if node and not _is_in_system(Path(node).resolve()) else None


def _venv_of(program: Path) -> Path | None:
    """The virtual environment that the program is installed in, if any."""
    return program.parent.parent if (program.parent.parent / "pyvenv.cfg").exists() else None


def _variables(settings: Sequence[str]) -> dict[str, str]:
    """Parse `agent.env`: `NAME=value` sets a variable, and a bare `NAME` copies its value from our environment."""
    parts = [setting.partition("=") for setting in settings]
    for name, is_set, _ in parts:
        if not is_set and name not in os.environ:
            raise RunError(f"agent.env passes on {name}, which is not set; set it, or write {name}=value")
    return {name: value if is_set else os.environ[name] for name, is_set, value in parts}
