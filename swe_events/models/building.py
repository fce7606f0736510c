"""Building a model from a folder's config, and filling in its weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig, PreTrainedModel

from swe_events.errors import RunError, one_line
from swe_events.models.slices import Slice, published_slices, read_slices


def load_model(folder: Path, device: torch.device) -> PreTrainedModel:
    """Load a folder's model. Its parameters are fp32, whatever dtype the folder stores them in."""
    with loading(folder):
        model = empty_model(folder)
        allocate(model, device)
        slices = published_slices(model)
        for name, values in read_all(folder, slices).items():
            part = slices[name]
            part.tensor.data.view(-1)[part.start : part.stop] = values
    return model


@contextmanager
def loading(folder: Path) -> Iterator[None]:
    """Turn any error in the block into a `RunError` that names the model's folder."""
    try:
        yield
    except Exception as error:
        raise RunError(f"cannot load the model in {folder} ({one_line(error)})") from error


def empty_model(folder: Path) -> PreTrainedModel:
    """Build the model with its parameters on the meta device. Buffers are real, as the model may compute them."""

    def without_memory(_module: nn.Module, _name: str, parameter: nn.Parameter) -> nn.Parameter:
        return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"))

    config = AutoConfig.from_pretrained(folder)
    with nn.modules.module.register_module_parameter_registration_hook(without_memory):  # type: ignore[arg-type]
        model: PreTrainedModel = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    if (folder / "generation_config.json").exists():
        model.generation_config = GenerationConfig.from_pretrained(folder)
    model.eval()
    return model


def allocate(module: nn.Module, device: torch.device) -> None:
    """Give meta parameters uninitialised memory on `device`, and move the buffers there.

    Unlike `to_empty`, this keeps tied parameters tied, and keeps the buffers' values.
    """
    for parameter in module.parameters():
        if parameter.is_meta:
            torch.utils.swap_tensors(parameter, nn.Parameter(torch.empty_like(parameter, device=device)))
    for buffer in module.buffers():
        buffer.data = buffer.data.to(device)


def read_all(folder: Path, slices: dict[str, Slice]) -> dict[str, Tensor]:
    """Like `read_slices`, but raises `RunError` if the folder lacks any of the tensors."""
    found = read_slices(folder, slices)
    missing = [name for name in slices if name not in found]
    if missing:
        raise RunError(f"its files lack {len(missing)} tensors, such as {missing[0]}")
    return found
