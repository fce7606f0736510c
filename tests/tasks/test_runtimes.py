"""What every workspace runtime must do, seen only through its interface."""

import os
import shutil
import signal
import tempfile
from pathlib import Path

import anyio
import pytest

from swe_events.errors import RunError
from swe_events.events.task import Task
from swe_events.rollout.workspace.changes import EXECUTABLE, LINK, Entry, UnusableChanges
from swe_events.rollout.workspace.runtime import RUNTIMES, Command, FileInfo
from swe_events.rollout.workspace.workspace import open_workspace
from tests.manual import register_example

pytestmark = [pytest.mark.anyio, pytest.mark.integration]

FILES = {"a.txt": "a\n", "folder/b.txt": "bb\n"}
KINDS = [
    *("bubblewrap", "bubblewrap-without-overlays", "nice"),
    *(pytest.param(kind, marks=pytest.mark.podman) for kind in ("container", "container-of-another-user")),
    pytest.param("kubernetes", marks=pytest.mark.skipif("TEST_POD_IMAGE" not in os.environ, reason="needs a cluster")),
]


@pytest.fixture(params=KINDS)
def kind(request, monkeypatch):
    if request.param == "nice":
        register_example("A workspace runtime", RUNTIMES, monkeypatch)
    if request.param == "bubblewrap-without-overlays":
        monkeypatch.setattr("swe_events.rollout.workspace.bubblewrap._has_overlays", lambda *_: False)
    return request.param


@pytest.fixture
def task(kind, request):
    repository = {"files": FILES}
    if kind.startswith("container"):
        repository |= {"image": request.getfixturevalue("image"), "user": None if kind == "container" else "agent"}
    elif kind == "kubernetes":
        repository["image"] = os.environ["TEST_POD_IMAGE"]
    elif not shutil.which("bwrap"):
        pytest.skip("bubblewrap is not installed")
    return Task(id="t", prompt="p", repository=repository)


@pytest.fixture
async def runtime(kind, task, make_config):
    config = make_config(f"sandbox.runtime={kind.partition('-')[0]}", "sandbox.containers=podman")
    async with open_workspace(task, config) as workspace:
        yield workspace.runtime


async def run(runtime, script, timeout_s=60, **options):
    return await runtime.exec(Command(script, timeout_s, keep_bytes=1000, **options))


async def test_command_sees_the_snapshot_its_variables_and_earlier_files(runtime):
    await run(runtime, "echo kept > /tmp/note; echo home > ~/note2; cd /; export WORD=lost")
    script = 'cat a.txt /tmp/note ~/note2; echo "$WORD" > /dev/stderr; git log --format=%s; exit 3'
    result = await run(runtime, script, env={"WORD": "it's\ntwo"})
    assert (result.output, result.exit_code, result.limit) == ("a\nkept\nhome\nit's\ntwo\nSnapshot\n", 3, None)
    assert (await run(runtime, f": {'x' * 300_000}; cat; echo no input")).output == "no input\n"


async def test_writes_and_commands_both_show_as_changes(runtime):
    written = {"new/tool": Entry(b"echo made > c.txt\n", EXECUTABLE), "a.txt": None, "-odd 'name\n\udcff": Entry(b"\0")}
    await runtime.write(written)
    await run(runtime, "new/tool; ln c.txt same; sed -i s/bb/cc/ folder/b.txt")
    made = {"c.txt": Entry(b"made\n"), "same": Entry(b"made\n"), "folder/b.txt": Entry(b"cc\n")}
    assert await runtime.changes() == written | made
    assert await runtime.read("c.txt") == await runtime.read("/repo/c.txt") == Entry(b"made\n")
    await run(runtime, "git reset -q --hard; git clean -qfd; touch a.txt; mv folder moved")
    assert await runtime.changes() == {"folder/b.txt": None, "moved/b.txt": Entry(b"bb\n")}
    await run(runtime, f"mkdir -p {'a/' * 70}; touch {'a/' * 70}b")
    with pytest.raises(UnusableChanges, match="too deeply"):
        await runtime.changes()


async def test_stat_and_list_tell_files_from_folders(runtime):
    assert await runtime.list_folder("folder") == {"b.txt": FileInfo("file", 3)}
    assert (await runtime.stat("folder")).kind == (await runtime.stat(".")).kind == "folder"
    assert [await runtime.stat(path) for path in ("missing", "a.txt/x")] == [None, None]
    assert await runtime.list_folder("a.txt") == {} and await runtime.read("folder") is None


async def test_no_link_is_followed_and_no_path_leaves(runtime):
    await runtime.write({"link": Entry(b"folder", LINK)})
    assert (await runtime.stat("link")).kind == "link" and await runtime.read("link") == Entry(b"folder", LINK)
    for path in ("link/b.txt", "..", "../work/a.txt", "/tmp/../repo/a.txt"):
        assert (await runtime.stat(path), await runtime.read(path)) == (None, None), path
    assert await runtime.list_folder("link") == {}
    await runtime.write({"link/b.txt": Entry(b"other")})
    assert await runtime.read("folder/b.txt") == Entry(b"bb\n")


async def test_added_folder_is_writable_starts_empty_each_time_and_is_no_change(runtime):
    for _ in range(2):
        await runtime.add_folder("/logs/verifier")
        await runtime.write({"given": Entry(b"1\n")}, "/logs/verifier")
        await run(runtime, "cd /logs/verifier; cat given >> copy")
        assert await runtime.read("/logs/verifier/copy") == Entry(b"1\n")
    assert await runtime.changes() == {}


async def test_server_outlives_its_command_and_later_ones_that_time_out_or_are_cancelled(runtime):
    assert not await runtime.has_processes()
    started = await run(runtime, "python3 -m http.server 8123 --bind 127.0.0.1 & echo started")
    assert started.output.startswith("started\n") and await runtime.has_processes()
    assert (await run(runtime, "timeout 99 sleep 98 & sleep 97", timeout_s=0.5)).limit == "time"
    async with anyio.create_task_group() as commands:
        commands.start_soon(run, runtime, "touch started; sleep 96")
        while not await runtime.stat("started"):
            await anyio.sleep(0.02)
        commands.cancel_scope.cancel()
    fetch = r"exec 3<>/dev/tcp/127.0.0.1/8123 && printf 'GET /a.txt HTTP/1.0\n\n' >&3 && tail -1 <&3"
    script = f"until ({fetch}) 2>/dev/null; do sleep 0.1; done; cat /proc/*/comm | grep -c sleep"
    assert (await run(runtime, script)).output == "a\n0\n"


async def test_commands_can_be_interrupted_and_cannot_end_their_sandbox(runtime):
    assert (await run(runtime, "sh -c 'kill -INT $$; echo ignored'")).exit_code == 130
    await run(runtime, "[ -d /repo/folder ] && [ $$ -lt 5000 ] && kill -9 -1")
    assert (await run(runtime, "echo alive")).output == "alive\n"


async def test_commands_do_not_inherit_a_signal_that_the_worker_ignores(make_config):
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        async with open_workspace(Task(id="t", prompt="p"), make_config()) as workspace:
            assert (await run(workspace.runtime, "sh -c 'kill -HUP $$; echo ignored'")).exit_code == 129
    finally:
        signal.signal(signal.SIGHUP, before)


async def test_closing_leaves_no_file(runtime):
    await run(runtime, "mkdir locked; touch locked/file; chown -R 1000 locked; chmod 0 locked; sleep 99 &")
    await runtime.close()
    assert not Path(tempfile.gettempdir(), runtime.folder.name).exists()


async def test_unknown_runtime_is_refused_with_the_names_there_are(make_config):
    with pytest.raises(RunError, match="choose one of: auto, bubblewrap, container, kubernetes"):
        async with open_workspace(Task(id="t", prompt="p"), make_config("sandbox.runtime=pod")):
            pass
