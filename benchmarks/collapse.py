"""Whether top-p with keep-set replay prevents a collapse, in a setting where training without it does collapse.

Every arm is measured with the same two samplers, whatever it trained with, and its entropy over the whole vocabulary.
"""

import argparse
import statistics
from pathlib import Path

import anyio
import numpy as np
from matplotlib.figure import Figure

from benchmarks.arms import run_arms
from benchmarks.plain_loop import PlainLoop, open_plain_loop
from benchmarks.small_model import small_model, write_tasks
from swe_events.config import load_config
from swe_events.events import Sampling
from swe_events.events.task import Task
from swe_events.rl.estimates import pass_at_k
from swe_events.rollout.agents.agent import Rollout
from swe_events.tasks.scheduler import episode_samplings
from swe_events.tasks.splits import load_tasks

EVALUATIONS, SAMPLES = 4, 8
SAMPLERS = {"plain": 1.0, "top-p": 0.95}
SETTINGS = [
    *("steps=960", "trainer.batch_groups=4", "trainer.learning_rate=5e-4", "trainer.max_staleness=8"),
    *("model.quantization=nvfp4", "trainer.quantization_aware=false"),
    *("sampling.top_k=4096", "sampling.max_new_tokens=32"),
]
ARMS = {
    "No top-p": ["sampling.top_p=1"],
    "Top-p, no replay": ["trainer.replay_keep_sets=false"],
    "Top-p, replay": [],
}
PANELS = {"entropy": "entropy, whole vocabulary", "plain pass@1": "pass@1", "plain pass@8": "pass@8"}

_grades: dict = {}


async def sample(loop: PlainLoop, tasks: list[Task], top_p: float) -> list[list[Rollout]]:
    groups = {}

    async def sample_group(task: Task) -> None:
        sampling = Sampling(temperature=1, top_p=top_p, top_k=4096, max_new_tokens=32, seed=0).derived(task.id)
        groups[task.id] = await loop.agent.rollout(task, episode_samplings(sampling, SAMPLES), loop.step)

    async with anyio.create_task_group() as sampling:
        for task in tasks:
            sampling.start_soon(sample_group, task)
    return [groups[task.id] for task in tasks]


async def measure(loop: PlainLoop, tasks: list[Task]) -> dict[str, float]:
    figures = {"step": loop.step}
    for name, top_p in SAMPLERS.items():
        groups = await sample(loop, tasks, top_p)
        passes = [sum(episode.score.passed for episode in group) for group in groups]
        for k in (1, SAMPLES):
            figures[f"{name} pass@{k}"] = statistics.fmean(pass_at_k(SAMPLES, passed, k) for passed in passes)
        if top_p == 1:
            # Nothing was cut from these distributions, so the mean of -log p estimates the whole vocabulary's entropy.
            log_probs = [value for group in groups for episode in group for value in episode.generation.log_probs]
            figures["entropy"] = -statistics.fmean(log_probs)
    return figures


async def train(overrides: list[str]) -> dict:
    config = load_config(None, overrides)
    held_out = load_tasks(config.tasks).held_out
    async with open_plain_loop(config, _grades) as loop:
        points = [await measure(loop, held_out)]
        while loop.step < config.steps:
            await loop.advance()
            if loop.step * EVALUATIONS % config.steps == 0:
                points.append(await measure(loop, held_out))
    return {"points": points}


def plot(runs_by_arm: dict[str, list[dict]], picture: Path) -> None:
    """Lines are means over the seeds, and bands their range."""
    figure = Figure(figsize=(11, 3.1), dpi=90, layout="constrained")
    for (name, title), axes in zip(PANELS.items(), figure.subplots(1, 3), strict=True):
        for label, runs in runs_by_arm.items():
            steps = [point["step"] for point in runs[0]["points"]]
            values = np.array([[point[name] for point in run["points"]] for run in runs])
            axes.plot(steps, values.mean(0), label=label)
            axes.fill_between(steps, values.min(0), values.max(0), alpha=0.15, linewidth=0)
        axes.set(xlabel="step", title=title, ylim=(0, None))
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*axes.get_legend_handles_labels(), frameon=False, loc="outside right center")
    figure.savefig(picture)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("runs/ablation"), help="holds the model and each result")
    parser.add_argument("--picture", type=Path, default=Path("docs/benchmarks/collapse.png"))
    parser.add_argument("--arm", action="append", choices=ARMS, help="by default, all")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    given = parser.parse_args()
    inputs = [f"model.name={small_model(given.folder / 'small-model')}", f"tasks.file={write_tasks(given.folder)}"]
    runs_by_arm = {}
    for label in given.arm or ARMS:
        arms = [[*SETTINGS, *inputs, *ARMS[label], *given.set, f"seed={seed}"] for seed in given.seeds]
        runs = runs_by_arm[label] = run_arms(train, arms, given.folder)
        for name in sorted(runs[0]["points"][0].keys() - {"step"}):
            curves = (" ".join(f"{point[name]:.3f}" for point in run["points"]) for run in runs)
            print(f"{label:17} {name:13} {' | '.join(curves)}", flush=True)
    plot(runs_by_arm, given.picture)


if __name__ == "__main__":
    main()
