import shutil
import subprocess
import sys

import pytest

pytestmark = [
    pytest.mark.skipif(not shutil.which("bwrap"), reason="needs bubblewrap"),
    pytest.mark.timeout(900),
    pytest.mark.heavy,
]


def chaos(folder, *options):
    command = [sys.executable, "-m", "benchmarks.chaos", "--runs=1", f"--folder={folder}", *options]
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def test_run_that_meets_every_fault_once_finishes_and_replays(tmp_path):
    result = chaos(tmp_path, "--faults=30")
    assert result.returncode == 0 and "30 faults in" in result.stdout, result.stdout
