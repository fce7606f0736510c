"""Building a model from a folder's config, and filling in its weights.

The model has the class that `AutoModelForCausalLM` gives it, or failing that `AutoModelForImageTextToText`. Of a
multimodal wrapper only the text model and its head are built.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForCausalLM,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
)

from swe_events.errors import RunError, one_line
from swe_events.models.auto_classes import load_model_config
from swe_events.models.slices import PublishedTensor, published_slices, remember_files
from swe_events.models.stored import FLOAT_DTYPES, StoredTensors
from swe_events.weights.tensors import BadWeights

_HUGE_ELEMENTS = 1 << 30
"""More than any buffer has."""
_UNTIED = "swe_events_untied"


def load_model(folder: Path, device: torch.device, *, trust_remote_code: bool = False) -> PreTrainedModel:
    """Load a folder's model. Its parameters are fp32, whatever dtype the folder stores them in."""
    with loading(folder):
        stored = StoredTensors(folder)
        model = model_for_files(folder, stored, trust_remote_code=trust_remote_code)
        allocate(model, device)
        published = published_slices(model)
        check_complete(model, published)
        check_dtypes(stored, published)
        for name, tensor in published.items():
            write_whole(tensor, stored.read(name))
    return model


@contextmanager
def loading(folder: Path) -> Iterator[None]:
    """Turn any error in the block into a `RunError` that names the model's folder."""
    try:
        yield
    except Exception as error:
        if type(error) is RunError:  # It names the folder already, and shortening it could cut off the fix.
            raise
        raise RunError(f"cannot load the model in {folder} ({one_line(error)})") from error


def model_from_config(config: PreTrainedConfig) -> PreTrainedModel:
    """Build the model in fp32, with random weights."""
    if type(config).__module__.startswith("transformers."):
        model_class = _model_class(config)
        is_text_only = model_class.config_class is config.sub_configs.get("text_config")
        own_config = config.get_text_config() if is_text_only else config
        model: PreTrainedModel = model_class._from_config(own_config, dtype=torch.float32)
    else:  # A config of a remote class exists only if the user trusted its code.
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32, trust_remote_code=True)
    if getattr(model.config, "text_config", None) is not None:
        _keep_only(model, {model.get_decoder(), model.get_input_embeddings(), model.get_output_embeddings()})
    model.eval()
    return model


def empty_model(folder: Path, *, trust_remote_code: bool = False) -> PreTrainedModel:
    """Build the model with its parameters on the meta device. Buffers are real, as the model may compute them."""
    return _empty_model(folder, load_model_config(folder, trust_remote_code=trust_remote_code))


def model_for_files(folder: Path, stored: StoredTensors, *, trust_remote_code: bool = False) -> PreTrainedModel:
    """Like `empty_model`, for a folder with weights. As in `from_pretrained`, tied weights that differ are untied."""
    model = empty_model(folder, trust_remote_code=trust_remote_code)
    if _differing_copies(model, stored):
        config = load_model_config(folder, trust_remote_code=trust_remote_code)
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
        model = _empty_model(folder, config)
        setattr(model, _UNTIED, True)
        if differing := _differing_copies(model, stored):
            raise BadWeights(f"{differing[0]} differs from the tensor that it is tied to")
    remember_files(model, stored.shapes)
    return model


def was_untied(model: PreTrainedModel) -> bool:
    """Whether `model_for_files` untied the head from the embeddings, against what the folder's config says."""
    return hasattr(model, _UNTIED)


def allocate(module: nn.Module, device: torch.device) -> None:
    """Give meta parameters uninitialised memory on `device`, and move the buffers there.

    Unlike `to_empty`, this keeps tied parameters tied, and keeps the buffers' values.
    """
    allocated = {
        parameter: nn.Parameter(torch.empty_like(parameter, device=device), parameter.requires_grad)
        for parameter in module.parameters()
        if parameter.is_meta
    }
    for owner in module.modules():
        for name, parameter in owner.named_parameters(recurse=False, remove_duplicate=False):
            owner._parameters[name] = allocated.get(parameter, parameter)
    for buffer in module.buffers():
        buffer.data = buffer.data.to(device)


def check_complete(model: PreTrainedModel, published: Mapping[str, PublishedTensor]) -> None:
    """Raise `BadWeights` unless the published tensors fill the model. Its class may exempt buffers that it computes."""
    filled = {part.tensor for tensor in published.values() for part in tensor.slices}
    optional = model._keys_to_ignore_on_load_missing or ()
    missing = [
        name
        for name, tensor in model.state_dict(keep_vars=True).items()
        if tensor not in filled
        and (isinstance(tensor, nn.Parameter) or not any(re.search(pattern, name) for pattern in optional))
    ]
    if missing:
        raise BadWeights(f"its files lack {len(missing)} tensors, such as {missing[0]}")


def check_dtypes(stored: StoredTensors, published: Mapping[str, PublishedTensor]) -> None:
    """Raise `BadWeights` if weights are stored as integers or in 8 bits, and nothing says how to dequantise them."""
    for name, tensor in published.items():
        dtype = stored.dtypes.get(name)
        is_weight = isinstance(tensor.slices[0].tensor, nn.Parameter) and tensor.slices[0].tensor.is_floating_point()
        if is_weight and dtype not in (None, "F64", *FLOAT_DTYPES):
            raise BadWeights(
                f"{name} is {dtype} without scales that config.json explains, so it does not fit this model"
            )


def write_whole(tensor: PublishedTensor, values: Tensor) -> None:
    """Write a published tensor's values into a model that is not sharded."""
    for part in tensor.slices:
        part.in_model(part.tensor.data).copy_(part.in_published(values))


def kept_in_fp32(model: PreTrainedModel, dtype: torch.dtype) -> set[Tensor]:
    """The parameters that `from_pretrained` leaves in fp32 when it loads the model in `dtype`."""
    patterns = [pattern.replace("*", ".*") for pattern in model._get_dtype_plan(dtype)]
    return {tensor for name, tensor in model.named_parameters() if any(re.search(each, name) for each in patterns)}


def _model_class(config: PreTrainedConfig) -> Any:
    for mapping in (MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING):
        if type(config) in mapping:
            return mapping[type(config)]
    # The config of a text model, such as Mllama's, may be listed only under that of its wrapper.
    family = type(config).__module__.split(".")[-2]
    wrapper = CONFIG_MAPPING[family] if family in CONFIG_MAPPING else type(config)
    model_class: Any = MODEL_FOR_CAUSAL_LM_MAPPING.get(wrapper, None)
    if model_class is None or model_class.config_class is not type(config):
        raise RunError(f"transformers has no causal language model of the type {config.model_type}; choose another")
    return model_class


def _empty_model(folder: Path, config: PreTrainedConfig) -> PreTrainedModel:
    def without_memory(_module: nn.Module, _name: str, parameter: nn.Parameter) -> nn.Parameter:
        return parameter if parameter.is_meta else _parameter(parameter.to("meta"))

    for section in (config, config.get_text_config()):
        vars(section).pop("quantization_config", None)  # The weights are dequantised as they are read.
    hook = nn.modules.module.register_module_parameter_registration_hook(without_memory)  # type: ignore[arg-type]
    with hook, _HugeTensorsOnMeta():
        model = model_from_config(config)
    if (folder / "generation_config.json").exists():
        model.generation_config = GenerationConfig.from_pretrained(folder)
    return model


class _HugeTensorsOnMeta(TorchFunctionMode):
    """Creates huge tensors without memory. A layer of Kimi K2's experts has 45 GB, which a machine may not grant."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None) -> Any:
        kwargs = kwargs or {}
        if func in (torch.empty, torch.zeros):
            on_meta = func(*args, **kwargs | {"device": "meta"})
            if on_meta.numel() >= _HUGE_ELEMENTS:
                return on_meta
        return func(*args, **kwargs)


def _parameter(values: Tensor) -> nn.Parameter:
    return nn.Parameter(values, requires_grad=values.is_floating_point())


def _keep_only(module: nn.Module, kept: set[nn.Module]) -> None:
    """Remove every weight that is outside the `kept` modules, such as those of a vision tower and its projector."""
    if module in kept:
        return
    for name, _ in list(module.named_parameters(recurse=False)):
        setattr(module, name, None)
    for name, child in list(module.named_children()):
        if not kept.isdisjoint(child.modules()):
            _keep_only(child, kept)
        elif child.state_dict():
            setattr(module, name, None)


def _differing_copies(model: PreTrainedModel, stored: StoredTensors) -> list[str]:
    """The tensors in the files that are a second copy of a tied parameter, but have other values than the first."""
    state = model.state_dict(keep_vars=True)
    if len(set(state.values())) == len(state):
        return []
    copies = {name: tensor.copy_of for name, tensor in published_slices(model, stored.shapes).items() if tensor.copy_of}
    return [name for name, first in copies.items() if not torch.equal(stored.read(name), stored.read(first))]
