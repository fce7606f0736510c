import gzip
import json
import shutil
import subprocess

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from examples.commit_to_instance import instance
from swe_events.config import load_config
from swe_events.errors import RunError
from swe_events.events.task import Task
from swe_events.rollout.grading.reports import from_junit, from_log, status_of
from swe_events.rollout.grading.rewards import open_grader
from swe_events.tasks.formats import read_answers, read_tasks
from tests.tasks.repositories import (
    FILES,
    NEW_TESTS,
    VERIFIER,
    WITH_PYTEST,
    harbor_folder,
    needs_bubblewrap,
    write_folder,
)

pytestmark = pytest.mark.anyio

HUMAN_EVAL = {
    "task_id": "Set/0",
    "prompt": "def twice(n):\n",
    "entry_point": "twice",
    "canonical_solution": "    return 2 * n\n",
    "test": "def check(candidate):\n    assert candidate(4) == 8\n",
}
MBPP = {
    "task_id": 700,
    "text": "Add two numbers.",
    "code": "def sum(a, b):\r\n\treturn a + b",
    "test_setup_code": "one = 1",
    "test_list": ["assert sum(one, 2) == 3", "assert sum(0, 9) == 9"],
}
SWE_BENCH = {
    "instance_id": "Owner__name-12",
    "repo": "Owner/name",
    "base_commit": "ab" * 20,
    "problem_statement": "It breaks.",
    "patch": "",
    "test_patch": "+++ b/tests/a/test_b.py\n",
    "FAIL_TO_PASS": ["tests/a/test_b.py::test_c"],
    "PASS_TO_PASS": [],
}
ROWS = [HUMAN_EVAL, MBPP, SWE_BENCH]


def read(tmp_path, content):
    (path := tmp_path / "tasks").write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    return read_tasks(path, need_tests=True)


def parquet(rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), sink := pyarrow.BufferOutputStream())
    return sink.getvalue().to_pybytes()


def in_repository(name="a", **repository):
    return {"id": name, "prompt": "p", "repository": repository}


def as_text(value):
    return json.dumps(value) if isinstance(value, list) else value


@pytest.mark.parametrize("row", ROWS, ids=["human-eval", "mbpp", "swe-bench"])
@pytest.mark.parametrize(
    "save",
    [
        lambda row: json.dumps([row], indent=2).replace("\n", "\r\n").encode("utf-16"),
        lambda row: json.dumps(row, indent=2).encode("utf-8-sig"),
        lambda row: gzip.compress(b"\r\n" + json.dumps(row).encode() + b"\r\n\r\n"),
        lambda row: parquet([row]),
        lambda row: json.dumps({key.swapcase(): as_text(value) for key, value in row.items()}).encode(),
    ],
    ids=["json-utf-16", "one-object", "gzip", "parquet", "case-and-lists-as-text"],
)
def test_published_row_reads_the_same_however_it_was_saved(tmp_path, row, save):
    assert read(tmp_path, save(row)) == read(tmp_path, row)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (json.dumps([MBPP, {"test_list": ["]"]}], indent=1).encode(), 'line 12, item 2: no "task_id"'),
        (parquet([MBPP, MBPP]), 'row 2: the id "700" is also on .* row 1'),
        (SWE_BENCH | {"FAIL_TO_PASS": None}, 'line 1: no "fail_to_pass" field'),
        (SWE_BENCH | {"FAIL_TO_PASS": ["it"], "test_patch": "+++ b/a.js\n"}, 'add "test_cmd"'),
        (HUMAN_EVAL | {"prompt": "def\xa0twice(n):\n"}, "line 1: the prompt does not parse"),
        (MBPP | {"text": " "}, 'line 1: "text" is empty'),
        (SWE_BENCH | {"problem_statement": ""}, 'line 1: "problem_statement" is empty'),
        (HUMAN_EVAL | {"entry_point": "f); g("}, "name of a function"),
        ({"id": "a", "prompt": "p", "repository": {"files": {"../a": ""}}}, "must be a relative path"),
        (in_repository(verifier={"command": "t", "must_not_fails": ["a"]}), 'line 1: .* write "must_not_fail"'),
        (in_repository(verifier={"command": "t", "timeout": 5}), 'line 1: .* write "timeout_s"'),
        (in_repository(file={"a": ""}, verifier={"command": "t"}), 'line 1: .* write "files"'),
        (gzip.compress(b"{}" * 99)[:-9], "damaged gzip"),
        (gzip.compress(b"\n\xff"), "tasks line 2: not UTF-8"),
        (b"PAR1 and no more", "damaged Parquet"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_fault_in_a_published_file_is_named_with_its_place(tmp_path, content, message):
    with pytest.raises(RunError, match=message):
        read(tmp_path, content)


def test_repository_reads_the_same_from_parquet_and_with_upper_case_keys(tmp_path):
    rows = [
        in_repository("a", files={"A.py": "a"}, verifier={"command": "t", "env": {"X": "1"}}),
        in_repository("b", files={"b.py": "b"}, setup="s", verifier={"command": "t", "must_pass": ["b"]}),
    ]
    assert read(tmp_path, parquet(rows)) == [Task(**row) for row in rows]
    shouted = in_repository("a", Files={"A.py": "a"}, VERIFIER={"Command": "t", "ENV": {"X": "1"}}, note="ours")
    assert read(tmp_path, shouted) == [Task(**rows[0])]


@given(st.data())
def test_any_value_in_a_published_row_gives_a_task_or_a_named_line(tmp_path_factory, data):
    row = data.draw(st.sampled_from(ROWS))
    value = data.draw(st.sampled_from([None, True, 3, 2.5, "", "[", "\0", "/", [], [1], ["a"], {}, {"a": 1}]))
    try:
        key = data.draw(st.sampled_from([*row, "split", "test_cmd", "install_config", "image"]))
        assert len(read(tmp_path_factory.getbasetemp(), row | {key: value})) == 1
    except RunError as error:
        assert "line 1" in str(error)


def test_tasks_without_a_repository_keep_their_hash():
    assert Task(id="t", prompt="def f(x):\n", tests=["assert f(1)"]).content_hash() == "33f50c7ac5d83d4d"


async def test_function_formats_pass_their_reference_only(tmp_path):
    async with open_grader(load_config()) as grader:
        for task in read(tmp_path, ROWS[:2]):
            wrong = task.solution.replace("*", "+").replace("a + b", "a - b")
            assert [(await grader(task, each, False)).reward for each in (task.solution, wrong)] == [1, 0]
    assert "sum(0, 9)" not in task.prompt and task.split == "train"


@pytest.mark.parametrize(
    ("fields", "image", "command"),
    [
        ({}, "docker.io/swebench/sweb.eval.x86_64.owner_1776_name-12:latest", "cacheprovider tests/a/test_b.py"),
        ({"repo": "dask/dask"}, "docker.io/xingyaoww/sweb.eval.x86_64.owner_s_name-12:latest", "pytest"),
        ({"repo": "django/django"}, "docker.io/swebench/", "--parallel 1 a.test_b"),
        ({"FAIL_TO_PASS": ["TestA"], "test_patch": "+++ b/x/a_test.go\n"}, "docker.io/swebench/", "go test -v ./x"),
        ({"image": "my/own", "eval_script": f"git checkout {'ab' * 20} a"}, "my/own", f"{'ab' * 20} a"),
        ({"repo": "./a", "image": "my/own", "eval_script": f"git checkout {'ab' * 20} a"}, "my/own", "checkout HEAD a"),
    ],
)
def test_swe_bench_row_gets_its_image_and_test_command(tmp_path, fields, image, command):
    [task] = read(tmp_path, SWE_BENCH | fields)
    assert task.repository.image.startswith(image) and command in task.repository.verifier.command


def commit_both(folder, before, after):
    for files in (before, after):
        write_folder(folder, files)
        script = "git init -q && git add -A && git -c user.name=a -c user.email=a@localhost commit -qm 'It rounds.'"
        subprocess.run(script, shell=True, cwd=folder, check=True, capture_output=True)
    return folder


@needs_bubblewrap
async def test_commit_as_a_swe_bench_instance_fails_before_its_fix_and_passes_after(tmp_path):
    fix = {"stats.py": FILES["stats.py"].replace("//", "/"), "tests/test_stats.py": NEW_TESTS}
    repository = commit_both(tmp_path / "stats", FILES, fix)
    tasks = read(tmp_path, instance(repository, "HEAD", VERIFIER["must_pass"], VERIFIER["must_not_fail"], None))
    patches = [None, tasks[0].solution, tasks[0].solution.replace("sum", "max")]
    (tmp_path / "predictions").write_text(json.dumps([{"instance_id": tasks[0].id, "model_patch": p} for p in patches]))
    async with open_grader(load_config(None, [WITH_PYTEST])) as grader:
        scores = [await grader(a.task, a.completion, False) for a in read_answers(tmp_path / "predictions", tasks)]
    assert [score.reward for score in scores] == [0, 1, 0]
    assert scores[0].detail == "tests/test_stats.py::test_two failed" and "does not apply" in scores[2].detail


@needs_bubblewrap
@pytest.mark.skipif(not shutil.which("node", path="/usr/bin:/usr/local/bin"), reason="the system has no Node.js")
async def test_instance_in_another_language_is_read_from_its_runners_log(tmp_path):
    test = "require('node:test')('adds two', () => require('assert').equal(require('./add')(1), 3))\n"
    before, after = ({"add.js": f"module.exports = n => n + {n}\n"} for n in (1, 2))
    repository = commit_both(tmp_path / "add", before, after | {"add.test.js": test})
    [task] = read(tmp_path, instance(repository, "HEAD", ["adds two"], [], "node --test-reporter=tap add.test.js"))
    async with open_grader(load_config()) as grader:
        assert [(await grader(task, each, False)).reward for each in ("", task.solution)] == [0, 1]


@needs_bubblewrap
async def test_file_of_the_test_patch_arrives_even_if_the_repository_ignores_it():
    verifier = {
        "patch": "--- /dev/null\n+++ b/expected.log\n@@ -0,0 +1 @@\n+42\n",
        "command": "cmp expected.log answer && echo 'ok 1 same'",
        "must_pass": ["same"],
    }
    task = Task(id="t", prompt="p", repository={"files": {".gitignore": "*.log\n"}, "verifier": verifier})
    answers = ["echo 42 > answer", "echo 7 | tee answer expected.log"]
    async with open_grader(load_config()) as grader:
        assert [(await grader(task, each, False)).reward for each in answers] == [1, 0]


@needs_bubblewrap
async def test_harbor_task_passes_with_its_own_solution(tmp_path):
    harbor_folder(tmp_path / "set" / "count")
    [task] = read_tasks(tmp_path / "set", need_tests=True)
    assert (task.id, task.prompt) == ("count", "Write the number of lines of data.txt to count.txt.")
    assert Task.model_validate_json(task.model_dump_json(exclude_defaults=True)) == task
    async with open_grader(load_config()) as grader:
        rewards = [(await grader(task, each, False)).reward for each in (task.solution, "", "echo 4 > count.txt")]
    assert rewards == [1, 0, 0]


def test_task_folders_name_their_image_or_what_is_not_supported(tmp_path):
    dockerfile = "FROM base\nWORKDIR /srv\nworkdir site\n"
    harbor_folder(tmp_path / "a", "[environment]\nallow_internet = false", **{"environment/Dockerfile": dockerfile})
    old = {"task.yaml": "instruction: Do it.", "Dockerfile": dockerfile, "run-tests.sh": "", "solution.sh": "true"}
    write_folder(tmp_path / "b", old)
    new, old = (task.repository for task in read_tasks(tmp_path, need_tests=True))
    assert (new.workdir, new.verifier.network, list(new.build)) == ("/srv/site", False, ["Dockerfile", "data.txt"])
    assert (list(old.build), list(old.verifier.mounted)) == (["Dockerfile"], ["run-tests.sh"])
    harbor_folder(tmp_path / "c", **{"environment/docker-compose.yaml": ""})
    for need_tests in (True, False):
        with pytest.raises(RunError, match=r"c: this task cannot run here, as it needs Docker Compose"):
            read_tasks(tmp_path, need_tests=need_tests)


@pytest.mark.parametrize(
    ("log", "test", "status"),
    [
        ("    --- PASS: TestA/b_c (0.00s)", "TestA/b_c", "passed"),
        ("--- FAIL: TestA (0.00s)\n--- PASS: TestA (0.00s)", "TestA", "failed"),
        ("test io::reads ... ignored, slow", "io::reads", "skipped"),
        ("test_a (m.C.test_a) ... ok", "test_a (m.C)", "passed"),
        ("test_a (m.C)\nIts docstring. ... ok", "Its docstring.", "passed"),
        ("test_a (m.C) ... ok\nFAIL: test_a (m.C) (n=1)", "test_a (m.C)", "failed"),
        ("test_sum ok                    [OK]", "test_sum", "passed"),
        ("not ok 3 - it adds", "it adds", "failed"),
        ("  ✓ it adds (3 ms)", "it adds", "passed"),
        ("[       OK ] Suite.Adds (0 ms)", "Suite.Adds", "passed"),
        ("all is well", "it adds", None),
    ],
)
def test_runners_logs_are_read(log, test, status):
    assert status_of(test, from_log(log)) == status


def test_pytest_id_is_found_in_a_report_even_if_cut_at_a_space():
    report = b'<a><testcase classname="t.m.C" name="test_x[a::b c]"/><testcase name="y"><error/></testcase></a>'
    tests = ["t/m.py::C::test_x[a::b", "t/m.py::C::test_x[a::b c]", "t/m.py::C::test_x[a", "y"]
    assert [status_of(test, from_junit(report)) for test in tests] == ["passed", "passed", None, "failed"]
