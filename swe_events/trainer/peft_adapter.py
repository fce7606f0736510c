"""Writing a run's LoRA adapters as a folder that PEFT loads."""

import json
import tempfile
from collections import defaultdict
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from swe_events.config import Config
from swe_events.errors import RunError
from swe_events.models.building import empty_model
from swe_events.models.layers import layer_matrices
from swe_events.runs.checkpoint_index import checkpoint_steps, read_checkpoint
from swe_events.store import Store
from swe_events.trainer.checkpoints import saving
from swe_events.trainer.lora import ALPHA, LEFT, RIGHT
from swe_events.weights.chain import read_manifest, write_companion_files


def write_adapter(config: Config, store: Store, version: int | None, folder: Path) -> int:
    """Write the adapters of a version, by default those of the newest checkpoint. Returns their step."""
    step = _checkpoint_step(store, version)
    factors = _read_factors(store, step)
    with tempfile.TemporaryDirectory() as scratch:
        write_companion_files(store, Path(scratch))
        model = empty_model(Path(scratch), trust_remote_code=config.model.trust_remote_code)
    paths = {module: path for path, module in model.named_modules()}
    by_module = defaultdict(list)
    for matrix in layer_matrices(model):
        by_module[paths[matrix.module]].append(matrix)

    tensors = {}
    targets: dict[str, list[str]] = {"target_modules": [], "target_parameters": []}
    for path, matrices in by_module.items():
        for wrappers, matrix in enumerate(reversed(matrices)):  # PEFT wraps a module once for each of its matrices.
            name = f"{path}.{matrix.name}"
            left, right = (factors[name + suffix].to(getattr(torch, config.model.dtype)) for suffix in (LEFT, RIGHT))
            lora_b, lora_a = (right.mT, left.mT) if matrix.is_transposed else (left, right)
            if lora_a.dim() == 3:
                lora_a = lora_a.flatten(0, 1)
                lora_b = lora_b.permute(1, 2, 0).flatten(1)
                targets["target_parameters"].append(name)
            else:
                targets["target_modules"].append(path)
            prefix = f"base_model.model.{path}{'.base_layer' * wrappers}"
            tensors[f"{prefix}.lora_A.weight"] = lora_a.contiguous()
            tensors[f"{prefix}.lora_B.weight"] = lora_b.contiguous()
    described = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "base_model_name_or_path": config.initial_model}
    settings = {"r": left.shape[-1], "lora_alpha": ALPHA, **{key: names for key, names in targets.items() if names}}
    folder.mkdir()
    (folder / "adapter_config.json").write_text(json.dumps(described | settings, indent=2))
    safetensors.torch.save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})
    return step


def _checkpoint_step(store: Store, version: int | None) -> int:
    """Only checkpoints hold adapters, as versions hold the merged weights."""
    steps = checkpoint_steps(store)
    step = max(steps, default=None) if version is None else read_manifest(store, version).step
    if step is None or step not in steps:
        raise RunError(
            f"adapters are kept only in checkpoints, and the store has those of the steps {steps}; "
            "export a version of such a step, or the whole model"
        )
    return step


def _read_factors(store: Store, step: int) -> dict[str, Tensor]:
    checkpoint = read_checkpoint(store, step)
    names = [name for name in checkpoint.shapes if name.startswith("master/") and name.endswith((LEFT, RIGHT))]
    if not names:
        raise RunError("this run trains all weights, and has no adapters; export the whole model")
    state = {name: torch.empty(checkpoint.shapes[name]) for name in names}
    saving.load(saving.in_store(store, checkpoint), state)
    return {name.removeprefix("master/"): tensor for name, tensor in state.items()}
