"""An SGLang plugin that updates weights in place from a patch file. SGLang finds it by its entry point.

A patch holds only the elements that changed, and `rank_patches.py` has converted it to this rank's names and positions.
The plugin reads patches and hashes weights in a thread, while the rank generates. So a pause only writes the values.
SGLang passes its update routes to a rank only during a pause, so those jobs come through its weight checker's route.
"""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from sglang.srt.runtime_context import get_parallel, get_serving

from swe_events.engines.sglang.rank_writes import RankWrite, checked_write, sha256
from swe_events.engines.sglang.repacking import loaded_tensors, repack, repacked_layers, show_loaded
from swe_events.errors import one_line
from swe_events.weights.patch import JOB_STATE, RANK_PATCH_HANDLER, Patches, PluginJob, read_patch
from swe_events.weights.tensors import in_parallel

# A Gemma-style norm, which Qwen3.5 has too, keeps its weight plus one. Gemma 4's router keeps its scale in its norm.
_REFRESH_METHODS = ("refresh_gemma_weight", "fuse_scale")
_HASHING_THREADS = 4


class _Rank:
    """What the plugin keeps between requests, in one rank's process."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "swe-events")
        self._job: tuple[str, Future[dict[str, str] | None]] | None = None
        self._staged: dict[Path, list[RankWrite]] = {}
        self._folder: str | None = None

    def check_weights(self, original: Callable[..., Any], checker: Any, action: str, *args: Any, **kwargs: Any) -> Any:
        """Start a job, or report on it. `names` has the job's id, and then its argument for each rank."""
        if action not in list(PluginJob):
            return original(checker, action, *args, **kwargs)
        if kwargs["role"] != "target":
            return None
        job_id, *arguments = kwargs["names"]
        if not self._job or self._job[0] != job_id:
            argument = arguments[get_parallel().tp_rank] if arguments else ""
            self._job = job_id, self._thread.submit(self._run, PluginJob(action), checker, argument)
        reply = original(checker, "raw_checksum", names=[], role="target")
        job = self._job[1]
        if not job.done():
            return reply | {"checksums": {JOB_STATE: "running"}}
        if error := job.exception():  # Raising on one rank would leave the others waiting for its reply.
            return reply | {"checksums": {JOB_STATE: f"failed: {one_line(error)}"}}
        return reply | {"checksums": {JOB_STATE: "done", **(job.result() or {})}}

    def _run(self, job: PluginJob, checker: Any, argument: str) -> dict[str, str] | None:
        match job:
            case PluginJob.CHECKSUM:
                return _checksums(checker)
            case PluginJob.STAGE:
                self._staged = {Path(argument): _stage(checker._get_model(), Path(argument))}
            case PluginJob.USE_FOLDER:
                self._folder = argument
        return None

    def apply(self, *, context: Any, payload: Any) -> list[Any]:
        """Write this rank's staged patch. With no paths, only test the route. SGLang answers 400 if this raises."""
        patches = Patches.model_validate(payload)
        if patches.paths:
            serving = get_serving().weight_version
            if patches.base_version != serving:
                raise ValueError(f"wrong base: the patch follows version {patches.base_version}, not {serving}")
            if len(patches.paths) != context.tp_size:
                raise ValueError(f"there are {len(patches.paths)} patches for {context.tp_size} ranks")
            path = patches.paths[context.tp_rank]
            staged = self._staged
            self._staged = {}
            for write in staged[path] if path in staged else _stage(context.runners[0][1].model, path):
                write.apply()
        return []

    def reload(self, original: Callable[..., Any], updater: Any, model_path: str, *args: Any, **kwargs: Any) -> Any:
        """Load this machine's own folder, if it was given one. SGLang sends all machines the same path."""
        folder = self._folder or model_path
        self._folder = None
        return original(updater, folder, *args, **kwargs)


def register() -> None:
    """Hook our jobs, our patch handler, and the repacking of quantised layers into SGLang."""
    rank = _Rank()
    loader = "model_loader.loader.DefaultModelLoader"
    updater = "model_executor.model_runner_components.weight_updater.WeightUpdater"
    handler = {RANK_PATCH_HANDLER: rank.apply}
    hooks: list[tuple[str, Callable[..., Any], HookType]] = [
        ("platforms.interface.SRTPlatform.get_weight_update_handlers", lambda own, *_: own | handler, HookType.AFTER),
        ("model_executor.weight_checker.WeightChecker.handle", rank.check_weights, HookType.AROUND),
        (f"{updater}.update_weights_from_disk", rank.reload, HookType.AROUND),
        # SGLang calls these two around a reload, and around an update by patches.
        (f"{loader}.restore_weights_before_loading", lambda _, model, _device: show_loaded(model), HookType.AFTER),
        (f"{loader}.postprocess_weights", _postprocess, HookType.AROUND),
    ]
    for target, hook, kind in hooks:
        HookRegistry.register(f"sglang.srt.{target}", hook, kind)


@torch.no_grad()
def _postprocess(original: Callable[..., None], model: Any, *args: Any, **kwargs: Any) -> None:
    """Repack quantised layers, and recompute the buffers that SGLang derives from weights and would leave stale."""
    repack(model)
    original(model, *args, **kwargs)
    for module in model.modules():
        for method in _REFRESH_METHODS:
            if hasattr(module, method):
                getattr(module, method)()


def _stage(model: Any, path: Path) -> list[RankWrite]:
    """Check a patch, and return the writes that need a pause. Those to a repacked layer's loaded form are done now."""
    tensors = loaded_tensors(model, dict(model.named_parameters()) | dict(model.named_buffers()))
    writes = [(write.tensor, checked_write(write, tensors.get(write.tensor))) for write in read_patch(path)]
    repacked = repacked_layers(model)
    for name, write in writes:
        if name.rpartition(".")[0] in repacked:
            write.apply()
    return [write for name, write in writes if name.rpartition(".")[0] not in repacked]


def _checksums(checker: Any) -> dict[str, str]:
    """What SGLang's `raw_checksum` gives, but in parallel, and of repacked layers as they were loaded."""
    from sglang.srt.model_executor.weight_checker import _is_non_persistent_buffer_name

    served = {name: tensor for name, tensor in checker._model_state() if not _is_non_persistent_buffer_name(name)}
    tensors = loaded_tensors(checker._get_model(), served)
    return dict(zip(tensors, in_parallel(sha256, tensors.values(), _HASHING_THREADS), strict=True))
