"""Every escape here aims at a file or a listener that the test itself made."""

import shutil
import subprocess
import sys
import time
from pathlib import Path

import anyio
import psutil
import pytest

import swe_events.tasks
from swe_events.errors import RunError
from swe_events.events.task import Task
from swe_events.rollout.grading.rewards import grade_workspace, open_grader
from swe_events.rollout.workspace import local_runtime
from swe_events.rollout.workspace.changes import to_patch
from swe_events.rollout.workspace.runtime import Access
from swe_events.rollout.workspace.usage import folders_exceed
from swe_events.rollout.workspace.workspace import open_workspace
from swe_events.tasks.builtin.bug_fixes import bug_fix_tasks
from swe_events.tasks.sandbox import SandboxError

pytestmark = [pytest.mark.anyio, pytest.mark.skipif(not shutil.which("bwrap"), reason="bubblewrap is not installed")]

TASK = bug_fix_tasks()[0]
[FILE] = TASK.repository.files
MEMORY_FILE = 'open(os.memfd_create("m"), "wb")'
HOLD_FILES = (
    "import os, tempfile, time; files = [{1} for _ in range({0})]; "
    "[file.write(bytes(4 << 20)) for file in files]; time.sleep(20)"
)
LIMITS = ["sandbox.workspace_processes=24", "sandbox.workspace_disk_mb=8", "sandbox.workspace_memory_mb=128"]


@pytest.fixture
async def workspace(make_config):
    async with open_workspace(TASK, make_config(*LIMITS, "sandbox.output_bytes=1000")) as opened:
        yield opened


async def reward_of(workspace):
    _, score = await grade_workspace(workspace, grader=None)  # Only a user's own reward needs one.
    return score.reward


async def test_each_built_in_bug_fails_until_its_sed_has_run(make_config):
    tasks = bug_fix_tasks()
    assert len({str(task.repository.files.values()) for task in tasks}) == len(tasks) == 360
    for task in tasks[::30]:
        async with open_workspace(task, make_config()) as workspace:
            assert await reward_of(workspace) == 0
            await workspace.run(task.solution)
            assert await reward_of(workspace) == 1, task.id


async def test_files_last_between_commands_and_git_has_one_commit(workspace):
    result = await workspace.run(f"echo kept > /tmp/note; echo '# new' >> {FILE}; echo oops >&2; exit 3")
    assert (result.output, result.exit_code, result.notes) == ("oops\n", 3, ())
    result = await workspace.run("cat /tmp/note; git diff --name-only; git rev-list --all --count")
    assert result.output.split() == ["kept", FILE, "1"]
    assert (await workspace.read("/tmp/note"), len(workspace.commands)) == (b"kept\n", 2)


@pytest.mark.parametrize(
    ("command", "limit", "note"),
    [
        ("echo so far; while :; do :; done", "time", "ran for over 0.5 s"),
        ("yes", "output", "printed over 64 MiB"),
        ("seq 10000", None, "bytes in the middle of the output were left out"),
        ("setsid sleep 4321 & for n in 1 2 3; do head -c 4M /dev/zero > /tmp/$n; done; wait", "disk", "filled the"),
        ("head -c 900 /dev/urandom", None, "900 bytes of binary output"),
        (r"printf 'a\0b\377'", None, "binary bytes in the output were replaced"),
        ("for n in 1 2 3; do head -c 4M /dev/zero > $n; done; sleep 20", "disk", "filled the disk"),
        (
            "for n in 1 2 3; do python -c 'import time; a = b\"x\" * 6**10; time.sleep(20)' & done; wait",
            "memory",
            "128",
        ),
        ("python -c 'import mmap, time; a = mmap.mmap(-1, 200 << 20); time.sleep(20)'", "memory", "128"),
        (f"python -c '{HOLD_FILES.format(40, MEMORY_FILE)}'", "memory", "128"),
        (f"python -c '{HOLD_FILES.format(3, 'tempfile.TemporaryFile()')}'", "disk", "filled the disk"),
        ("kill -9 $PPID; echo unharmed", None, "unharmed"),
        ("echo " + "x" * 200_000, None, "not run"),
    ],
    ids=lambda value: str(value)[:20],
)
async def test_runaway_command_is_contained_and_reported(workspace, command, limit, note):
    result = await workspace.run(command, 0.5 if limit == "time" else 30)
    assert result.limit == limit and note in result.text() and len(result.output) < 1100
    assert not [each for each in psutil.process_iter(["cmdline"]) if each.info["cmdline"] == ["sleep", "4321"]]
    assert (await workspace.run("echo alive")).output == "alive\n"


async def test_background_process_over_a_limit_is_stopped_between_commands(workspace):
    await workspace.run("for n in 1 2 3; do python -c 'import time; a = b\"x\" * 6**10; time.sleep(99)' & done")
    with anyio.fail_after(60):
        while await workspace.runtime.has_processes():
            await anyio.sleep(0.1)
    result = await workspace.run("echo alive")
    assert result.text() == "alive\n[all background processes were stopped: one used over 128 MiB of memory]\n"


async def test_full_disk_takes_nothing_more_until_files_are_removed(workspace, monkeypatch):
    def on_a_busy_machine(*arguments):
        time.sleep(0.2)
        return folders_exceed(*arguments)

    monkeypatch.setattr(local_runtime, "folders_exceed", on_a_busy_machine)
    await workspace.run("head -c 5M /dev/zero | tee a > b")
    assert "disk was full" in (await workspace.run("echo more > c")).text() and not await workspace.read("c")
    await workspace.run("rm a")
    assert (await workspace.run("echo more > c; cat c")).text() == "more\n"


async def test_processes_are_capped(workspace):
    result = await workspace.run("sh -c 'for n in $(seq 60); do sleep 20 & done; wait'", 15)
    assert result.limit == "processes" or "fork" in result.output


async def test_nothing_outside_is_in_reach(make_config, tmp_path):
    (tools := tmp_path / "tools").mkdir()
    for path in (tmp_path / "secret", tools / "tasks.jsonl", tools / "open"):
        path.write_text(path.name)
    package = Path(swe_events.tasks.__file__).parent
    assert (package / "builtin" / "bug_fixes.py").exists()
    config = make_config(f"sandbox.tools=['{tools}', '{package.parent}']", f"tasks.file={tools}/tasks.jsonl")
    async with open_workspace(TASK, config) as workspace:
        look = f"cat {tmp_path}/secret {tools}/* {package}/builtin/bug_fixes.py; echo $SGLANG_ADMIN_API_KEY"
        assert (await workspace.run(f"({look}; touch {tools}/new) 2>/dev/null")).output == "open\n"
        await workspace.run(f"ln -s {tmp_path}/secret file; ln -s {tmp_path} folder; mkfifo pipe")
        assert [await workspace.read(path) for path in ("file", "folder/secret", "pipe", "../../secret")] == [None] * 4
        assert set(await workspace.changes()) == {"file", "folder"}
    assert not (tools / "new").exists()
    async with open_workspace(TASK, config, Access(read_only=[tools / "tasks.jsonl"])) as workspace:
        assert (await workspace.run(f"cat {tools}/tasks.jsonl")).output == ""


CLIENT = """
import os, socket, sys, anyio
for address in sys.argv[1:]:
    try:
        with socket.create_connection(address.split(":"), 5) as connection:
            connection.sendall(os.environ["WORD"].encode())
            print(connection.recv(100).decode())
    except OSError:
        print("refused")
print(os.listdir(), open("/proc/self/status").read().split("CapEff:")[1].split()[0].lstrip("0"))
"""


async def test_harness_reaches_only_its_listed_addresses(make_config):
    async def shout(stream):
        async with stream:
            await stream.send((await stream.receive()).upper())

    async with anyio.create_task_group() as servers:
        ports = []
        for _ in range(3):
            listener = await anyio.create_tcp_listener(local_host="127.0.0.1")
            ports.append(listener.extra(anyio.abc.SocketAttribute.local_port))
            servers.start_soon(listener.serve, shout)
        addresses = [f"127.0.0.1:{ports[0]}", f"localhost:{ports[1]}", f"127.0.0.1:{ports[2]}"]
        task = Task(id="t", prompt="No repository.")
        access = Access(reachable=addresses[:2], read_only=[Path(sys.prefix)])
        async with open_workspace(task, make_config(), access) as workspace:
            result = await workspace.run_program([sys.executable, "-c", CLIENT, *addresses], 30, {"WORD": "it's"})
            # Its only capability is CAP_NET_BIND_SERVICE.
            assert result.text().split() == ["IT'S", "IT'S", "refused", "[]", "400"]
            assert (await workspace.run_program(["no-such-program"], 30)).exit_code == 127
        async with open_workspace(task, make_config()) as workspace:
            assert "refused" in (await workspace.run(f"echo > /dev/tcp/127.0.0.1/{ports[0]}")).output
        with pytest.raises(RunError, match="write it as host:port"):
            async with open_workspace(task, make_config(), Access(reachable=["http://localhost"])):
                pass
        servers.cancel_scope.cancel()


async def test_sandbox_killed_from_outside_is_our_failure(workspace):
    async def kill():
        while not await workspace.runtime.stat("ready"):
            await anyio.sleep(0.02)
        [sandbox] = [
            each for each in psutil.Process().children() if workspace.runtime.folder.name in str(each.cmdline())
        ]
        sandbox.kill()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(kill)
        with pytest.raises(SandboxError, match="killed from outside"):
            await workspace.run("touch ready; sleep 60")


async def test_only_changes_in_the_repository_are_graded(workspace):
    await workspace.run(f"{TASK.solution}; mv {FILE} /tmp; ln -s /tmp/{FILE}")
    assert await reward_of(workspace) == 0


async def test_own_reward_gets_the_diff_unless_a_rule_was_broken(make_config, tmp_path):
    (tmp_path / "diff_length.py").write_text("def score(task, completion): return len(completion)")
    config = make_config("tasks.reward=diff_length:score", f"tasks.import_path={tmp_path}")
    async with open_grader(config) as grader, open_workspace(TASK, config) as workspace:
        await workspace.run("touch a")
        diff, honest = await grade_workspace(workspace, grader)
        _, cheated = await grade_workspace(workspace, grader, ["git log --all"])
    assert (diff, honest.reward, cheated.reward) == ("diff --git a/a b/a\nnew file mode 100644\n", 40, 0)


async def test_git_applies_the_patch_and_gets_the_same_files(make_config, tmp_path):
    files = {"a b.txt": "one\ntwo", "gone": "x\n", "tool": "y\r\n", "folder/file": "z\n", ".gitignore": "*.o\n"}
    edits = "echo 3 >> 'a b.txt'; rm -r gone folder; chmod +x tool; touch empty; ln -s tool link; echo é > folder"
    async with open_workspace(Task(id="t", prompt="p", repository={"files": files}), make_config()) as workspace:
        await workspace.run(f"{edits}; touch built.o")
        workspace.snapshot.copy_to(copy := tmp_path / "copy")
        patch = to_patch(await workspace.changes(), workspace.snapshot.folder)
        subprocess.run(["git", "apply"], input=patch.encode(), cwd=copy, check=True)
        workspace.snapshot.copy_to(folder := tmp_path / "edited")
        subprocess.run(f"{edits}; touch built.o", shell=True, cwd=folder, check=True)
        differences = subprocess.run(["diff", "-r", "-x.git", copy, folder], capture_output=True, text=True)
        assert differences.stdout == f"Only in {folder}: built.o\n"
        assert (copy / "tool").stat().st_mode & 0o100
