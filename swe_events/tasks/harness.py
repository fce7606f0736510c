"""Runs inside the sandbox: execute an answer, then its tests, and report what the calls returned."""

import json
import sys
import types
from typing import Any


def main(job: dict[str, Any]) -> str:
    # Not `__main__`, so that an answer's demonstration code stays out of the way.
    answer = sys.modules["answer"] = types.ModuleType("answer")
    scope, encode, receipt = vars(answer), json.JSONEncoder(allow_nan=False).encode, job.pop("receipt")
    try:
        exec(compile(job["program"], "answer.py", "exec"), scope)
        for check in job["checks"]:
            _run_check(check, scope)
        return encode({"receipt": receipt, "results": [eval(call, scope) for call in job["calls"]]})
    except BaseException as error:
        return encode({"receipt": receipt, "error": ascii(error)[:300]})


def _run_check(source: str, scope: dict[str, Any]) -> None:
    """Tests written for pytest or unittest only define things, and would pass any answer unless called."""
    before = dict(scope)
    exec(compile(source, "tests.py", "exec"), scope)
    unittest = sys.modules.get("unittest")
    for name, value in list(scope.items()):
        if before.get(name) is value:
            continue
        if isinstance(value, types.FunctionType) and name.startswith("test") and not value.__code__.co_argcount:
            value()
        elif unittest and isinstance(value, type) and issubclass(value, unittest.TestCase):
            unittest.defaultTestLoader.loadTestsFromTestCase(value).debug()
