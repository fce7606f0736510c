"""A trainer under `torchrun`, started as `run` starts it."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager

import psutil

from schemas.generate import ROOT
from swe_events.config.loading import to_toml, with_settings
from swe_events.errors import SUPERVISED
from swe_events.launcher import launches
from swe_events.runs.folder import RunFolder


def launch_on(ranks, config, path):
    config, folder = with_settings(config, {"devices.trainer": ["cpu"] * ranks}), RunFolder(path)
    folder.scratch.mkdir(exist_ok=True)
    folder.live_config_file.write_text(to_toml(config, path))
    return launches.trainer(config, folder)


@contextmanager
def started(launch, log):
    """Its ranks die with it."""
    with log.open("ab") as file:
        torchrun = psutil.Popen(
            launch.command, env=os.environ | launch.environment, stdout=file, stderr=subprocess.STDOUT
        )
    try:
        yield torchrun
    finally:
        if torchrun.poll() is None:
            torchrun.kill()
        torchrun.wait()


def run_on_two_ranks(script, *arguments, scratch):
    # What `torchrun` sets under `run`, where ranks meet through a file that is named for the port.
    shared = os.environ | {SUPERVISED: "1", "WORLD_SIZE": "2", "MASTER_PORT": "0", "TMPDIR": str(scratch)}
    shared |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-c", script, *arguments]
    ranks = [subprocess.Popen(command, cwd=ROOT, env=shared | {"RANK": n, "LOCAL_RANK": n}) for n in "01"]
    assert [rank.wait() for rank in ranks] == [0, 0]


def rank_process(torchrun, rank):
    return next((each for each in torchrun.children() if each.environ().get("RANK") == str(rank)), None)


def log_lines(log, event):
    return [
        json.loads(line) for line in log.read_text().splitlines() if f'"event": "{event}"' in line and line[-1] == "}"
    ]


def checkpoint_lines(log, step):
    return [line for line in log_lines(log, "checkpoint") if line["step"] == step]
