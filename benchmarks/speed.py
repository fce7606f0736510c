"""Episodes a second against TRL's GRPOTrainer, with the same model, tasks, batch and cores."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import anyio
import torch

from benchmarks.rig import finished_run
from swe_events.config import load_config
from swe_events.events import Step
from swe_events.logs import silence_logs
from swe_events.models.building import empty_model
from swe_events.models.hub import fetch_model
from swe_events.models.layers import decoder_layers

ESSAYS = ["sorting", "hashing", "parsing", "caching", "threads", "testing", "logging", "sockets"]
LONG = ["steps=4", "trainer.batch_groups=2", "sampling.group_size=4", "sampling.max_new_tokens=512"]


class Timing(NamedTuple):
    seconds: float
    tokens: int


def variety(task: dict, completion: str) -> float:
    """A reward that differs within every group, so that no episode can be skipped."""
    return len(set(completion.split())) / 512


def long_settings(folder: Path) -> list[str]:
    prompts = [f"A complete guide to {topic} in Python, in twelve long chapters\n\nChapter 1." for topic in ESSAYS]
    tasks = [
        {"id": text[20:27], "prompt": text, "format": "completion", "stop": [], "split": "train"} for text in prompts
    ]
    (folder / "long.jsonl").write_text("".join(json.dumps(task) + "\n" for task in tasks))
    return [*LONG, f"tasks.file={folder / 'long.jsonl'}", "tasks.reward=benchmarks.speed:variety"]


async def time_ours(folder: Path, settings: list[str]) -> tuple[Timing, list[Step]]:
    """From the first task's release to the last step's event, which follows its delta."""
    async with finished_run(folder, [*settings, "eval.samples=0"]) as bus:
        started, steps = min(event.time for event in await bus.history("tasks")), await bus.history("steps")
    return Timing((steps[-1].time - started).total_seconds(), sum(each.metrics.sampled_tokens for each in steps)), steps


def time_trl(folder: Path, settings: list[str], micro_batches: int, bf16: bool) -> Timing:
    command = [sys.executable, "-m", "benchmarks.trl_steps", folder / "trl.json", f"--micro-batches={micro_batches}"]
    subprocess.run(
        [*command, *["--bf16"] * bf16, *(f"--set={each}" for each in settings)], check=True, capture_output=True
    )
    result = json.loads((folder / "trl.json").read_text())
    return Timing(result["times"][-1] - result["times"][0], sum(result["lengths"]))


def multiply_rate(threads: int) -> float:
    """Floating-point operations a second, on large square matrices."""
    torch.set_num_threads(threads)
    matrix, seconds = torch.randn(2048, 2048), []
    for _ in range(9):
        started = time.perf_counter()
        torch.mm(matrix, matrix)
        seconds.append(time.perf_counter() - started)
    return 2 * 2048**3 / statistics.median(seconds)


def trainer_rate(model: str, steps: list[Step]) -> float:
    """Six operations for each token and each weight of the layers. Attention and the optimiser count as nothing."""
    layers = decoder_layers(empty_model(fetch_model(model)))
    weights = sum(each.numel() for layer in layers for each in layer.parameters())
    learning = [step.metrics for step in steps if not step.skipped]
    return 6 * weights * sum(each.computed_tokens for each in learning) / sum(each.train_s for each in learning)


async def main(cases: list[str], overrides: list[str], micro_batches: int | None, bf16: bool) -> None:
    print(
        "| Completions | Tokens, ours and TRL's | Episodes/s | TRL's | Ratio | Trainer's share of the multiply rate |"
    )
    print("|---|--:|--:|--:|--:|--:|")
    for case in cases:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            settings = [*(long_settings(folder) if case == "long" else ["steps=10"]), *overrides]
            config = load_config(None, settings)
            episodes = config.steps * config.trainer.batch_groups * config.sampling.group_size
            ours, steps = await time_ours(folder / "run", settings)
            threads = config.trainer.threads or max(1, torch.get_num_threads() - torch.get_num_threads() // 2)
            share = trainer_rate(config.model.name, steps) / multiply_rate(threads)
            theirs = time_trl(folder, settings, micro_batches or config.trainer.batch_groups, bf16)
        print(
            f"| {case} | {ours.tokens / episodes:.0f}, {theirs.tokens / episodes:.0f} | {episodes / ours.seconds:.3g} "
            f"| {episodes / theirs.seconds:.3g} | {theirs.seconds / ours.seconds:.2f} | {share:.0%} |",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["short", "long"])
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--micro-batches", type=int, help="TRL's, in a step. By default, one for each group.")
    parser.add_argument("--bf16", action="store_true", help="for TRL, on a CPU that has instructions for it")
    given = parser.parse_args()
    silence_logs()
    anyio.run(main, [given.only] if given.only else ["short", "long"], given.set, given.micro_batches, given.bf16)
