"""Runs inside the sandbox: execute an answer, then its tests, and report what the calls returned."""

import importlib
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
        scope["__name__"] = "__main__"
        for check in job["checks"]:
            _run_check(check, scope)
        return encode({"receipt": receipt, "results": [eval(call, scope) for call in job["calls"]]})
    except BaseException as error:
        return encode({"receipt": receipt, "error": ascii(error)[:300]})


def _run_check(source: str, scope: dict[str, Any]) -> None:
    before = dict(scope)
    if "unittest" in source:
        vars(importlib.import_module("unittest"))["main"] = lambda *_, **__: None  # Its cases run below.
    exec(compile(source, "tests.py", "exec"), scope)
    if unittest := sys.modules.get("unittest"):
        for value in [value for name, value in scope.items() if before.get(name) is not value]:
            if isinstance(value, type) and issubclass(value, unittest.TestCase):
                unittest.defaultTestLoader.loadTestsFromTestCase(value).debug()
