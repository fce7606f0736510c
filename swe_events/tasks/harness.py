"""Runs inside the sandbox: execute an answer, then its tests, and report what the calls returned."""

import importlib
import json
import re
import sys
import types
from typing import Any


def main(job: dict[str, Any]) -> str:
    # Not `__main__`, so that an answer's demonstration code stays out of the way.
    answer = sys.modules["answer"] = types.ModuleType("answer")
    scope, encode, receipt = vars(answer), json.JSONEncoder(allow_nan=False).encode, job.pop("receipt")
    try:
        exec(compile(job["program"], "answer.py", "exec"), scope)
        _run_checks(job["checks"], scope)
        return encode({"receipt": receipt, "results": [eval(call, scope) for call in job["calls"]]})
    except BaseException as error:
        return encode({"receipt": receipt, "error": ascii(error)[:300]})


def _run_checks(sources: list[str], scope: dict[str, Any]) -> None:
    """Tests written for pytest or unittest only define things, and would pass any answer unless called."""
    before, scope["__name__"] = dict(scope), "__main__"
    for source in sources:
        if "unittest" in source:
            vars(importlib.import_module("unittest"))["main"] = lambda *_, **__: None  # Its cases run below.
        exec(compile(source, "tests.py", "exec"), scope)
    unittest = sys.modules.get("unittest")
    for name, value in [(name, value) for name, value in scope.items() if before.get(name) is not value]:
        if isinstance(value, types.FunctionType) and name.startswith(("test", "check")):
            if sum(len(re.findall(rf"\b{name}\b", source)) for source in sources) == 1:
                value()  # If it needs arguments this raises, which is better than passing every answer.
        elif unittest and isinstance(value, type) and issubclass(value, unittest.TestCase):
            unittest.defaultTestLoader.loadTestsFromTestCase(value).debug()
