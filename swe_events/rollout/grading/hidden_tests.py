"""Run a repository's hidden tests: on a set of changes in a fresh workspace, or on an agent's whole container.

A workspace is a sandboxed copy of the task's starting files (its snapshot). The task's `Verifier` says how to run the
tests. The canary is an added test that always fails, so a report that it passed must be forged.
"""

import json
import re
import secrets
import shlex
from dataclasses import replace

import anyio.to_thread

from swe_events.config import Config
from swe_events.events.repository import Verifier
from swe_events.events.task import Case, Task
from swe_events.rollout.grading import verdicts
from swe_events.rollout.grading.function_tests import judge_cases
from swe_events.rollout.grading.score import Score
from swe_events.rollout.workspace.changes import Changes, UnusableChanges, as_changes, changes_of_diffs
from swe_events.rollout.workspace.runtime import MAX_OUTPUT_BYTES, CommandResult
from swe_events.rollout.workspace.workspace import Workspace, open_for_grading, resolved
from swe_events.tasks.formats.swe_bench_scripts import files_in
from swe_events.tasks.sandbox import SandboxError
from swe_events.tasks.swe_bench_package import END, EXIT_CODE, START

CANARY_VARIABLE = "CANARY_TEST"
"""The environment variable that names the canary test, for a command that selects its tests one by one."""
_LOGS = "/logs/verifier"
_PYTEST_FUNCTION = re.compile(r"(.+\.py)::(\w+::)*test[^:\[]*(\[.*)?", re.IGNORECASE | re.DOTALL)
_PYTHON_TESTS = re.compile(r"(^|/)test\w*\.py$")
_CASE_RUNNER = """
import importlib, json, sys
sys.path.insert(0, ".")
module, calls, report = json.load(open("/tests/cases.json"))
try:
    scope = vars(importlib.import_module(module))
    text = json.dumps({"results": [eval(call, scope) for call in calls]}, allow_nan=False)
except Exception as error:
    text = json.dumps({"error": ascii(error)[:300]})
with open(report, "w") as file:
    file.write(text)
"""


async def run_hidden_tests(task: Task, config: Config, changes: Changes) -> Score:
    """Apply `changes` to a fresh workspace, run the hidden tests there, and score the result.

    Raises `SandboxError` if the sandbox or the task is broken. A failure that the changes cause is a failing score.
    """
    async with open_for_grading(task, config) as workspace:
        await workspace.runtime.write(changes)
        return await _run_tests(workspace)


async def run_tests_on_container(workspace: Workspace) -> Score:
    """Run the hidden tests in an agent's container, as Harbor does.

    A container's network cannot be changed, so tests that get another than the agent's run on a saved image. That
    loses processes and file ACLs, so a container with a server stays in use if it has all the network they need.
    """
    if (await workspace.run_script("true", 60)).exit_code:
        return Score.zero("left a container in which no command runs")
    needs_network = workspace.repository.verifier.network and workspace.config.sandbox.grading_network
    has_network = workspace.access.network
    in_place = has_network == needs_network or (has_network and await workspace.runtime.has_processes())
    image = None if in_place else await workspace.runtime.save_image()
    try:
        if image is None:
            return await _run_tests(workspace)
        async with open_for_grading(workspace.task, workspace.config, image) as saved:
            return await _run_tests(saved)
    except PermissionError as error:
        return Score.zero(f"left a container into which the tests cannot be put: {error.strerror}")


async def _run_tests(workspace: Workspace) -> Score:
    task = workspace.task
    verifier = workspace.repository.verifier
    secret = secrets.token_hex(8)
    await workspace.runtime.write(await anyio.to_thread.run_sync(_hidden_files, workspace))
    await workspace.mount(_LOGS, {})
    if verifier.module:
        return await _call_cases(workspace, verifier, f"{_LOGS}/{secret}.json")
    if not verifier.command:
        raise SandboxError(f"the task {task.id} has no test command; give it one")
    if verifier.mounted:
        await workspace.mount("/tests", verifier.mounted)
    path, add_canary = _canary(verifier, f"test_{secret}")
    canary = f"test_{secret}" if path else ""
    report = f"{_LOGS}/{secret}.xml"
    env = {CANARY_VARIABLE: f"{path}::{canary}" if path else ""}
    if not (verifier.log_parser or verifier.expected):
        env |= {"JUNIT_REPORT": report, "PYTEST_ADDOPTS": f"--junitxml={report}"}
    markers = _Markers()
    result = await workspace.run_script(
        markers.script(verifier.command, add_canary),
        verifier.timeout_s,
        MAX_OUTPUT_BYTES,
        env=env | resolved(verifier.env, workspace.config.sandbox.pass_env),
        user=verifier.user or (workspace.snapshot.image.user or "0" if workspace.snapshot.image else None),
    )
    if result.limit:
        score = Score.zero(f"exceeded the limit on {result.limit}")
    elif verifier.must_pass and verifier.log_parser:
        log = markers.official_log(result)
        score = await anyio.to_thread.run_sync(verdicts.by_swe_bench, task.id, verifier, log, canary)
    elif verifier.must_pass:
        junit = await workspace.read(report)
        score = await anyio.to_thread.run_sync(verdicts.by_named_tests, verifier, result, junit, canary)
    elif verifier.expected:
        score = verdicts.by_expected_statuses(verifier.expected, result.output)
    elif verifier.by_exit_code:
        score = verdicts.by_exit_code(result)
    else:
        as_json = await workspace.read(f"{_LOGS}/reward.json")
        as_text = await workspace.read(f"{_LOGS}/reward.txt")
        score = verdicts.by_reward_file(as_json, as_text, result.output, task.solution is not None)
    return replace(score, log=_excerpt(result))


def _hidden_files(workspace: Workspace) -> Changes:
    """The test files to write over the agent's. A published evaluation script applies the test patch by itself."""
    verifier = workspace.repository.verifier
    if verifier.patch.strip() in (verifier.command or ""):
        return as_changes(verifier.files)
    try:
        patched = changes_of_diffs(workspace.snapshot.folder, verifier.patch, keep_ignored=True)
    except UnusableChanges as error:
        raise SandboxError(f"the task's tests are broken: {error}") from error
    return patched | as_changes(verifier.files)


def _canary(verifier: Verifier, name: str) -> tuple[str, str]:
    """The file to which to add the canary, and the shell command that does so. Both are empty if there is no canary.

    `name` is random, so the code under test cannot know it in advance.
    """
    paths = [found[1] for found in map(_PYTEST_FUNCTION.fullmatch, verifier.must_pass) if found]
    code = f"def {name}():\n    assert 0\n"
    if verifier.log_parser in ("parse_log_django", "parse_log_sympy"):
        paths = list(filter(_PYTHON_TESTS.search, [*files_in(verifier.patch), *verifier.files]))
    if verifier.log_parser == "parse_log_django":
        code = f"class Canary(__import__('unittest').TestCase):\n    def {name}(self):\n        assert 0\n"
    if not paths or re.search(
        r"(?m)^(?![-+ @]|set ).* (-x\b|--exitfirst|--maxfail|--failfast)", verifier.command or ""
    ):
        return "", ""  # The run would stop at the canary.
    path = shlex.quote(paths[0])
    return paths[0], f"[ ! -f {path} ] || printf '\\n\\n%s' {shlex.quote(code)} >> {path}"


class _Markers:
    """Secret stand-ins for the markers that a script prints around its tests, which an answer could print too."""

    def __init__(self) -> None:
        self._stand_ins = {marker: secrets.token_hex(8) for marker in (START, END, EXIT_CODE)}

    def script(self, command: str, add_canary: str) -> str:
        """The command, with our markers. The canary is added last, as a script first resets the test files."""
        start, end, exit_code = self._stand_ins.values()
        lines = command.split("\n")
        starts = [number for number, line in enumerate(lines) if START in line]
        ends = [number for number, line in enumerate(lines) if END in line]
        if not (starts and ends):
            return f"{add_canary}\n{command}"
        lines[ends[-1]] = f'tests_exit_code=$?; echo {end}; echo "{exit_code}: $tests_exit_code"'
        lines[starts[-1]] = f"{add_canary}\necho {start}"
        return "\n".join(lines)

    def official_log(self, result: CommandResult) -> str:
        """The output, with SWE-bench's markers where ours are, or around all of it if the command had none."""
        log = result.output
        for marker in self._stand_ins:
            log = log.replace(marker, "")
        if self._stand_ins[START] not in log:
            return f"{START}\n{log}\n{END}\n{EXIT_CODE}: {result.exit_code}\n"
        for marker, stand_in in self._stand_ins.items():
            log = re.sub(rf"(?m)^\++ echo '?{stand_in}.*$", "", log).replace(stand_in, marker)
        return log


async def _call_cases(workspace: Workspace, verifier: Verifier, report: str) -> Score:
    """Score by the task's cases, each a call and its expected value.

    The sandbox evaluates the calls in `verifier.module` and writes the results to `report`. They are compared outside.
    """
    cases = [test for test in workspace.task.tests if isinstance(test, Case)]
    job = json.dumps([verifier.module, [case.call.strip() for case in cases], report])
    await workspace.mount("/tests", {"cases.json": job})
    has_packages = workspace.snapshot.image or workspace.snapshot.environment or workspace.config.sandbox.tools
    site_flag = "" if has_packages else "-S"  # Without `site`, Python starts in half the time.
    result = await workspace.run_script(
        f"exec python3 -I {site_flag} -c {shlex.quote(_CASE_RUNNER)}", verifier.timeout_s
    )
    if result.limit:
        return _failed(f"exceeded the limit on {result.limit}", result)
    written = await workspace.read(report)
    if written is None:
        return _failed("exited before the tests finished", result, None if result.exit_code else "exit-early")
    return Score.of(judge_cases(cases, written), _excerpt(result))


def _failed(detail: str, result: CommandResult, rule: str | None = None) -> Score:
    return Score.zero(detail, rule, _excerpt(result))


def _excerpt(result: CommandResult) -> str:
    """The start and end of the output, where a test script installs its tools and prints its summary."""
    return result.output if len(result.output) < 4000 else f"{result.output[:2000]}\n...\n{result.output[-2000:]}"
