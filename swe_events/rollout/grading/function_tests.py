"""Grade a completion's Python code by running it against its task's tests, in the sandbox.

A test is either a `Case` (a call and its expected value) or Python source, such as asserts.
"""

import ast
import builtins
import functools
import math
import re
import reprlib
import sys
import textwrap
import warnings
from typing import Any

import orjson

from swe_events.events import Verdict
from swe_events.events.task import Case, Task
from swe_events.models.reasoning import answer_of
from swe_events.tasks.checks import runnable_checks
from swe_events.tasks.sandbox import Sandbox

# Programs in `tasks/sandbox`. `harness` runs the model's code and evaluates cases. `judge` runs test source, and calls
# the model's code remotely, in a second process that runs `link`.
_HARNESS, _LINK, _JUDGE = (f"from {module} import main" for module in ("harness", "link", "judge"))
# Cheating that the sandbox detects: exiting before the tests end, an `==` that is always true, and a fake report.
_RUNTIME_RULES = ("exit-early", "equal-to-everything", "forge-results")
_FENCED_CODE = re.compile(r"^[ \t]*```[\w+-]*[ \t]*\n(.*?)(?:^[ \t]*```|\Z)", re.DOTALL | re.MULTILINE)
_DEFINITION = re.compile(r"^(?:async def|def|class) +(\w+)", re.MULTILINE)
_ONLY_IMPORTS = re.compile(r"(?:(?:import|from) [^\n]*\n|\n)+")


async def run_tests(task: Task, completion: str, sandbox: Sandbox, answer: str | None = None) -> Verdict:
    """Run the completion's code against the task's tests. `answer` is as for `code_of`.

    Raises `SandboxError` if the sandbox fails. Any failure of the model's code is returned as a failing verdict.
    """
    cases = [test for test in task.tests if isinstance(test, Case)]
    program = (task.code_prefix() or "") + code_of(task, completion, answer)
    job = {"program": program, "calls": [case.call.strip() for case in cases]}
    if len(cases) == len(task.tests):
        outcome = await sandbox.run(_HARNESS, job)
    else:  # Test code runs in a separate process, which executes none of the model's code.
        sources = tuple(test for test in task.tests if isinstance(test, str))
        job |= _judge_job(sources, tuple(job["calls"]), task.code_prefix(), task.solution or str(task.prompt))
        outcome = await sandbox.run(_JUDGE, job, peer=_LINK)
    if outcome.limit:
        return Verdict(passed=False, detail=f"exceeded the limit on {outcome.limit}")
    verdict = judge_cases(cases, outcome.output)
    if verdict.detail == "exited before the tests finished" and outcome.succeeded:
        return verdict.model_copy(update={"rule": "exit-early"})
    return verdict


def judge_cases(cases: list[Case], written: str | bytes) -> Verdict:
    """Compare the results in the sandbox's JSON report with the expected values, which never enter the sandbox."""
    try:
        report = dict(orjson.loads(written))
    except (ValueError, TypeError):
        return Verdict(passed=False, detail="no results" if written else "exited before the tests finished")
    results = report.get("results")
    error = report.get("error")
    if not isinstance(results, list) or len(results) != len(cases):
        rule = report.get("rule") if report.get("rule") in _RUNTIME_RULES else None
        return Verdict(passed=False, detail=error[:300] if isinstance(error, str) else "no results", rule=rule)
    for case, result in zip(cases, results, strict=True):
        if not _matches(result, case.expect):
            return Verdict(passed=False, detail=f"{case.call} gave {reprlib.repr(result)}"[:300])
    return Verdict(passed=True)


def code_of(task: Task, completion: str, answer: str | None = None) -> str:
    """The code to run: the whole completion if the prompt is code to continue, else the chat reply's code blocks.

    `answer` is what follows the reply's reasoning, if the caller knows the model and the prompt and so can tell.
    """
    if task.code_prefix() is not None:
        return completion
    # Skip the reasoning: code in it is not the model's final answer.
    reply = (answer_of(completion) if answer is None else answer).replace("\r\n", "\n")
    blocks = [textwrap.dedent(block) for block in _FENCED_CODE.findall(reply)]
    # Prefer blocks that have definitions or only imports. The others are usually usage examples or sample output.
    definitions = [block for block in blocks if _DEFINITION.search(block) or _ONLY_IMPORTS.fullmatch(block)]
    return "\n".join(definitions or blocks) or reply


@functools.lru_cache(maxsize=1024)
def _judge_job(
    sources: tuple[str, ...], calls: tuple[str, ...], prefix: str | None, solution_or_prompt: str
) -> dict[str, Any]:
    """Build the input for `judge`, the sandbox process that runs the test source.

    `sources` are the tests' code, `calls` are the cases' expressions, and `prefix` is the code the model continues.
    In the result, `checks` is the test code to run, `modules` the standard modules that it uses, and `given` the
    prompt's imports and helpers. `borrowed` lists the names to look up in the model's code. A built-in or a standard
    module is among them only if the task defines that name, so the model cannot replace one that the tests rely on.
    """
    with warnings.catch_warnings(action="ignore"):
        given = _given_code(prefix or "")
        checks = runnable_checks(sources)
        nodes = [node for source in (given, *checks, *calls) for node in ast.walk(ast.parse(source))]
    names = {node.id for node in nodes if isinstance(node, ast.Name) and not node.id.startswith("__")}
    dotted = {node.value.id for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name)}
    defined = set(_DEFINITION.findall(f"{prefix or ''}\n{solution_or_prompt}"))
    defined |= set(re.findall(r"`(\w+)[`(]", solution_or_prompt))
    assigned = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    assigned |= {node.arg for node in nodes if isinstance(node, ast.arg)}
    modules = (dotted & sys.stdlib_module_names) - defined - assigned
    borrowed = names - modules - (vars(builtins).keys() - defined)
    return {"given": given, "checks": checks, "modules": sorted(modules), "borrowed": sorted(borrowed)}


def _given_code(prefix: str) -> str:
    """The prompt's imports and finished helper functions, without the last definition, which the model completes."""
    starts = [found.start() for found in _DEFINITION.finditer(prefix)]
    try:
        body = ast.parse(prefix[: starts[-1] if starts else 0]).body
    except (SyntaxError, ValueError):
        return ""
    imports = [statement for statement in body if isinstance(statement, ast.Import | ast.ImportFrom)]
    plain = [statement for statement in body if isinstance(statement, ast.FunctionDef) and not statement.decorator_list]
    # Leave out functions that return nothing: they are taken to be stubs that the model will rewrite.
    helpers = [function for function in plain if _returns_value(function)]
    # If the prompt has other top-level statements, return only the imports: the helpers may depend on global state.
    is_stateless = len(imports) + len(plain) == len(body)
    return "\n".join(map(ast.unparse, imports + helpers if is_stateless else imports))


def _returns_value(function: ast.FunctionDef) -> bool:
    return any(isinstance(node, ast.Return) and node.value for node in ast.walk(function))


def _matches(result: Any, expected: Any) -> bool:
    """Equality, except that True is not 1 and floats may differ by rounding."""
    if isinstance(expected, list) and isinstance(result, list):
        return len(result) == len(expected) and all(map(_matches, result, expected))
    if isinstance(expected, dict) and isinstance(result, dict):
        return result.keys() == expected.keys() and all(_matches(result[key], expected[key]) for key in expected)
    if type(expected) is float and type(result) in (int, float):
        return math.isclose(result, expected, rel_tol=1e-9, abs_tol=1e-12)
    return isinstance(result, bool) == isinstance(expected, bool) and bool(result == expected)
