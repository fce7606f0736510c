"""Trains a small model with and without each remedy, on three seeds, and plots the runs. It resumes if interrupted."""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from benchmarks.arms import run_arms
from benchmarks.plain_loop import open_plain_loop
from benchmarks.small_model import small_model, write_tasks
from swe_events.config import load_config

SEEDS, EVALUATIONS, WINDOW = (0, 1, 2), 4, 5
COMMON = [
    "steps=120",
    "trainer.batch_groups=4",
    "trainer.learning_rate=3e-4",
    "trainer.max_staleness=0",
    "eval.samples=2",
]
NVFP4, NO_WEIGHTS = "model.quantization=nvfp4", "trainer.importance=off"
STUDIES = {
    "top-p": {
        "no top-p": ["sampling.top_p=1", "sampling.top_k=4096"],
        "top-p, no replay": ["trainer.replay_keep_sets=false"],
        "top-p, replay": [],
    },
    "nvfp4": {
        "bf16": [],
        "NVFP4, not aware": [NVFP4, "trainer.quantization_aware=false"],
        "NVFP4, aware": [NVFP4],
    },
    "staleness": {
        f"staleness {steps}{label}": [*[f"trainer.max_staleness={steps}"] * bool(steps), *settings]
        for steps in (0, 2, 8)
        for label, settings in (("", []), (", no weights", [NO_WEIGHTS]))
    },
    "optimizer": {"AdamW": [], "Muon": ["trainer.optimizer=muon"]},
}
PANELS = {"entropy": "entropy", "kl_mismatch": "KL mismatch", "pass_rate": "held-out pass rate"}

_grades: dict = {}


async def train(overrides: list[str]) -> dict:
    config, curves = load_config(None, overrides), {name: [] for name in PANELS}
    async with open_plain_loop(config, _grades) as loop:
        while True:
            if loop.step * EVALUATIONS % config.steps == 0:
                curves["pass_rate"].append((loop.step, (await loop.evaluate()).pass_rate))
            if loop.step == config.steps:
                return curves
            metrics = await loop.advance()
            for name in ("entropy", "kl_mismatch"):
                curves[name].append((loop.step, getattr(metrics, name)))


def report(study: str, common: list[str], folder: Path, picture: Path) -> None:
    """Lines are means over the seeds, and bands their range."""
    figure = Figure(figsize=(11, 3.1), dpi=90, layout="constrained")
    panels = dict(zip(PANELS, figure.subplots(1, 3), strict=True))
    for number, (label, arm) in enumerate(STUDIES[study].items()):
        runs, cells = run_arms(train, [[*common, *arm, f"seed={seed}"] for seed in SEEDS], folder), []
        color, dashes = (f"C{number // 2}", ["-", "--"][number % 2]) if study == "staleness" else (f"C{number}", "-")
        for name, axes in panels.items():
            steps, values = np.array([run[name] for run in runs], float).transpose(2, 0, 1)
            if name == "pass_rate":
                cells.append(f"{values[:, 0].mean():.1%} → " + ", ".join(f"{each:.1%}" for each in values[:, -1]))
            else:
                cells.append(f"{values[:, -10:].mean():.3f}" if name == "entropy" else f"{values.mean():.1e}")
                steps, values = (each.reshape(len(SEEDS), -1, WINDOW).mean(-1) for each in (steps, values))
            axes.plot(steps[0], values.mean(0), dashes, color=color, label=label)
            axes.fill_between(steps[0], values.min(0), values.max(0), color=color, alpha=0.15, linewidth=0)
            axes.set(xlabel="step", title=PANELS[name], yscale="linear" if name == "pass_rate" else "log")
            axes.spines[["top", "right"]].set_visible(False)
        print(f"| {label} | {' | '.join(cells)} |")
    figure.legend(*panels["entropy"].get_legend_handles_labels(), frameon=False, loc="outside right center")
    figure.savefig(picture)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("runs/ablation"), help="holds the model and each result")
    parser.add_argument("--pictures", type=Path, default=Path("docs/benchmarks"))
    parser.add_argument("--study", action="append", choices=STUDIES, help="by default, all")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="such as another model.name")
    given = parser.parse_args()
    model = small_model(given.folder / "small-model")
    common = [*COMMON, f"model.name={model}", f"tasks.file={write_tasks(given.folder)}", *given.set]
    print("| Arm | Entropy, last 10 steps | KL mismatch, mean | Held-out pass rate, by seed |\n|---|--:|--:|--:|")
    for study in given.study or STUDIES:
        report(study, common, given.folder, given.pictures / f"ablation-{study}.png")


if __name__ == "__main__":
    main()
