"""Which config keys are recorded in the run's event log, and which may change when a run resumes."""

from typing import Any

from swe_events.config.loading import REWARD_WEIGHT, Settings, to_settings
from swe_events.config.settings import Config
from swe_events.errors import RunError

_AFFECT_TRAINING = (
    *("seed", "steps", "model.", "tasks.", "sandbox.", "agent.", "sampling."),
    *("trainer.", "length_penalty.", "weights."),
)
"""Prefixes of the config keys that are recorded in the event log."""
_NEVER_RECORDED = ("agent.env", "model.trust_remote_code")
"""The first may hold secrets. The second is for whoever reads the log to decide."""
_FIXED = (
    *("name", "seed", "store.url", "model.name", "model.dtype", "model.quantization"),
    *("trainer.optimizer", "trainer.quantization_aware", "trainer.lora_rank", "trainer.lora_rate_factor", "sft.steps"),
)
"""The config keys that may not change when a run resumes."""


def training_settings(config: Config) -> Settings:
    """The settings that affect training, to record in the log."""
    settings = to_settings(config)
    settings["agent.harnesses"] = _without_env(settings["agent.harnesses"])
    settings["tasks.sets"] = _without_env(settings["tasks.sets"])
    return {
        key: value for key, value in settings.items() if key.startswith(_AFFECT_TRAINING) and key not in _NEVER_RECORDED
    }


def _without_env(value: Any) -> Any:
    """Empty each `env` in these nested settings, as it may hold secrets."""
    if isinstance(value, dict):
        return {key: [] if key == "env" else _without_env(item) for key, item in value.items()}
    return [_without_env(item) for item in value] if isinstance(value, list) else value


def changes_on_resume(before: Settings, after: Settings) -> list[str]:
    """Describe each changed setting. Raises `RunError` for a key that is fixed for the life of a run."""
    before = {"trainer.lora_rank": 0} | before if before else before  # Release 0.1.0 recorded no such key.
    if before:
        before = {key: 1.0 for key in after if key.startswith(REWARD_WEIGHT)} | before
    changed = [key for key in after if key in before and before[key] != after[key]]
    for key in changed:
        if key in _FIXED:
            raise RunError(
                f"this run has {key} = {before[key]}, which cannot change to {after[key]}; "
                "leave it as it was, or start a new run"
            )
    return [f"{key}: {before[key]} -> {after[key]}" for key in changed]
