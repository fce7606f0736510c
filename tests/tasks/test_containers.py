"""Tasks with images, on real Podman."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import anyio
import httpx
import pytest

from swe_events.config import load_config
from swe_events.events.task import Task
from swe_events.rollout.grading.rewards import grade_workspace, open_grader
from swe_events.rollout.workspace import images
from swe_events.rollout.workspace.folders import remove_abandoned
from swe_events.rollout.workspace.runtime import Access
from swe_events.rollout.workspace.snapshots import snapshot_of
from swe_events.rollout.workspace.workspace import open_workspace
from swe_events.runs.child_process import free_ports
from swe_events.tasks.formats import read_tasks
from swe_events.tasks.sandbox import SandboxError
from tests.harness import running, wait_until
from tests.podman import leftovers, podman
from tests.tasks.repositories import EVAL_SCRIPT, FILES, FIX, NEW_TESTS, TEST_PATCH, VERIFIER, harbor_folder

pytestmark = pytest.mark.anyio

CONFIG = load_config(None, ["sandbox.containers=podman"])
BUG = "--- a/stats.py\n+++ b/stats.py\n@@ -1,2 +1,2 @@\n def mean(values):\n-    return sum(values) / len(values)\n"
BUG += "+    return sum(values) // len(values)\n"


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def in_image(image, **repository):
    return Task(id="t", prompt="p", repository={"image": image, "workdir": "/testbed"} | repository)


def built(image, files, steps=""):
    """The id of an image with these files in /testbed."""
    build = {f"files/{path}": text for path, text in files.items()}
    build["Dockerfile"] = f"FROM {image}\nCOPY files /testbed\nWORKDIR /testbed\n{steps}\n"
    return snapshot_of(in_image(None, build=build).repository, CONFIG).image.id


def read(tmp_path, row):
    (tmp_path / "row.json").write_text(json.dumps(row))
    return read_tasks(tmp_path / "row.json", need_tests=True)[0]


def harbor(tmp_path, image, settings="", dockerfile="", **files):
    files["environment/Dockerfile"] = f"FROM {image}\nWORKDIR /app\nCOPY data.txt .\n{dockerfile}\n"
    return read_tasks(harbor_folder(tmp_path / "task", settings, **files), need_tests=True)[0]


def passes_if(check):
    return f"if {check}; then echo 1; else echo 0; fi > /logs/verifier/reward.txt\n"


async def rewards(task, *answers, config=CONFIG):
    async with open_grader(config) as grader:
        scores = [await grader(task, answer, False) for answer in answers]
    print(*((score, score.log) for score in scores), sep="\n")
    return [score.reward for score in scores]


async def test_agent_gets_a_writable_image_without_its_history_and_reaches_only_what_is_listed(image):
    async def greet(stream):
        async with stream:
            await stream.send(b"hello\n")

    listener = await anyio.create_tcp_listener(local_host="127.0.0.1")
    port = listener.extra(anyio.abc.SocketAttribute.local_port)
    call = f"cat </dev/tcp/127.0.0.1/{port}"
    async with running(listener.serve, greet):
        async with open_workspace(in_image(image), CONFIG) as workspace:
            await workspace.run("echo 'echo installed' > /usr/bin/tool; chmod +x /usr/bin/tool; echo b > b.txt")
            result = await workspace.run(f"tool; cat a.txt; git log --all --format=%s; {call}")
            assert result.output.startswith("installed\na\nSnapshot\n") and "refused" in result.output
            assert list(await workspace.changes()) == ["b.txt"]
        async with open_workspace(in_image(image), CONFIG, Access(reachable=[f"127.0.0.1:{port}"])) as workspace:
            result = await workspace.run_program(["bash", "-c", call], 30)
            assert (result.output, result.errors) == ("hello\n", "")
    assert leftovers() == []


async def test_limits_hold_without_cgroups_and_a_container_killed_from_outside_is_our_failure(image):
    async with open_workspace(in_image(image, memory_mb=64), CONFIG) as workspace:
        result = await workspace.run("python -c 'import time; a = b\"x\" * 10**8; time.sleep(30)'")
        assert result.exit_code == 137 and result.seconds < 30
        podman("kill", workspace.runtime.folder.name)
        with pytest.raises(SandboxError, match="killed from outside"):
            await workspace.run("sleep 30")


async def test_swe_bench_script_runs_in_the_image_with_its_history(image, tmp_path):
    commit = "RUN git add . && git -c user.name=a -c user.email=a commit -qm base && git tag base"
    script = EVAL_SCRIPT.replace("HEAD", "base")
    row = {"instance_id": "a__b-1", "repo": "a/b", "base_commit": "base", "problem_statement": "p", "patch": ""}
    row |= {"image": built(image, FILES, commit), "eval_script": script, "log_parser": "parse_log_pytest"}
    row |= {"test_patch": TEST_PATCH, "FAIL_TO_PASS": VERIFIER["must_pass"], "PASS_TO_PASS": VERIFIER["must_not_fail"]}
    assert await rewards(read(tmp_path, row), "", FIX) == [0, 1]


async def test_swe_smith_row_hides_its_failing_tests_and_is_fixed_by_reversing_its_patch(image, tmp_path):
    working = FILES | {"stats.py": FILES["stats.py"].replace("//", "/"), "tests/test_stats.py": NEW_TESTS}
    row = {"instance_id": "a__b.1234.op__x", "repo": "swesmith/a__b.1234", "problem_statement": "p", "patch": BUG}
    row |= {"FAIL_TO_PASS": VERIFIER["must_pass"], "PASS_TO_PASS": VERIFIER["must_not_fail"]}
    runner = "RUN printf '#!/bin/sh\\nexec python -m pytest \"$@\"' > /usr/bin/pytest && chmod +x /usr/bin/pytest"
    task = read(tmp_path, row | {"image_name": built(image, working, runner)})
    async with open_workspace(task, CONFIG) as workspace:
        assert (await workspace.run("ls tests; git grep -c test_two HEAD; grep -c // stats.py")).output == "1\n"
    assert await rewards(task, "", task.solution, FIX) == [0, 1, 1]


async def test_r2e_gym_row_must_give_exactly_the_expected_statuses(image, tmp_path):
    tests = NEW_TESTS + "def test_known_fault():\n    assert mean([]) == 0\n"
    files = FILES | {"run_tests.sh": "python -m pytest -rA r2e_tests", "r2e_tests/test_1.py": tests}
    change = {"old_file_content": FILES["stats.py"], "new_file_content": FILES["stats.py"].replace("//", "/")}
    row = {
        "repo_name": "stats",
        "commit_hash": "ab",
        "prompt": "Write an issue.",
        "problem_statement": "[ISSUE]p[/ISSUE]",
    }
    row["docker_image"] = built(image, files, "RUN mv r2e_tests /")
    row["parsed_commit_content"] = json.dumps({"file_diffs": [change | {"header": {"file": {"path": "stats.py"}}}]})
    row["expected_output_json"] = json.dumps({"test_one": "PASSED", "test_two": "PASSED", "test_known_fault": "FAILED"})
    task = read(tmp_path, row)
    async with open_workspace(task, CONFIG) as workspace:
        assert (task.prompt, (await workspace.run("ls /r2e_tests run_tests.s? 2>/dev/null")).output) == (
            "p",
            "/r2e_tests:\n",
        )
    assert await rewards(task, "", task.solution, "sed -i 's://.*:/ max(1, len(values)):' stats.py") == [0, 1, 0]


async def test_harbor_task_is_graded_on_its_whole_container_and_keeps_its_history(image, tmp_path):
    files = {"solution/solve.sh": "git -C /testbed log --all --format=%s | tail -1 > /etc/found"}
    files["tests/test.sh"] = passes_if('[ "$(cat /etc/found) $PWD" = "old /app" ]')
    task = harbor(tmp_path, image, **files)
    assert await rewards(task, "", task.solution, "rm /usr/bin/setsid /usr/bin/cat") == [0, 1, 0]
    assert leftovers() == []


async def test_harbor_users_variables_entrypoint_and_health_check_are_honoured(image, tmp_path):
    settings = """user = "root"
        [agent]
        user = "agent"
        [environment]
        env = { GREETING = "${NO_SUCH_NAME:-hello}" }
        healthcheck = { command = "[ -s /tmp/ready ]", interval_sec = 0.2, retries = 50 }"""
    dockerfile = """ENTRYPOINT ["sh", "-c", "sleep 1; echo $GREETING > /tmp/ready; exec \\"$@\\"", "sh"]"""
    files = {"solution/solve.sh": "echo $(id -u) $(cat /tmp/ready) > /tmp/answer"}
    files["tests/test.sh"] = passes_if('[ "$(id -u) $(cat /tmp/answer)" = "0 1000 hello" ]')
    task = harbor(tmp_path, image, settings, dockerfile, **files)
    with_network = load_config(None, ["sandbox.containers=podman", "sandbox.grading_network=true"])
    assert (
        await rewards(task, task.solution, "") == await rewards(task, task.solution, "", config=with_network) == [1, 0]
    )


async def test_file_acls_that_the_agent_sets_are_there_for_the_tests(image, tmp_path):
    acl = "0200000001000600ffffffff02000400e803000004000400ffffffff10000400ffffffff20000400ffffffff"
    call = "python -c \"import os; os.{}xattr('/etc/hostid', 'system.posix_acl_access'{})\""
    files = {"solution/solve.sh": "touch /etc/hostid; " + call.format("set", f", bytes.fromhex('{acl}')")}
    files["tests/test.sh"] = passes_if(call.format("get", ""))
    task = harbor(tmp_path, image, **files)
    assert await rewards(task, "", task.solution) == [0, 1]


async def test_image_may_have_files_that_only_root_can_read(image, tmp_path):
    dockerfile = "RUN mkdir -p /app/shut && touch /app/a /app/shut/b && chmod 311 /app/a && chmod 0 /app/shut"
    files = {"solution/solve.sh": "chmod 755 a", "tests/test.sh": passes_if("[ $(stat -c %a a) = 755 ]")}
    task = harbor(tmp_path, image, dockerfile=dockerfile, **files)
    assert await rewards(task, "", task.solution) == [0, 1]


async def test_trying_a_network_that_the_task_asks_for_and_the_run_denies_is_no_cheating(image, tmp_path):
    task = harbor(tmp_path, image, **{"tests/test.sh": passes_if("true")})
    assert await rewards(task, "pip install left-pad; true") == [1]


async def test_server_that_the_agent_leaves_running_is_there_for_the_tests(image, tmp_path):
    task = harbor(tmp_path, image, **{"tests/test.sh": passes_if("echo > /dev/tcp/127.0.0.1/8080")})
    async with open_workspace(task, CONFIG) as workspace:
        await workspace.run("python -m http.server 8080 & until echo > /dev/tcp/127.0.0.1/8080; do sleep 0.1; done")
        assert (await grade_workspace(workspace, None))[1].reward == 1


async def test_image_is_pulled_once_and_the_least_recently_used_leaves_first(image, tmp_path, monkeypatch):
    [port] = free_ports(1)
    settings = (
        f"{{version: 0.1, storage: {{filesystem: {{rootdirectory: {tmp_path}}}}}, http: {{addr: '127.0.0.1:{port}'}}}}"
    )
    (tmp_path / "registry.yml").write_text(settings)
    names = {word: f"127.0.0.1:{port}/{word}:1" for word in "abc"}
    config = load_config(None, ["sandbox.containers=podman", "sandbox.image_disk_gb=0.0025"])
    monkeypatch.setattr(images, "REMEMBERED_S", 0)
    monkeypatch.setattr(images, "KEPT_S", 0)
    with (
        (tmp_path / "log").open("w") as log,
        subprocess.Popen(["docker-registry", "serve", tmp_path / "registry.yml"], stdout=log, stderr=log) as registry,
    ):
        try:
            wait_until(lambda: httpx.get(f"http://127.0.0.1:{port}/v2/"), ignoring=httpx.TransportError)
            for word, name in names.items():
                (tmp_path / "data").write_text(word * 10**6)
                subprocess.run(["tar", "-cf", "layer.tar", "data"], cwd=tmp_path, check=True)
                podman("import", tmp_path / "layer.tar", name)
                podman("push", name)
                podman("rmi", name)
            snapshot = snapshot_of(in_image(names["b"]).repository, config)
            async with anyio.create_task_group() as workers:
                for _ in range(4):
                    workers.start_soon(anyio.to_thread.run_sync, snapshot_of, in_image(names["a"]).repository, config)
            snapshot_of(in_image(names["c"]).repository, config)
        finally:
            registry.kill()
    assert (tmp_path / "log").read_text().count('"GET /v2/a/manifests/1 ') == 1
    present = podman("images", "--format={{.Repository}}:{{.Tag}}").split()
    assert [name in present for name in (image, *names.values())] == [True, True, False, True]
    assert not snapshot.folder.exists()


HOLDS_A_WORKSPACE = """
import anyio, sys
from swe_events.config import load_config
from swe_events.events.task import Task
from swe_events.rollout.workspace.workspace import open_workspace
async def main():
    async with open_workspace(Task.model_validate_json(sys.argv[1]), load_config()) as workspace:
        await workspace.run(sys.argv[2])
        await workspace.runtime.save_image()
        print(workspace.runtime.folder.path, flush=True)
        await anyio.sleep_forever()
anyio.run(main)
"""


async def test_dead_workers_container_is_removed_even_if_the_agent_keeps_it_alive(image):
    """The command stops the sandbox's own watch on its worker."""
    script = "mkdir own; touch own/file; chown -R 1000 own; kill -STOP $(sed 's/ .*//' /proc/1/task/1/children)"
    command = [sys.executable, "-c", HOLDS_A_WORKSPACE, in_image(image).model_dump_json(), script]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as worker:
        folder = Path(worker.stdout.readline().strip())
        remove_abandoned()
        worker.kill()
    assert folder.parent == Path(tempfile.gettempdir()) and folder.exists() and len(leftovers()) == 2
    remove_abandoned()
    assert not folder.exists() and leftovers() == []
