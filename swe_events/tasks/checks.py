"""Static checks that a task's tests can both pass and fail. If they cannot, the reward is useless or misleading.

A test is either a `Case` (a call and its expected value) or Python source. A repository task's `verifier` says how to
run its hidden tests.
"""

import ast
import difflib
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from swe_events.events.task import Case, Task
from swe_events.tasks.swe_bench_package import parser_names

_EXITS = ("exit", "quit", "sys.exit", "os._exit")


def runnable_checks(tests: Sequence[Case | str]) -> list[str]:
    """Return the source of each test that is not a `Case`, with a call appended for each uncalled test function."""
    sources = [test for test in tests if isinstance(test, str)]
    trees = [ast.parse(source) for source in sources]
    checks = []
    for source, tree in zip(sources, trees, strict=True):
        calls = [f"{function.name}()" for function in _uncalled(tree, trees) if not _needs_arguments(function)]
        checks.append("\n".join([source, *calls]))
    return checks


def find_flaw(task: Task, *, need_tests: bool) -> str | None:
    """Say why a task cannot be used, or return None if no flaw is found. Runs none of the task's code.

    `need_tests` is False when a user's reward function does the scoring, and then the tests are not checked.
    """
    if task.repository and (reason := (task.model_extra or {}).get("unsupported")):
        return f"this task cannot run here, as {reason}; leave it out, as `swe-events tasks check` does"
    if not need_tests:
        return None
    if task.repository is None:
        with warnings.catch_warnings(action="ignore"):
            return _flaw_in(task.tests)
    verifier = task.repository.verifier
    if verifier.module:
        are_cases = all(isinstance(test, Case) for test in task.tests)
        return _flaw_in(task.tests) if are_cases else 'with a module, "tests" must be calls and what they expect'
    if not verifier.command:
        return 'nothing says how to run the tests; add "test_cmd" to a published row, or a verifier to your own'
    if verifier.log_parser and verifier.log_parser not in parser_names():
        similar = difflib.get_close_matches(verifier.log_parser, parser_names(), n=3, cutoff=0)
        return f"SWE-bench has no parser {verifier.log_parser}; the nearest are {', '.join(similar)}"
    if (verifier.log_parser or verifier.patch) and not (
        verifier.must_pass or verifier.by_exit_code or verifier.expected
    ):
        return "no test has to pass, so the fix is not tested; name one in FAIL_TO_PASS or must_pass"
    return None


def _flaw_in(tests: Sequence[Case | str]) -> str | None:
    """Say why these tests could never pass, never fail or never run. None if no such flaw is found."""
    cases = [test for test in tests if isinstance(test, Case)]
    try:
        trees = [ast.parse(test) for test in tests if isinstance(test, str)]
        for case in cases:
            ast.parse(case.call.strip(), mode="eval")
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        return f"a test is not valid Python ({error}), so no answer could pass"
    if not cases and not any(tree.body for tree in trees):
        return '"tests" is empty, so every answer would pass; add a test'
    if any(_holds_huge_number(case.expect) for case in cases):
        return '"expect" has a number too large for JSON to keep exact; write that test as an assert'
    for tree in trees:
        for function in _uncalled(tree, trees):
            if _needs_arguments(function) and (function.name == "check" or function.name.startswith("test")):
                return f"nothing calls {function.name}, which needs arguments; add a call to it"
        for node in ast.walk(tree):
            if flaw := _flaw_in_node(node):
                return flaw
    return None


def _flaw_in_node(node: ast.AST) -> str | None:
    match node:
        case ast.Expr(ast.Compare() | ast.BoolOp() | ast.UnaryOp()):
            return f'the test "{ast.unparse(node)[:60]}" can never fail; put assert before it'
        case ast.Assert(ast.Tuple([_, *_])):
            return f'the test "{ast.unparse(node)[:60]}" can never fail, as a tuple is true; remove its brackets'
        case ast.Call(function) if ast.unparse(function) in _EXITS:
            return "a test exits, which counts as a failure whatever the code; use assert"
        case ast.AsyncFunctionDef(name) if name.startswith("test"):
            return f"{name} is async, and would never run; make it a plain function"
        case ast.ClassDef(name, bases=[] | [ast.Name("object")]) if name.startswith("Test"):
            return f"the tests in {name} would never run; derive it from unittest.TestCase"
        case ast.Import(aliases):
            return _flaw_in_imports([alias.name for alias in aliases])
        case ast.ImportFrom(module, level=level):
            return _flaw_in_imports(["." * level + (module or "")])
    return None


def _flaw_in_imports(modules: list[str]) -> str | None:
    for module in modules:
        if module.partition(".")[0] not in sys.stdlib_module_names:
            return f"a test imports {module}, but the sandbox has only the standard library"
    return None


def _uncalled(tree: ast.Module, all_trees: list[ast.Module]) -> list[ast.FunctionDef]:
    """The top-level `test*` and `check*` functions in `tree` that none of `all_trees` refers to."""
    used = {node.id for module in all_trees for node in ast.walk(module) if isinstance(node, ast.Name)}
    functions = (node for node in tree.body if isinstance(node, ast.FunctionDef))
    return [node for node in functions if node.name.startswith(("test", "check")) and node.name not in used]


def _needs_arguments(function: ast.FunctionDef) -> bool:
    return len(function.args.posonlyargs + function.args.args) > len(function.args.defaults)


def _holds_huge_number(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_holds_huge_number, value.values() if isinstance(value, dict) else value))
    return isinstance(value, float) and abs(value) >= 2**63
