import shutil

import pytest

from tests.e2e.takeover import kill_at_turn

pytestmark = pytest.mark.skipif(not shutil.which("bwrap"), reason="bubblewrap is not installed")


def test_episodes_of_a_killed_worker_go_on_and_the_run_replays(tmp_path):
    repeated, _ = kill_at_turn(tmp_path, 80, 30, "--set=rollout.split_groups=true")
    assert repeated == 0
