"""The learning-rate schedule, and the settings that are recorded with each step."""

import math
from collections.abc import Mapping

from swe_events.config import Config
from swe_events.config.settings import TrainerConfig
from swe_events.events import StepSettings
from swe_events.rl.presets import objective_settings

ARITHMETIC = 3
"""The version of the trainer's arithmetic. Raise it with any change that rounds a step differently."""


def learning_rate(trainer: TrainerConfig, step: int, steps: int) -> float:
    """The learning rate at `step`, counted from 1: a linear warm-up, then constant, linear or cosine decay.

    The warm-up ends at `trainer.learning_rate`. A decay ends at `final_rate_share` times that rate, on the last step.
    """
    if step < trainer.warmup_steps:
        return trainer.learning_rate * step / trainer.warmup_steps
    peak_step = max(1, trainer.warmup_steps)
    progress = min(1, (step - peak_step) / max(1, steps - peak_step))
    decay = {"constant": 0, "linear": progress, "cosine": (1 - math.cos(math.pi * progress)) / 2}[trainer.schedule]
    return trainer.learning_rate * (1 - decay * (1 - trainer.final_rate_share))


def step_settings(
    config: Config, step: int, compute_dtype: str = "float32", staleness: Mapping[int, int] = {}
) -> StepSettings:
    """The settings to record with a step's batch, so that the step can be repeated exactly after a config change.

    `staleness` maps each weight version to how many steps old it is.
    """
    rate = learning_rate(config.trainer, step, config.steps)
    chosen = {"learning_rate": rate, "compute_dtype": compute_dtype, "arithmetic": ARITHMETIC}
    chosen["objective"] = objective_settings(config)
    if (config.trainer.stale_tokens or ("weight" if config.trainer.open_groups else "mask")) == "mask":
        fresh = (version for version, age in staleness.items() if age <= config.trainer.max_staleness)
        chosen["oldest_version"] = min(fresh, default=0)
    return StepSettings.model_validate(dict(config.trainer) | chosen)
