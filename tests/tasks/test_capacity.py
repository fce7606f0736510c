import shutil
import subprocess

import anyio
import pytest

from swe_events.config.task_settings import SandboxConfig
from swe_events.rollout.grading.rewards import grade_workspace
from swe_events.rollout.workspace import local_runtime
from swe_events.rollout.workspace.capacity import capacity_for
from swe_events.rollout.workspace.workspace import open_workspace
from swe_events.tasks.builtin.bug_fixes import bug_fix_tasks

GIB = 1 << 30
TASK = bug_fix_tasks()[0]
needs_bwrap = pytest.mark.skipif(not shutil.which("bwrap"), reason="bubblewrap is not installed")


def test_init_script_refuses_to_run_outside_its_own_pid_namespace():
    """It would otherwise obey a request to kill every process. No such request is made here."""
    done = subprocess.run(["sh", "-c", local_runtime._INIT], input=b"", capture_output=True, timeout=60)
    assert done.returncode == 125 and b"PID namespace" in done.stderr


@pytest.mark.parametrize(
    ("settings", "memory_gib", "disk_gib", "expected"),
    [
        ({}, 32, 100, (25, 6)),
        ({}, 2, 1, (1, 1)),
        ({"workspace_memory_mb": 512, "workspace_disk_mb": 64}, 8, 10, (160, 12)),
        ({"max_workspaces": 300, "max_commands": 40}, 8, 10, (300, 40)),
    ],
)
def test_capacity_follows_disk_and_memory(settings, memory_gib, disk_gib, expected):
    assert capacity_for(SandboxConfig(**settings), memory_gib * GIB, disk_gib * GIB) == expected


@needs_bwrap
@pytest.mark.anyio
async def test_full_worker_queues_episodes_and_commands_and_still_grades(make_config):
    config = make_config("sandbox.max_workspaces=2", "sandbox.max_commands=1")
    opened, counts, spans, rewards = set(), [], [], []

    async def episode(number):
        async with open_workspace(TASK, config) as workspace:
            opened.add(number)
            counts.append(len(opened))
            result = await workspace.run(f"date +%s%N; {TASK.solution}; sleep 0.2; date +%s%N")
            spans.append([int(stamp) for stamp in result.output.split()])
            rewards.append((await grade_workspace(workspace, None))[1].reward)
            opened.remove(number)

    async with anyio.create_task_group() as episodes:
        for number in range(5):
            episodes.start_soon(episode, number)
    stamps = [stamp for span in sorted(spans) for stamp in span]
    assert max(counts) == 2 and rewards == [1] * 5 and stamps == sorted(stamps)
