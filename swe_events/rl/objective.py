"""The training objective: group-relative advantages, as in GRPO, and the loss that a config names.

A group is the episodes sampled together for one task. The advantage and the loss may each be a user's function. Only
functions that the config names are imported, never one named in a Kafka record. Choosing an objective imports no torch.
"""

import math
import pkgutil
import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from swe_events.config import Config
from swe_events.config.functions import import_function
from swe_events.errors import RunError, one_line

Advantage = Callable[[list[float]], list[float]]
"""A function from one group's rewards to its advantages."""
if TYPE_CHECKING:
    from swe_events.rl.losses import Loss, LossInputs, LossOutputs

LOSSES = {
    "cispo": "swe_events.rl.losses:cispo",
    "ppo": "swe_events.rl.losses:ppo",
    "gspo": "swe_events.rl.losses:gspo",
}
"""The built-in losses, by the name that `trainer.loss` takes."""
_PROPORTIONAL_TO_ADVANTAGE = (None, "cispo", "ppo", "gspo")
"""The values of `trainer.loss` under which an episode with zero advantage has no gradient."""
_HOOK_PARAMETERS = ("log_probs", "engine_log_probs", "advantages", "sequences")


def minus_mean(rewards: list[float]) -> list[float]:
    """Subtract the group's mean reward, with no division by the standard deviation.

    This is the advantage of Dr. GRPO (https://arxiv.org/abs/2503.20783).
    """
    # `statistics.mean` is exact, so equal rewards give advantage 0. Adam would scale a rounding error to a full update.
    mean = statistics.mean(rewards)
    return [reward - mean for reward in rewards]


def has_signal(rewards: Sequence[float], successes_differ: bool) -> bool:
    """Whether a group can give a gradient: its rewards are not all equal.

    Set `successes_differ` if a length penalty will be applied. A group of only successes (rewards of at least 1) then
    counts too, since the penalty may make their rewards differ.
    """
    return min(rewards) < max(rewards) or (successes_differ and min(rewards) >= 1)


def group_advantages(rewards: Sequence[float], groups: Sequence[int], rule: Advantage = minus_mean) -> list[float]:
    """Apply `rule` within each group, and return advantages in the order of `rewards`.

    `groups[i]` is the group of `rewards[i]`. Groups may be interleaved and of any size.
    """
    by_group = defaultdict(list)
    for reward, group in zip(rewards, groups, strict=True):
        by_group[group].append(reward)
    advantages = {group: iter(rule(group_rewards)) for group, group_rewards in by_group.items()}
    return [next(advantages[group]) for group in groups]


def built_in_loss(name: str) -> "Loss":
    """The loss of this name in `LOSSES`. Its module, and so torch, is imported on the first call."""
    if name not in LOSSES:
        raise RunError(f"trainer.loss: no loss is called {name}; give {', '.join(LOSSES)} or module:function")
    return lambda inputs: pkgutil.resolve_name(LOSSES[name])(inputs)


def preset_loss(inputs: "LossInputs") -> "LossOutputs":
    """The built-in loss that the step's recorded objective names."""
    return built_in_loss(inputs.settings.objective.loss)(inputs)


@dataclass(frozen=True)
class Objective:
    """How a group's rewards become advantages, and how those become a loss."""

    advantage: Advantage = minus_mean
    loss: "Loss" = preset_loss
    needs_zero_advantages: bool = False
    """Whether an episode with zero advantage may still have a gradient, and so must go through the model."""

    @classmethod
    def from_config(cls, config: Config) -> Self:
        """Build the objective from `trainer.advantage` and `trainer.loss`. Raises `RunError` if either is unusable."""
        trainer = config.trainer
        import_path = config.tasks.import_path
        advantage: Advantage = minus_mean
        if trainer.advantage:
            hook = import_function("trainer.advantage", trainer.advantage, import_path, "rewards")
            advantage = _advantage_from_hook(hook)
        loss: Loss = preset_loss
        if trainer.loss and ":" in trainer.loss:
            loss = loss_from_hook(import_function("trainer.loss", trainer.loss, import_path, *_HOOK_PARAMETERS))
        elif trainer.loss:
            loss = built_in_loss(trainer.loss)
        return cls(advantage, loss, needs_zero_advantages=trainer.loss not in _PROPORTIONAL_TO_ADVANTAGE)


def _advantage_from_hook(hook: Callable[..., Any]) -> Advantage:
    """Wrap a user's advantage function, and check that it returns a finite number for each reward."""

    def advantage(rewards: list[float]) -> list[float]:
        try:
            values = [float(value) for value in hook(list(rewards))]
        except Exception as error:
            raise RunError(f"trainer.advantage failed on {rewards} ({one_line(error)}); fix it and resume") from error
        if len(values) != len(rewards) or not all(map(math.isfinite, values)):
            raise RunError(f"trainer.advantage gave {values} for {rewards}; return a finite number for each reward")
        return values

    return advantage


def loss_from_hook(hook: Callable[..., Any]) -> "Loss":
    """Adapt a user's function of four tensors to the `Loss` interface, and check what it returns."""

    def loss(inputs: "LossInputs") -> "LossOutputs":
        from swe_events.rl.losses import LossOutputs

        log_probs = inputs.log_probs
        try:
            values = hook(log_probs, inputs.engine_log_probs, inputs.advantages, inputs.sequences)
        except Exception as error:
            raise RunError(f"trainer.loss failed ({one_line(error)}); fix it and resume") from error
        if getattr(values, "shape", None) != log_probs.shape or values.requires_grad != log_probs.requires_grad:
            raise RunError("trainer.loss must return a tensor with one loss for each token, computed from log_probs")
        return LossOutputs(values)

    return loss
