"""Consecutive versions of a model from real training, made once and kept as model folders.

Ten batches are sampled from the starting model. Each learning rate trains on the same ten, with importance weights.
"""

import argparse
import functools
from pathlib import Path
from typing import TYPE_CHECKING

import anyio

from swe_events.agents.single_turn import sampling_for
from swe_events.config import Config
from swe_events.events import Assignment, Masks, StepSettings, Trajectory
from swe_events.files import whole_or_absent
from swe_events.logs import silence_logs
from swe_events.models.hub import companion_files, fetch_model
from swe_events.rl.episode import Episode
from swe_events.tasks.splits import load_tasks
from swe_events.weights.share import Alone, Share
from swe_events.weights.tensor_file import WEIGHTS_FILE, create_tensor_file

if TYPE_CHECKING:
    from torch import Tensor

CONFIG = Config()
LEARNING_RATES = (1e-6, CONFIG.trainer.learning_rate)
STEPS = 10
FOLDER = Path(__file__).resolve().parent.parent / "runs" / "benchmarks"


def consecutive_versions(learning_rate: float) -> tuple[Path, Path]:
    """The folders of versions 9 and 10. The first call for a rate trains them, which takes minutes."""
    folder = FOLDER / f"lr-{learning_rate:g}"
    if not folder.exists():
        with whole_or_absent(folder) as scratch:
            _train(learning_rate, scratch)
    return folder / f"version-{STEPS - 1}", folder / f"version-{STEPS}"


def _train(learning_rate: float, folder: Path) -> None:
    import torch

    from tests.learning import load_learner, served

    batches, trainer = _batches(), CONFIG.trainer
    learner = load_learner(fetch_model(CONFIG.model.name))
    start = served(learner).checksum(Alone())
    torch.manual_seed(CONFIG.seed)
    for master in learner.masters.values():
        _dither(master)
    learner.round_masters()
    assert served(learner).checksum(Alone()) == start, "dithering must not change the served model"
    for step, batch in enumerate(batches, 1):
        settings = StepSettings(
            learning_rate=learning_rate * min(1, step / trainer.warmup_steps),
            weight_decay=trainer.weight_decay,
            max_grad_norm=trainer.max_grad_norm,
            max_ratio=trainer.max_ratio,
            micro_batch_tokens=trainer.micro_batch_tokens,
        )
        result = learner.step(batch, settings, {0: step - 1})
        assert not result.skipped, result.skipped
        print(f"learning rate {learning_rate:g}: step {step} of {STEPS}", flush=True)
        if step >= STEPS - 1:
            _save(served(learner), folder / f"version-{step}")


def _dither(master: "Tensor") -> None:
    """Move each master to a uniform point of its bf16 rounding interval, where a long run would have left it.

    Fresh masters lie exactly on bf16 values, so few cross a boundary in the first steps, which flatters any codec.
    """
    import torch

    magnitude = master.abs().view(torch.int32)
    low, high = ((magnitude + offset).clamp(min=0).view(torch.float32) for offset in (-0x7FFF, 0x7FFF))
    master.copy_(torch.lerp(low, high, torch.rand_like(master)).copysign(master))


def _save(weights: Share, folder: Path) -> None:
    folder.mkdir(parents=True)
    for name, data in companion_files(fetch_model(CONFIG.model.name), CONFIG.model.dtype).items():
        (folder / name).write_bytes(data)
    file = create_tensor_file(folder / WEIGHTS_FILE, weights.specs)
    for chunk in weights.chunks:
        file[chunk][:] = weights[chunk]


@functools.cache
def _batches() -> list[list[Episode]]:
    silence_logs()
    return anyio.run(_sample)


async def _sample() -> list[list[Episode]]:
    from swe_events.agents.assembly import agent_with_own_engine

    tasks, groups = load_tasks(CONFIG.tasks), CONFIG.trainer.batch_groups
    episodes: dict[int, list[Episode]] = {}

    async def attempt(group: int) -> None:
        task = tasks.for_group(group, CONFIG.seed)
        events = await agent.attempt(
            Assignment(
                run_id="benchmark",
                group=group,
                group_size=CONFIG.sampling.group_size,
                min_version=0,
                task=task,
                sampling=sampling_for(CONFIG, task, group),
            )
        )
        masks = {event.trajectory_id: event.keep_sets for event in events if isinstance(event, Masks)}
        scored = [event for event in events if isinstance(event, Trajectory) and not event.failure]
        episodes[group] = [Episode(trajectory, masks[trajectory.id]) for trajectory in scored]

    print(f"sampling {STEPS} batches from {CONFIG.model.name}", flush=True)
    async with (
        agent_with_own_engine(CONFIG, fetch_model(CONFIG.model.name), 0) as agent,
        anyio.create_task_group() as attempts,
    ):
        for group in range(STEPS * groups):
            attempts.start_soon(attempt, group)
    return [
        [episode for group in range(first, first + groups) for episode in episodes[group]]
        for first in range(0, STEPS * groups, groups)
    ]


def main() -> None:
    from swe_events.models.process import prepare_process

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, help="by default, all cores")
    prepare_process(parser.parse_args().threads)
    for learning_rate in LEARNING_RATES:
        print(*consecutive_versions(learning_rate), flush=True)


if __name__ == "__main__":
    main()
