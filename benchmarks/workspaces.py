"""The time to open a workspace, run a command and grade, beside the same steps by the bare runtime.

Run it as an ordinary user. It builds its own image, in a Podman store of its own.
"""

import argparse
import os
import shlex
import statistics
import subprocess
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import anyio

from swe_events.config import load_config
from swe_events.events.task import Task
from swe_events.rollout.grading.rewards import grade_workspace
from swe_events.rollout.workspace.workspace import open_workspace
from tests.podman import import_image, own_podman, podman

FIX = "sed -i s/-/+/ calc.py"
TEST = "python3 -c 'import calc; assert calc.f(1) == 2'"
DIFF = "git add -A && git diff --cached"
Times = dict[str, list[float]]


def make_repository(folder: Path, files: int) -> str:
    """Returns its commit."""
    for number in range(files):
        path = folder / f"package{number // 50}" / f"module{number}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"VALUE = {number}\n" * 60)
    (folder / "calc.py").write_text("def f(x):\n    return x - 1\n")
    commit = "git add -A && git -c user.name=a -c user.email=a -c gc.auto=0 commit -qm a && git repack -adq"
    return shell(f"cd {folder} && git init -q && {commit} && git rev-parse HEAD").strip()


def shell(command: str, given: str = "") -> str:
    return subprocess.run(command, shell=True, input=given, capture_output=True, text=True, check=True).stdout


@contextmanager
def timed(times: Times, step: str) -> Iterator[None]:
    started = time.perf_counter()
    yield
    times[step].append(time.perf_counter() - started)


async def ours(task: Task, times: Times) -> None:
    started = time.perf_counter()
    async with open_workspace(task, load_config()) as workspace:
        await workspace.run("true")
        times["Open"].append(time.perf_counter() - started)
        with timed(times, "Run a command"):
            await workspace.run(FIX)
        with timed(times, "Grade"):
            _, score = await grade_workspace(workspace, None)
        assert score.reward == 1


def bare_podman(image: str, times: Times) -> None:
    """As SWE-bench's harness and most agents use a container."""

    def start() -> str:
        return podman("run", "--detach", "--network=none", "--workdir=/repo", image, "sleep", "999").strip()

    with timed(times, "Open"):
        agent = start()
        podman("exec", agent, "bash", "-c", "true")
    with timed(times, "Run a command"):
        podman("exec", agent, "bash", "-c", FIX)
    with timed(times, "Grade"):
        diff = podman("exec", agent, "bash", "-c", DIFF)
        grader = start()
        shell(f"podman exec -i {grader} bash -c {shlex.quote(f'git apply && {TEST}')}", diff)
        podman("rm", "--force", "--time=0", grader)
    podman("rm", "--force", "--time=0", agent)


def bare_bubblewrap(snapshot: Path, scratch: Path, times: Times) -> None:
    """A new sandbox for each command, on an overlay."""

    def run(layer: str, command: str, given: str = "") -> str:
        folders = f"{layer}/changes {layer}/scratch"
        mounts = f"--ro-bind / / --dev /dev --proc /proc --overlay-src {snapshot} --overlay {folders} /mnt --chdir /mnt"
        return shell(f"mkdir -p {folders}; bwrap --unshare-all {mounts} bash -c {shlex.quote(command)}", given)

    agent, grader = (tempfile.mkdtemp(dir=scratch) for _ in range(2))
    with timed(times, "Open"):
        run(agent, "true")
    with timed(times, "Run a command"):
        run(agent, FIX)
    with timed(times, "Grade"):
        run(grader, f"git apply && {TEST}", run(agent, DIFF))


async def measure(files: int, repeats: int, base_image: str, scratch: Path) -> None:
    source = scratch / f"repository-{files}"
    sha = make_repository(source, files)
    # Without these settings git reads every file again in each new container, which would flatter us.
    settings = "git config core.checkStat minimal && git config core.trustctime false && git status"
    (scratch / "Dockerfile").write_text(f"FROM {base_image}\nCOPY . /repo\nRUN cd /repo && {settings}\n")
    image = f"localhost/benchmark:{files}"
    podman("build", "--network=host", "--file", scratch / "Dockerfile", "--tag", image, source)
    for runtime, origin in {
        "Podman": {"image": image},
        "bubblewrap": {"commit": {"url": str(source), "sha": sha}},
    }.items():
        task = Task(id="t", prompt="p", repository=origin | {"verifier": {"command": TEST, "by_exit_code": True}})
        started = time.perf_counter()
        async with open_workspace(task, load_config()) as workspace:
            first_s = time.perf_counter() - started
        our_times: Times = defaultdict(list)
        bare_times: Times = defaultdict(list)
        for _ in range(repeats):
            await ours(task, our_times)
            if runtime == "Podman":
                bare_podman(image, bare_times)
            else:
                bare_bubblewrap(workspace.snapshot.folder, scratch, bare_times)
        cells = []
        for step in our_times:
            our_ms, bare_ms = (1000 * statistics.median(times[step]) for times in (our_times, bare_times))
            cells.append(f"{our_ms:.0f} / {bare_ms:.0f} ms ({our_ms / bare_ms:.2f})")
        print(f"| {runtime} | {files:,} | {' | '.join(cells)} | {first_s:.1f} s |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, nargs="+", default=[50, 50_000])
    parser.add_argument("--repeats", type=int, default=9)
    given = parser.parse_args()
    with own_podman() as folder:
        os.environ["XDG_CACHE_HOME"] = str(folder / "cache")
        base = import_image(folder)
        print("| Runtime | Files | Open | Run a command | Grade | First open |\n|---|--:|--:|--:|--:|--:|")
        for count in given.files:
            anyio.run(measure, count, given.repeats, base, folder)
