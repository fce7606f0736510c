"""An SGLang plugin that updates weights in place from a patch file. SGLang finds it by its entry point.

A patch holds only the elements that changed. `rank_patches.py` has already converted it to this rank's names and
positions, so generation pauses only for as long as it takes to write them.
"""

from typing import Any

import torch
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from sglang.srt.runtime_context import get_serving

from swe_events.engines.staging import stage
from swe_events.weights.patch import RANK_PATCH_HANDLER, Patches, read_patch

# A Gemma-style norm, which Qwen3.5 has too, keeps its weight plus one. Gemma 4's router keeps its scale in its norm.
_REFRESH_METHODS = ("refresh_gemma_weight", "fuse_scale")


def register() -> None:
    """Add our patch handler to SGLang's weight update handlers, and refresh derived buffers after every update."""
    target = "sglang.srt.platforms.interface.SRTPlatform.get_weight_update_handlers"
    HookRegistry.register(target, lambda handlers, *_: handlers | {RANK_PATCH_HANDLER: _apply}, HookType.AFTER)
    # SGLang calls this at the end of a reload, and at the end of an update by patches.
    HookRegistry.register("sglang.srt.model_loader.loader.DefaultModelLoader.postprocess_weights", _refresh)


def _refresh(_result: None, model: Any, *_: Any, **__: Any) -> None:
    """Recompute, in place, the buffers that SGLang derives from weights and would otherwise leave stale."""
    with torch.no_grad():
        for module in model.modules():
            for method in _REFRESH_METHODS:
                if hasattr(module, method):
                    getattr(module, method)()


def _apply(*, context: Any, payload: Any) -> list[Any]:
    """Apply this rank's patch. Nothing is written until every check has passed. SGLang answers 400 if this raises."""
    patches = Patches.model_validate(payload)
    serving = get_serving().weight_version
    if patches.base_version != serving:
        raise ValueError(f"wrong base: the patch follows version {patches.base_version}, not {serving}")
    if len(patches.paths) != context.tp_size:
        raise ValueError(f"there are {len(patches.paths)} patches for {context.tp_size} ranks")
    model = context.runners[0][1].model
    tensors = dict(model.named_parameters()) | dict(model.named_buffers())
    staged_writes = [stage(write, tensors.get(write.tensor)) for write in read_patch(patches.paths[context.tp_rank])]
    for staged in staged_writes:
        staged.write_to(staged.parameter.data)
    return []
