"""Published objectives by name. Each is a choice of loss, advantage scale and mean, which single keys may override."""

from swe_events.config import Config
from swe_events.events.training import ObjectiveSettings

PRESETS = {
    # https://arxiv.org/abs/2506.13585, with the advantages of Dr. GRPO
    "cispo": ObjectiveSettings(),
    # https://arxiv.org/abs/2402.03300
    "grpo": ObjectiveSettings(loss="ppo", advantage_scale="group", loss_mean="episode"),
    # https://arxiv.org/abs/2503.20783
    "dr_grpo": ObjectiveSettings(loss="ppo", loss_mean="constant"),
    # https://arxiv.org/abs/2503.14476
    "dapo": ObjectiveSettings(loss="ppo", advantage_scale="group", clip_high=0.28),
    # https://arxiv.org/abs/2507.18071
    "gspo": ObjectiveSettings(loss="gspo", advantage_scale="group", loss_mean="episode", clip_low=3e-4, clip_high=4e-4),
    # https://arxiv.org/abs/2510.13786
    "scalerl": ObjectiveSettings(advantage_scale="batch", loss_mean="prompt", counts_equal_groups=False),
}
_OVERRIDES = ("advantage_scale", "loss_mean", "clip_low", "clip_high")


def objective_settings(config: Config) -> ObjectiveSettings:
    """The preset that `trainer.objective` names, with the keys that the config sets beside it."""
    given = {key: value for key, value in config.trainer if key in _OVERRIDES and value is not None}
    settings = PRESETS[config.trainer.objective].model_copy(update=given)
    if settings.loss_mean == "constant":
        return settings.model_copy(update={"constant_length": config.sampling.max_new_tokens})
    return settings
