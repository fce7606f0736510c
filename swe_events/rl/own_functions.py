"""A user's own advantage and loss. They come from the config alone: a name in the log is never imported."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from swe_events.config import Config
from swe_events.config.functions import import_function
from swe_events.errors import RunError, one_line

if TYPE_CHECKING:
    from torch import Tensor

_LOSS_PARAMETERS = ("log_probs", "engine_log_probs", "advantages", "sequences")


@dataclass(frozen=True)
class OwnFunctions:
    advantage: Callable[[list[float]], list[float]] | None = None
    loss: "Callable[[Tensor, Tensor, Tensor, Tensor], Tensor] | None" = None

    @classmethod
    def named_in(cls, config: Config) -> Self:
        trainer, path = config.trainer, config.tasks.import_path
        advantage = trainer.advantage and import_function("trainer.advantage", trainer.advantage, path, "rewards")
        loss = trainer.loss and import_function("trainer.loss", trainer.loss, path, *_LOSS_PARAMETERS)
        return cls(_checked_advantage(advantage) if advantage else None, _checked_loss(loss) if loss else None)


def _checked_advantage(function: Callable[..., Any]) -> Callable[[list[float]], list[float]]:
    def advantage(rewards: list[float]) -> list[float]:
        try:
            values = [float(each) for each in function(list(rewards))]
        except Exception as error:
            raise RunError(f"trainer.advantage failed on {rewards} ({one_line(error)}); mend it and resume") from error
        if len(values) != len(rewards) or not all(map(math.isfinite, values)):
            raise RunError(f"trainer.advantage gave {values} for {rewards}; return a finite number for each reward")
        return values

    return advantage


def _checked_loss(function: Callable[..., Any]) -> "Callable[..., Tensor]":
    def loss(log_probs: "Tensor", *others: "Tensor") -> "Tensor":
        try:
            values: Tensor = function(log_probs, *others)
        except Exception as error:
            raise RunError(f"trainer.loss failed ({one_line(error)}); mend it and resume") from error
        if getattr(values, "shape", None) != log_probs.shape or values.requires_grad != log_probs.requires_grad:
            raise RunError("trainer.loss must return a tensor with one loss for each token, computed from log_probs")
        return values

    return loss
