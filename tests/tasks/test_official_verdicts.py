"""Our verdicts beside those of the graders that published the tasks."""

import gzip
import json
import shlex
from pathlib import Path

import pytest

from swe_events.config import load_config
from swe_events.errors import RunError
from swe_events.events.task import Task
from swe_events.rollout.grading.rewards import open_grader
from swe_events.rollout.grading.verdicts import by_reward_file, by_swe_bench
from swe_events.rollout.workspace.images import qualified
from swe_events.tasks.formats import read_tasks
from swe_events.tasks.swe_bench_package import END, EXIT_CODE, START, harness
from tests.tasks.repositories import FILES, FIX, NEW_TESTS, WITH_PYTEST, harbor_folder, needs_bubblewrap, stats_task

pytestmark = [pytest.mark.anyio, pytest.mark.integration]

LOGS = Path(__file__).parents[3] / "shared" / "data" / "swe-bench" / "verified-logs.jsonl.gz"
ROW = {"repo": "a/b", "base_commit": "ab" * 20, "problem_statement": "p", "test_patch": "+++ b/t/a_test.py\n"}
ROW |= {"instance_id": "a__b-1", "FAIL_TO_PASS": ["t/a_test.py::test_a"]}
DOCTEST = '<doctest><TestCase name="A"><SubCase name="b"><Expression success="%s"/></SubCase></TestCase></doctest>'
# For each parser of SWE-bench Multilingual: a test's name, a log with a gap, and the words for passed and failed.
SAMPLES = {
    "ant": ("a.B.testC", "    [junit] [%s] a.B.testC", "PASS", "FAIL"),
    "cargo": ("io::reads", "test io::reads ... %s", "ok", "FAILED"),
    "doctest": ("A > b", DOCTEST, "true", "false"),
    "googletest": ("Suite.Adds", "[ %s ] Suite.Adds (0 ms)", "      OK", " FAILED "),
    "gotest": ("TestA/b_c", "    --- %s: TestA/b_c (0.00s)", "PASS", "FAIL"),
    "gradle_custom": ("a.B > testC", "a.B > testC %s", "PASSED", "FAILED"),
    "immutable_js-2005": ("Map > sets", "[%s] Map > sets", "PASSED", "FAILED"),
    "immutable_js-2006": ("sets", "    %s sets (3 ms)", "✓", "✕"),
    "jekyll-8761": ("Scenario: Basic site", "Scenario: Basic site ....%s", ".", "F"),
    "jekyll-9141": (
        "TestSite#test_: A site should build",
        "TestSite#test_: A site should build.  = 0.01 s = %s",
        ".",
        "F",
    ),
    "jest": ("it adds", "  %s it adds (3 ms)", "✓", "✕"),
    "jq": ("tests/jqtest", "%s: tests/jqtest", "PASS", "FAIL"),
    "karma": ("hooks > updates", "Starting browser Chrome\n  hooks\n    %s updates\nSUMMARY:", "✔", "✖"),
    "maven": ("a.BTest#c", "+ mvnd test -B -Dtest=a.BTest#c\n[INFO] BUILD %s", "SUCCESS", "FAILURE"),
    "micropython_test": ("basics/int1.py", "%s  basics/int1.py", "pass", "FAIL"),
    "phpunit": ("Foo > It works", "Foo (A\\FooTest)\n %s It works", "✔", "✘"),
    "redis": ("SET works", "[%s]: SET works (2 ms)", "ok", "err"),
    "rspec_transformed_json": ("registers an offense", "registers an offense - %s", "passed", "failed"),
    "ruby_unit": ("test_parse", "  test_parse:\t\t%s: (0.001)", ".", "F"),
    "tap": ("should redirect", "%s 3 should redirect", "ok", "not ok"),
    "vitest": ("a.spec.ts > it adds", " %s a.spec.ts > it adds 2ms", "✓", "\N{MULTIPLICATION SIGN}"),
}


def read(tmp_path, *rows):
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    return read_tasks(tmp_path / "rows.json", need_tests=True)


async def scores(task, *answers, settings=()):
    async with open_grader(load_config(None, [WITH_PYTEST, *settings])) as grader:
        return [await grader(task, answer, False) for answer in answers]


async def rewards(task, *answers):
    return [score.reward for score in await scores(task, *answers)]


def test_markers_are_the_packages_own():
    constants = harness("constants")
    assert (constants.START_TEST_OUTPUT, constants.END_TEST_OUTPUT, constants.TEST_EXIT_CODE) == (START, END, EXIT_CODE)


@pytest.mark.skipif(not LOGS.exists(), reason="SWE-bench's logs are not in ../shared/data")
def test_real_logs_get_the_official_verdict_and_came_from_the_command_that_we_would_run(tmp_path):
    runs = [json.loads(line) for line in gzip.decompress(LOGS.read_bytes()).splitlines()]
    tasks = read(tmp_path, *(run["instance"] for run in runs))
    for task, run in zip(tasks, runs, strict=True):
        verifier = task.repository.verifier
        assert by_swe_bench(task.id, verifier, run["test_output"]).passed == run["report"]["resolved"], task.id
        ours = [word for word in shlex.split(verifier.command.split("\n")[-3]) if "WARNINGS=" not in word]
        assert f"+ {' '.join(ours)}\n" in run["test_output"], task.id
    assert len(tasks) == 49


@needs_bubblewrap
@pytest.mark.parametrize("sample", SAMPLES)
async def test_each_multilingual_parser_tells_a_pass_from_a_failure(tmp_path, sample):
    name, log, *words = SAMPLES[sample]
    parser, _, number = sample.partition("-")
    row = ROW | {"instance_id": f"a__b-{number}", "FAIL_TO_PASS": [name], "log_parser": f"parse_log_{parser}"}
    row |= {"test_patch": "", "eval_script": f"set -uxo pipefail\n: '{START}'\ncat log\n: '{END}'"}
    [task] = read(tmp_path, row)
    verifier = task.repository.verifier.model_copy(update={"in_image": False})
    tasks = [
        Task(id=task.id, prompt="p", repository={"files": {"log": log % word + "\n"}, "verifier": verifier})
        for word in words
    ]
    assert [await rewards(each, "") for each in tasks] == [[1], [0]]


@pytest.mark.parametrize(
    ("fields", "command", "parser"),
    [
        ({"repo": "dask/dask"}, "pytest -n0 -rA --color=no t/a_test.py", "parse_log_pytest"),
        (
            {"repo": "python/mypy", "test_patch": "+[case testA]\n+[case testB]"},
            "-k 'testA or testB'",
            "parse_log_pytest",
        ),
        ({"repo": "django/django", "version": "2.2"}, "python setup.py install", "parse_log_django"),
        (
            {"install_config": {"test_cmd": "pytest -rA", "log_parser": "parse_log_pytest_v2"}},
            "-rA t/a_test.py",
            "parse_log_pytest_v2",
        ),
        (
            {"language": "go", "install_config": {"test_cmd": ["a", "b"], "log_parser": "parse_log_gotest"}},
            "a\nb\n:",
            "parse_log_gotest",
        ),
    ],
)
def test_row_without_a_script_gets_its_sets_command_and_parser(tmp_path, fields, command, parser):
    verifier = read(tmp_path, ROW | fields)[0].repository.verifier
    assert command in verifier.command and verifier.log_parser == parser


def test_unknown_parser_is_refused_with_the_nearest_names(tmp_path):
    with pytest.raises(RunError, match="no parser parse_log_jango; the nearest are parse_log_django"):
        read(tmp_path, ROW | {"log_parser": "parse_log_jango"})


@pytest.mark.parametrize(
    ("name", "full"),
    [
        ("python:3.13", "docker.io/library/python:3.13"),
        ("swebench/sweb.eval.x86_64.a", "docker.io/swebench/sweb.eval.x86_64.a"),
        ("ghcr.io/a/b", "ghcr.io/a/b"),
        ("host:5000/b", "host:5000/b"),
        ("localhost/b", "localhost/b"),
    ],
)
def test_image_name_gets_the_registry_that_docker_would_use(name, full):
    assert qualified(name) == full


@needs_bubblewrap
async def test_diff_is_applied_as_loosely_as_swe_bench_applies_it():
    diff = "--- a/stats.py\n+++ b/stats.py\n@@ -7,2 +7,2 @@\n def average(numbers):\n"
    diff += "-    return sum(values) // len(values)\n+    return sum(values) / len(values)\n"
    assert await rewards(stats_task(), diff, diff.replace("-    return sum", "-    return max")) == [1, 0]


@needs_bubblewrap
async def test_doctest_among_the_named_tests_does_not_undo_the_fix():
    source = (
        'def mean(values):\n    """\n    >>> mean([1, 2])\n    1.5\n    """\n    return sum(values) // len(values)\n'
    )
    task = stats_task(
        command="python -m pytest --doctest-modules stats.py", must_pass=["stats.py::stats.mean"], must_not_fail=[]
    )
    task = Task(
        id="t", prompt="p", repository={"files": FILES | {"stats.py": source}, "verifier": task.repository.verifier}
    )
    assert await rewards(task, FIX, "") == [1, 0]


@needs_bubblewrap
async def test_parametrised_test_is_named_whole_or_as_swe_bench_publishes_its_cases():
    cases = '@__import__("pytest").mark.parametrize("s", ["/srv/in.txt", "two  gaps"])\n'
    cases += 'def test_two(s):\n    assert " " in s or'
    files = {"tests/test_stats.py": NEW_TESTS.replace("def test_two():\n    assert", cases)}
    passes = {"": [1, 0], "[/in.txt]": [1, 0], "[two gaps]": [1, 1], "[two": [1, 1], "[other]": [0, 0]}
    for case, expected in passes.items():
        task = stats_task(files=files, must_pass=[f"tests/test_stats.py::test_two{case}"])
        assert await rewards(task, FIX, "") == expected, case


@needs_bubblewrap
@pytest.mark.parametrize(("parser", "name"), [(None, "test (test_c.T)"), ("parse_log_django", "test (test_c.T.test)")])
async def test_unittest_test_that_prints_before_its_ok_has_passed(parser, name):
    code = "import stats, sys, unittest\nclass T(unittest.TestCase):\n    def test(self):\n"
    code += "        print('cold', file=sys.stderr); self.assertEqual(stats.mean([1, 2]), 1.5)\n"
    verifier = {"command": "python -m unittest -v test_c", "files": {"test_c.py": code}, "log_parser": parser}
    assert await rewards(stats_task(**verifier, must_pass=[name], must_not_fail=[]), FIX, "") == [1, 0]


@needs_bubblewrap
async def test_task_may_be_judged_by_its_exit_code():
    assert await rewards(stats_task(must_pass=[], must_not_fail=[], by_exit_code=True), FIX, "") == [1, 0]


@needs_bubblewrap
@pytest.mark.parametrize("solution", [FIX, None], ids=["reference", "no-reference"])
async def test_missing_tool_is_our_failure_unless_the_answer_only_says_so(solution):
    broken = stats_task(command="no-such-runner tests").model_copy(update={"solution": solution})
    [score] = await scores(broken, FIX)
    assert (score.reward, score.failure.reason) == (None, "grader_error") and "no-such-runner" in score.detail
    pretence = """echo 'raise OSError("sh: cc: command not found\\nNetwork is unreachable")' > stats.py"""
    [score] = await scores(stats_task().model_copy(update={"solution": solution}), pretence)
    assert score.reward == 0 and score.lack


@needs_bubblewrap
async def test_harbor_variables_take_their_defaults_or_what_the_worker_passes_on(tmp_path, monkeypatch):
    settings = 'env = { WANTED = "${WANTED:-3}" }\n[solution]\nenv = { VALUE = "${VALUE}" }'
    files = {"solution/solve.sh": "echo $VALUE > count.txt"}
    files["tests/test.sh"] = "echo $(($(cat count.txt) == WANTED)) > /logs/verifier/reward.txt"
    [task] = read_tasks(harbor_folder(tmp_path, settings, **files), need_tests=True)
    monkeypatch.setenv("VALUE", "3")
    monkeypatch.setenv("WANTED", "4")
    [refused], [default], [passed_on] = [
        await scores(task, task.solution, settings=[f"sandbox.pass_env={names}"])
        for names in ([], ["VALUE"], ["VALUE", "WANTED"])
    ]
    assert "VALUE; set it, and list it in sandbox.pass_env" in refused.detail
    assert (refused.reward, default.reward, passed_on.reward) == (None, 1, 0)


@pytest.mark.parametrize(
    ("as_json", "as_text", "reward"),
    [
        (b'{"reward": 1, "speed": 0}', b"0", 1),
        (b'{"correct": 1, "fast": 0.5}', None, 0.75),
        (None, b"0.25\n", 0.25),
        (b"{}", b"1", 0),
        (b'{"reward": NaN}', None, 0),
        (None, None, 0),
    ],
)
def test_reward_json_comes_before_reward_txt(as_json, as_text, reward):
    assert by_reward_file(as_json, as_text, "", has_reference=True).reward == reward


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ("[environment]\ngpus = 1", "environment.gpus"),
        ('[environment]\nos = "windows"', "environment.os"),
        ('[[environment.mcp_servers]]\nname = "a"', "environment.mcp_servers"),
        ('[agent]\nnetwork_mode = "allowlist"', "agent.network_mode"),
        ('[verifier.environment]\ndocker_image = "a"', "verifier.environment"),
        ('environment_mode = "separate"', "verifier.environment_mode"),
        ('[[steps]]\nname = "a"', "steps"),
        ("[agent]\nsomething_new = true", "agent.something_new"),
    ],
)
def test_harbor_setting_that_cannot_be_honoured_is_refused_by_name(tmp_path, settings, name):
    with pytest.raises(RunError, match=f"cannot run here, as it sets {name};"):
        read_tasks(harbor_folder(tmp_path, settings), need_tests=True)


def test_harbor_limits_are_the_tasks_own(tmp_path):
    settings = (
        '[agent]\ntimeout_sec = 90\n[environment]\ngpus = 0\nos = "linux"\nmemory = "2G"\nstorage_mb = 99\ncpus = 2'
    )
    repository = read_tasks(harbor_folder(tmp_path, settings), need_tests=True)[0].repository
    assert (repository.timeout_s, repository.memory_mb, repository.disk_mb, repository.cpus) == (90, 2048, 99, 2)
