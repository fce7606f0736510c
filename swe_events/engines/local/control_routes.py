"""SGLang's routes for pausing, aborting and changing weights. Each runs on the scheduler's thread."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from swe_events.engines.local.parameters import Parameters
from swe_events.engines.local.scheduler import Scheduler
from swe_events.weights.patch import PATCH_HANDLER

Reply = dict[str, Any]


class Empty(BaseModel):
    pass


class Pause(BaseModel):
    mode: Literal["abort", "retract", "in_place"] = "abort"


class Abort(BaseModel):
    rid: str = ""
    abort_all: bool = False


class Update(BaseModel):
    flush_cache: bool = True
    weight_version: str | None = None


class FromDisk(Update):
    model_path: Path


class Patches(BaseModel):
    paths: list[Path]
    base_version: str


class FromPlugin(Update):
    handler: str
    payload: Patches


class Relabel(BaseModel):
    new_version: str
    abort_all_requests: bool = True


class Check(BaseModel):
    action: Literal["raw_checksum"]
    names: list[str] | None = None


class ControlRoutes:
    """A method refuses by raising ValueError, having changed nothing."""

    def __init__(self, scheduler: Scheduler, parameters: Parameters) -> None:
        self._scheduler = scheduler
        self._parameters = parameters
        self._in_session = False

    def guarded(self) -> dict[str, tuple[type[BaseModel], Callable[[Any], Reply]]]:
        return {
            "/pause_generation": (Pause, self.pause),
            "/continue_generation": (Empty, self.resume),
            "/update_weights_from_disk": (FromDisk, self.update_from_disk),
            "/begin_weight_update": (Empty, lambda _: self._set_session(True)),
            "/end_weight_update": (Empty, lambda _: self._set_session(False)),
            "/plugin_weight_update": (FromPlugin, self.update_from_patches),
            "/update_weight_version": (Relabel, self.relabel),
            "/weights_checker": (Check, self.check),
        }

    def pause(self, body: Pause) -> Reply:
        self._scheduler.paused = True
        if body.mode == "abort":
            self._scheduler.abort(lambda _: True)
        elif body.mode == "retract":
            self._scheduler.decoder.retract()
        return {"message": "Generation paused successfully.", "status": "ok"}

    def resume(self, _: Empty) -> Reply:
        self._scheduler.paused = False
        return {"message": "Generation continued successfully.", "status": "ok"}

    def abort(self, body: Abort) -> None:
        self._scheduler.abort(lambda request: body.abort_all or request.rid == body.rid)

    def update_from_disk(self, body: FromDisk) -> Reply:
        self._update(body, lambda: self._parameters.load_folder(body.model_path))
        labelled = f" Weight version updated to {body.weight_version}." if body.weight_version else ""
        return {"success": True, "message": f"Succeeded to update model weights.{labelled}", "num_paused_requests": 0}

    def update_from_patches(self, body: FromPlugin) -> Reply:
        if body.handler != PATCH_HANDLER or not self._in_session:
            raise ValueError(f"call /begin_weight_update first, and name the handler {PATCH_HANDLER}")
        if body.payload.base_version != self._scheduler.version:
            raise ValueError(
                f"wrong base: the patch follows {body.payload.base_version}, not {self._scheduler.version}"
            )
        count = self._update(body, lambda: self._parameters.apply_patches(body.payload.paths))
        return {"success": True, "message": "Success", "received_tensor_counts": [count]}

    def relabel(self, body: Relabel) -> Reply:
        self._scheduler.abort(lambda _: body.abort_all_requests)
        self._scheduler.version = label = body.new_version
        return {"success": True, "message": f"Weight version updated to {label}", "new_version": label}

    def check(self, body: Check) -> Reply:
        checksums = self._parameters.checksums(body.names)
        combined = hashlib.sha256("".join(checksums[name] for name in sorted(checksums)).encode()).hexdigest()
        rank = {"checksums": checksums, "per_gpu_checksum": combined, "parallelism_info": []}
        return {"success": True, "message": "Success.", "ranks": [rank], "per_engine_checksum": combined}

    def _update(self, body: Update, write: Callable[[], int]) -> int:
        scheduler = self._scheduler
        if scheduler.paused and body.flush_cache and scheduler.decoder.holds_kv:
            raise ValueError("Flush cache failed: requests are paused in place. Send flush_cache: false.")
        if not scheduler.paused:
            scheduler.finish_running()
        count = write()
        scheduler.version = body.weight_version or scheduler.version
        return count

    def _set_session(self, wanted: bool) -> Reply:
        if self._in_session == wanted:
            raise ValueError("an update is already open" if wanted else "no update is open")
        self._in_session = wanted
        return {"success": True, "message": "Success"}
