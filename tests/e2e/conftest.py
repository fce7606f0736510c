import subprocess

import psutil
import pytest

from tests.harness import COMMAND


@pytest.fixture(scope="session")
def tiny_run(tiny_model, tiny_tasks):
    """The arguments of a `run` on the tiny model, less its folder and length."""
    settings = ["trainer.learning_rate=1e-3", "trainer.batch_groups=4", "model.device=cpu"]
    return ["run", "--model", tiny_model, "--tasks", tiny_tasks, *(f"--set={each}" for each in settings)]


@pytest.fixture
def start():
    """Starts `swe-events` in the background, and kills what is left of it afterwards."""
    started = []

    def start(*arguments, **options):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True} | options
        started.append(psutil.Popen([*COMMAND, *map(str, arguments)], start_new_session=True, **options))
        return started[-1]

    yield start
    for process in started:
        if process.poll() is None:
            process.kill()
        process.wait()
