"""Loading a causal language model, and preparing it for the method that computes it (`methods.py`)."""

from pathlib import Path

import numpy as np
import structlog
import torch
from transformers import PreTrainedModel

from swe_events.errors import RunError, one_line
from swe_events.models.building import load_model
from swe_events.models.methods import Method
from swe_events.models.precision import fuse_activations
from swe_events.models.self_check import Choice, Comparison, choose_method

log = structlog.get_logger(__name__)

_CHOICE = "swe_events_choice"
_choices: dict[str, Choice] = {}
"""By config, as a process may load several models of one shape."""


def load_policy(folder: Path, device: str = "cpu", *, trust_remote_code: bool = False) -> PreTrainedModel:
    """Load and prepare a model. Its parameters are fp32, whatever dtype the folder stores them in."""
    model = load_model(folder, choose_device(device), trust_remote_code=trust_remote_code)
    choose_for(model, model.device)
    prepare_policy(model)
    return model


def choose_device(device: str) -> torch.device:
    """The named device. `auto` is CUDA if it is available, and otherwise the CPU."""
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    return torch.device(device)


def choose_for(model: PreTrainedModel, device: torch.device) -> Choice:
    """Choose how to compute the model, which needs no weights yet. Raises `RunError` if no method is right for it."""
    key = f"{type(model).__name__} {device} {model.config.to_json_string()}"
    if key not in _choices:
        try:
            with torch.enable_grad():
                _choices[key] = choose_method(model.config, device)
        except Exception as error:
            raise _unsupported(model, error) from error
    choice = _choices[key]
    if choice.reason:
        log.info("not using tree attention", method=choice.method.value, model_has=choice.reason)
    setattr(model, _CHOICE, choice)
    return choice


def choice_of(model: PreTrainedModel) -> Choice:
    """What `choose_for` chose for this model."""
    choice: Choice = getattr(model, _CHOICE)
    return choice


@torch.no_grad()
def prepare_policy(model: PreTrainedModel) -> None:
    """Once the weights are in, switch to the chosen attention, and check a few of the real model's logits."""
    method, attention, _ = choice_of(model)
    try:
        tolerance = 1e-3 if model.dtype == torch.float32 else 0.05
        if method is not Method.TREE:
            model.set_attn_implementation(attention)
        comparison = Comparison(model, [np.array([1, 2, 3]), np.array([1, 4, 2])], tolerance)
        model.set_attn_implementation(attention)
        problem = comparison.problem(method)
        if problem:
            raise RunError(f"with its real weights, {problem}")
    except Exception as error:
        raise _unsupported(model, error) from error
    fuse_activations(model)


def _unsupported(model: PreTrainedModel, error: Exception) -> RunError:
    return RunError(f"{type(model).__name__} is not supported: {one_line(error)}; choose another model")
