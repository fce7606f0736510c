"""Convert SWE-smith instances to tasks. A row's `patch` puts a bug into a working image, so its reverse is the fix."""

import shlex

from swe_events.events.task import Task
from swe_events.tasks.formats.native import make_task
from swe_events.tasks.formats.rows import Row
from swe_events.tasks.formats.swe_bench import ACTIVATE, TIMEOUT_S
from swe_events.tasks.formats.swe_bench_scripts import files_in, pytest_files

_END_OF_PATCH = "END_OF_THE_BUG"


def swe_smith_task(row: Row) -> Task:
    """Convert a row. As in SWE-smith's own repositories, the agent does not see the files of the failing tests."""
    row.require("instance_id", "image_name", "patch", "fail_to_pass")
    task_id = row.identifier("instance_id")
    bug = row.text("patch").removesuffix("\n") + "\n"
    must_pass = row.texts("fail_to_pass")
    must_not_fail = row.texts("pass_to_pass")
    statement = row.text("problem_statement").strip()
    verifier = {"must_pass": must_pass, "must_not_fail": must_not_fail, "timeout_s": TIMEOUT_S}
    if commands := row.texts("test_cmd"):
        verifier |= {"command": "\n".join(commands), "log_parser": row.text("log_parser") or None}
    elif files := pytest_files(must_pass + must_not_fail):
        verifier |= {"command": f"pytest --disable-warnings --color=no --tb=no --verbose {shlex.join(files)}"}
    elif files_in(bug, ".go"):
        verifier |= {"command": "go test -v ./...", "log_parser": "parse_log_gotest"}
    elif files_in(bug, ".rs"):
        verifier |= {"command": "cargo test --verbose", "log_parser": "parse_log_cargo"}
    repository = {
        "image": row.text("image_name"),
        "workdir": "/testbed",
        "setup": ACTIVATE,
        "patch": bug,
        "hidden": [path for path in pytest_files(must_pass) if "test" in path and path not in files_in(bug)],
        "verifier": verifier,
    }
    fields = {
        "id": task_id,
        "prompt": statement or task_id,
        "solution": f"git apply --reverse <<'{_END_OF_PATCH}'\n{bug}{_END_OF_PATCH}\n",
        "split": row.take("split"),
        "repository": repository,
    }
    return make_task(row.place, fields | ({} if statement else {"unsupported": "it has no problem statement"}))
