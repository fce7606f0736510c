"""Convert R2E-Gym instances to tasks. Their tests are in the image, and each must end with its expected status."""

import difflib
import re
from typing import Any

from swe_events.errors import RunError
from swe_events.events.task import Task
from swe_events.tasks.formats.native import make_task
from swe_events.tasks.formats.rows import Row, from_json_text

_TEST_PATH = re.compile(r"(^|/)([Tt]ests?/|test_[^/]*$)|_test\.py$")


def r2e_gym_task(row: Row) -> Task:
    """Convert a row. Its id is its project and its commit."""
    row.require("repo_name", "commit_hash", "docker_image", "problem_statement", "expected_output_json")
    expected = from_json_text(row.take("expected_output_json"), "{")
    if not isinstance(expected, dict) or not expected:
        raise RunError(f'{row.place}: "expected_output_json" must map the names of tests to their statuses')
    statement = row.statement("problem_statement")
    issue = re.search(r"\[ISSUE\](.*)\[/ISSUE\]", statement, re.DOTALL)
    repository = {
        "image": row.text("docker_image"),
        "workdir": "/testbed",
        "setup": 'export PATH="/testbed/.venv/bin:$PATH"',
        "hidden": ["run_tests.sh", "r2e_tests", "/r2e_tests"],
        "verifier": {
            "command": "rm -rf r2e_tests; ln -s /r2e_tests r2e_tests; bash run_tests.sh",
            "expected": {re.sub(r"\x1b\[\d+m", "", name).split(" - ")[0]: status for name, status in expected.items()},
            "timeout_s": 300,
        },
    }
    try:
        solution = _fix_in(from_json_text(row.take("parsed_commit_content") or "{}", "{"))
    except (AttributeError, KeyError, TypeError) as error:
        raise RunError(f'{row.place}: "parsed_commit_content" is not a commit as R2E-Gym writes it') from error
    fields = {
        "id": f"{row.text('repo_name')}__{row.text('commit_hash')}",
        "prompt": issue[1].strip() if issue else statement,
        "solution": solution or None,
        "split": row.take("split"),
        "repository": repository,
    }
    return make_task(row.place, fields)


def _fix_in(commit: dict[str, Any]) -> str:
    """The diff of a commit's Python files, other than tests."""
    lines: list[str] = []
    for file in commit.get("file_diffs", ()):
        path = file["header"]["file"]["path"]
        if path.endswith(".py") and not _TEST_PATH.search(path):
            old, new = (re.findall(r"[^\n]*\n|[^\n]+", file[key]) for key in ("old_file_content", "new_file_content"))
            lines += difflib.unified_diff(old, new, f"a/{path}" if old else "/dev/null", f"b/{path}")
    return "".join(line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n" for line in lines)
