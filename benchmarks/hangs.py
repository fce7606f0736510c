"""Freezes each process of a live run in turn, and times how soon `run` names it and how long Ctrl-C then takes."""

import signal
import subprocess
import tempfile
import time
from pathlib import Path

import psutil

from tests.e2e.watching import child, read_to_step
from tests.harness import COMMAND
from tests.tiny import make_model, write_tasks

PROCESSES = ("trainer", "feeder", "rollout", "controller", "engine", "kafka.Kafka")


def freeze(process: str, command: list[str]) -> str:
    run = psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, start_new_session=True)
    try:
        read_to_step(run, 3)
        child(run, process).suspend()
        frozen_at = time.monotonic()
        line = next(line for line in run.stdout if line.startswith(("Blocked", "No step for")))
        named_at = time.monotonic()
        run.send_signal(signal.SIGINT)
        run.communicate()
        return f"| {process} | {named_at - frozen_at:.0f} s | {time.monotonic() - named_at:.0f} s | {line.strip()} |"
    finally:
        if run.poll() is None:
            run.kill()


def main(folder: Path) -> None:
    inputs = [f"--model={make_model(folder / 'model')}", f"--tasks={write_tasks(folder / 'tasks.jsonl')}"]
    command = [*COMMAND, "run", *inputs, "--steps=100000", "--set=eval.samples=0", "--set=model.device=cpu"]
    print("| Frozen | Named after | Stopped in | Line |\n|---|--:|--:|---|")
    for process in PROCESSES:
        print(freeze(process, [*command, f"--dir={folder / process.replace('.', '-')}-run"]), flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="swe-events-hangs-") as scratch:
        main(Path(scratch))
