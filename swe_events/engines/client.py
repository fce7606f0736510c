"""The client for one engine, SGLang or local."""

import base64
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx
import numpy as np
import orjson

from swe_events.engines.http import cluster_client
from swe_events.errors import RunError, one_line
from swe_events.events import KeepSets, Sampling, VersionSpan
from swe_events.weights.patch import PATCH_HANDLER, Patches

_PROBE_TIMEOUT_S = 10


class EngineUnavailable(Exception):
    """The engine is down, busy or not on a published version. Trying again can help."""


class EngineRefused(Exception):
    """The engine answered, and said no. The same request would fail again."""


@dataclass(frozen=True)
class Generation:
    token_ids: list[int]
    log_probs: list[float]
    """Under the distribution that was sampled from."""
    keep_sets: KeepSets
    versions: list[VersionSpan]
    finish_reason: str


class EngineClient:
    def __init__(self, url: str, http: httpx.AsyncClient) -> None:
        self.url = url
        self._http = http

    async def version(self) -> int | None:
        """None until a controller has loaded a published version. Unlike `/health`, safe during a pause."""
        label = str((await self._call("GET", "/model_info", timeout=_PROBE_TIMEOUT_S)).get("weight_version"))
        return int(label) if label.isdecimal() else None

    async def generate(
        self, prompt: list[int], samplings: Sequence[Sampling], stop: list[str], version: int
    ) -> list[Generation]:
        """One continuation of the prompt for each of `samplings`. `version` is the one the engine last reported."""
        body = {
            "input_ids": [prompt] * len(samplings),
            "sampling_params": [
                sampling.model_dump(exclude={"seed"}) | {"sampling_seed": sampling.seed, "stop": stop or None}
                for sampling in samplings
            ],
            "return_sampling_mask": True,
            "return_flat_raw_sampling_mask": True,
            "return_flat_raw_sampling_mask_b64": True,
            # SGLang's prefix cache outlives an update, and would serve new requests from old weights.
            "cache_salt": f"version-{version}",
        }
        return [self._to_generation(reply) for reply in await self._call("POST", "/generate", body)]

    async def pause(self) -> None:
        """Requests freeze and keep their KV cache."""
        await self._admin("/pause_generation", {"mode": "in_place"})

    async def resume(self) -> None:
        await self._admin("/continue_generation", {"torch_empty_cache": False})

    async def load_folder(self, folder: Path, version: int) -> None:
        body = {"model_path": str(folder), "flush_cache": False, "weight_version": str(version)}
        await self._admin("/update_weights_from_disk", body)

    async def begin_update(self, patches: Patches) -> bool:
        """Whether the engine must be paused for them. The local one stages them now, and needs no pause."""
        reply = await self._admin("/begin_weight_update", {"payload": patches.model_dump(mode="json")})
        return bool(reply.get("needs_pause", True))

    async def end_update(self) -> None:
        await self._admin("/end_weight_update", {})

    async def apply_patches(self, patches: Patches, version: int) -> float:
        """How long the write took, if the engine says."""
        body = {"handler": PATCH_HANDLER, "flush_cache": False, "weight_version": str(version)}
        reply = await self._admin("/plugin_weight_update", body | {"payload": patches.model_dump(mode="json")})
        return float(reply.get("pause_s", 0))

    async def checksums(self) -> dict[str, str]:
        """SHA-256 of each parameter, as the engine holds it."""
        reply = await self._admin("/weights_checker", {"action": "raw_checksum"})
        return dict(reply["ranks"][0]["checksums"])

    async def _admin(self, route: str, body: dict[str, Any]) -> Any:
        reply = await self._call("POST", route, body)
        if reply.get("success") is False:  # Some engines report a failure with status 200.
            raise EngineRefused(f"{route}: {reply.get('message')}")
        return reply

    async def _call(self, method: str, route: str, body: Any = None, **options: Any) -> Any:
        try:
            content = None if body is None else orjson.dumps(body)
            response = await self._http.request(method, self.url + route, content=content, **options)
        except httpx.HTTPError as error:
            raise EngineUnavailable(f"engine {self.url}: {one_line(error)}") from error
        if response.status_code in (401, 403):
            raise RunError(
                f"engine {self.url} refuses our admin key; set the same SGLANG_ADMIN_API_KEY for it and for us"
            )
        if response.status_code == 400:
            raise EngineRefused(f"{route}: {response.text[:300]}")
        if response.status_code != 200:
            raise EngineUnavailable(f"engine {self.url} answered {route} with {response.status_code}")
        try:
            return orjson.loads(response.content)
        except orjson.JSONDecodeError as error:
            raise EngineUnavailable(f"engine {self.url} answered {route} with something other than JSON") from error

    def _to_generation(self, reply: dict[str, Any]) -> Generation:
        meta = reply["meta_info"]
        if meta["finish_reason"]["type"] == "abort":
            raise EngineUnavailable(f"engine {self.url} aborted a request")
        if "output_token_sampling_mask_flat_b64" in meta:
            sizes, ids = (_unpack(meta, f"mask_{part}_b64", "<i4") for part in ("row_lengths", "flat"))
            keep_sets = KeepSets(sizes.astype(np.int64), ids.astype(np.int64))
            log_probs = _unpack(meta, "logprobs_flat_b64", "<f4").tolist()
        elif "output_token_sampling_mask" in meta:
            keep_sets = KeepSets.from_lists(meta["output_token_sampling_mask"])
            log_probs = meta["output_token_sampling_logprobs"]
        else:
            raise RunError(f"engine {self.url} returns no keep-sets; use SGLang 0.5.21 or later")
        if not all(span["version"].isdecimal() for span in meta["weight_versions"]):
            raise EngineUnavailable(f"engine {self.url} sampled from weights that were never published")
        versions = [VersionSpan.model_validate(span) for span in meta["weight_versions"]]
        return Generation(reply["output_ids"], log_probs, keep_sets, versions, meta["finish_reason"]["type"])


@asynccontextmanager
async def connect_engines(
    urls: Sequence[str], timeout_s: float, *, admin: bool = False, transport: httpx.AsyncBaseTransport | None = None
) -> AsyncIterator[list[EngineClient]]:
    async with cluster_client(timeout_s, admin=admin, transport=transport) as http:
        yield [EngineClient(url, http) for url in urls]


def _unpack(meta: dict[str, Any], name: str, dtype: str) -> Any:
    return np.frombuffer(base64.b64decode(meta[f"output_token_sampling_{name}"]), dtype)
