"""Under resource limits that a scheduler has set, and that no process of ours may raise."""

import json
import subprocess

import pytest

from tests.harness import COMMAND

pytestmark = pytest.mark.integration

TESTS = [{"call": "f(1)", "expect": 2}]
REPOSITORY = {"files": {"calc.py": "def f(x):\n    return x - 1\n"}, "verifier": {"module": "calc"}}


@pytest.mark.parametrize("limit", ["--as=2000000000", "--data=3500000000", "--fsize=100000000", "--cpu=100"])
def test_functions_and_repositories_are_graded(tmp_path, limit):
    function = {"id": "f", "prompt": "def f(x):\n    return", "tests": TESTS, "completion": " x + 1"}
    bug = {
        "id": "bug",
        "prompt": "Fix.",
        "tests": TESTS,
        "repository": REPOSITORY,
        "completion": "sed -i s/-/+/ calc.py",
    }
    (rows := tmp_path / "rows.json").write_text(json.dumps([function, bug]))
    command = ["prlimit", limit, *COMMAND, "tasks", "grade", rows, rows, "--set=sandbox.cpu_s=200"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert "2 of 2 passed" in result.stdout, result.stdout + result.stderr
