import subprocess
from contextlib import ExitStack

import httpx
import pytest

from swe_events.config.loading import to_toml
from swe_events.runs.child_process import free_ports
from tests.harness import COMMAND


@pytest.fixture
def start_monitor(tmp_path):
    """Starts the command on a config. Returns a client of its routes, and the process."""

    def start(config, *options):
        (tmp_path / "config.toml").write_text(to_toml(config, tmp_path))
        command = [*COMMAND, "monitor", tmp_path / "config.toml", f"--set=monitor.port={free_ports(1)[0]}"]
        command += [f"--set=monitor.index_dir={tmp_path / 'index'}", *options]
        process = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        stack.callback(process.kill)
        url, _, process.token = process.stdout.readline().split()[-1].partition("/?token=")
        return stack.enter_context(httpx.Client(base_url=url, timeout=60)), process

    with ExitStack() as stack:
        yield start
