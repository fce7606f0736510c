"""The HTTP client for one engine, SGLang or local: generation, health checks and weight updates.

A version is a numbered set of weights that the trainer published, and the controller is the service that loads each one
into the engines. A token's keep-set is the ids that top-p and top-k left to sample it from. SGLang calls it the
sampling mask.
"""

import math
import uuid
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import anyio
import httpx
import numpy as np
import orjson
from numpy.typing import NDArray
from pydantic import AfterValidator, Base64Bytes, BaseModel, TypeAdapter, ValidationError

from swe_events.engines.errors import (
    ContextOverflow,
    EngineRefused,
    EngineUnavailable,
    RouteNotFound,
    UnpublishedWeights,
)
from swe_events.engines.generation import Generation, GenerationRequest
from swe_events.engines.http import ORDINARY_ROUTES, cluster_client
from swe_events.errors import RunError, first_problem, one_line
from swe_events.events import KeepSets, VersionSpan
from swe_events.events.routing import ExpertIds, to_smallest_uint
from swe_events.models.experts import ExpertShape
from swe_events.service.admin_key import ENGINE_KEY
from swe_events.weights.patch import JOB_STATE, Patches, PluginJob

LOCAL_MARK = "swe_events_local_engine"
"""A key that only the local engine's `/server_info` has."""


class ServerInfo(NamedTuple):
    """The engine's launch settings that matter to its clients."""

    is_local: bool
    overlaps_steps: bool
    """Whether SGLang's overlap scheduler is on."""
    expert_parallel_size: int
    tensor_parallel_size: int = 1


class RankChecksums(NamedTuple):
    """SHA-256 of each parameter, as one rank of an engine holds it."""

    by_name: dict[str, str]
    tp_rank: int
    tp_size: int


class _ModelInfo(BaseModel):
    weight_version: str | int | None


class _LaunchFlags(BaseModel, extra="allow"):
    disable_overlap_schedule: bool | None = False
    ep_size: int = 1
    tp_size: int = 1


class _Parallelism(BaseModel):
    tp_rank: int = 0
    tp_size: int = 1


class _Rank(BaseModel):
    checksums: dict[str, str]
    parallelism_info: list[_Parallelism] | None

    def as_checksums(self) -> RankChecksums:
        place = self.parallelism_info[0] if self.parallelism_info else _Parallelism()
        return RankChecksums(self.checksums, place.tp_rank, place.tp_size)


class _AdminReply(BaseModel):
    success: bool | None = None
    message: Any = None
    pause_s: float = 0
    ranks: list[_Rank] | None = None


_BATCH_REPLY = TypeAdapter(list[dict[str, Any]])


class EngineClient:
    """Calls one engine's routes, and is its `Sampler`.

    Raises `EngineUnavailable` if a retry can help, and `EngineRefused` if not.
    """

    has_cheap_version_check = True

    def __init__(self, url: str, http: httpx.AsyncClient) -> None:
        self.url = url
        self._http = http
        self._server_info: ServerInfo | None = None

    async def version(self, timeout_s: float = 10) -> int | None:
        """The weight version served, or None until a controller has loaded a published one.

        This calls `/model_info`, which, unlike `/health`, is safe to call while the engine is paused.
        """
        try:
            with translate_errors(self.url, EngineRefused):
                info = _ModelInfo.model_validate(await self._call("/model_info", timeout=timeout_s))
        except EngineUnavailable:
            self._server_info = None  # The engine may restart with other launch flags.
            raise
        label = str(info.weight_version)
        return int(label) if label.isdecimal() else None

    async def is_paused(self, timeout_s: float) -> bool:
        with translate_errors(self.url):
            return (await self._http.get(f"{self.url}/ready", timeout=timeout_s)).status_code == 503

    async def server_info(self) -> ServerInfo:
        """The engine's launch settings, cached until a call to `version` fails."""
        if self._server_info is None:
            with translate_errors(self.url, EngineRefused):
                flags = _LaunchFlags.model_validate(await self._call("/server_info"))
            is_local = LOCAL_MARK in (flags.model_extra or {})
            self._server_info = ServerInfo(is_local, not flags.disable_overlap_schedule, flags.ep_size, flags.tp_size)
        return self._server_info

    async def generate(
        self, requests: Sequence[GenerationRequest], stop: list[str], version: int, experts: ExpertShape | None = None
    ) -> list[Generation]:
        """Sample the requests as one batch.

        `version` is a weight version that the engine has reported. It goes into the prefix cache's key, so no older KV
        is reused. `stop` has the stop strings. Given `experts`, an MoE model's expert choices are returned too.
        """
        overlaps = (await self.server_info()).overlaps_steps
        body = generate_body(requests, stop, version, experts)
        body |= {"return_flat_raw_sampling_mask": True, "return_flat_raw_sampling_mask_b64": True}
        with translate_errors(self.url):
            replies = _BATCH_REPLY.validate_python(await self._call("/generate", body))
            if len(replies) != len(requests):
                raise EngineUnavailable(f"engine {self.url} gave {len(replies)} replies to {len(requests)} requests")
            pairs = zip(replies, requests, strict=True)
            return [read_reply(reply, request, experts, self.url, overlaps=overlaps) for reply, request in pairs]

    async def pause(self, *, keep_kv: bool = True) -> None:
        """Suspend running requests. Without a pause, a weight update waits for every request to finish.

        With `keep_kv` false, the requests' KV cache is dropped, and computed again when they resume.
        """
        await self._admin("/pause_generation", {"mode": "in_place" if keep_kv else "retract"})

    async def resume(self) -> None:
        await self._admin("/continue_generation", {"torch_empty_cache": False})

    async def load_folder(self, folder: Path, version: int, *, keep_kv: bool = True) -> None:
        """Load a model folder's weights, and label them as `version`."""
        body = {"model_path": str(folder), "flush_cache": not keep_kv, "weight_version": str(version)}
        await self._admin("/update_weights_from_disk", body)

    async def begin_update(self, to_stage: Patches | None = None) -> None:
        """Open a weight update. Given `to_stage`, the local engine prepares those patches now, and needs no pause."""
        await self._admin("/begin_weight_update", {"payload": to_stage.model_dump(mode="json")} if to_stage else {})

    async def end_update(self) -> None:
        await self._admin("/end_weight_update", {})

    async def apply_patches(self, handler: str, patches: Patches, version: int | None) -> float:
        """Write the patches (files of changed weight elements) into the model, and label the result as any `version`.

        `handler` names the engine's update handler. Returns how many seconds the write took, or 0 if not reported.
        """
        body = {"handler": handler, "flush_cache": False, "weight_version": None if version is None else str(version)}
        reply = await self._admin("/plugin_weight_update", body | {"payload": patches.model_dump(mode="json")})
        return reply.pause_s

    async def checksums(self) -> list[RankChecksums]:
        """The checksums of the engine's parameters, for each of its ranks."""
        return [rank.as_checksums() for rank in await self._check_weights({"action": "raw_checksum"})]

    async def run_in_plugin(self, job: PluginJob, paths: Sequence[Path] = ()) -> list[RankChecksums]:
        """Have our SGLang plugin do a job on every rank, each with its own path. Returns any checksums it gives."""
        body = {"action": job.value, "names": [uuid.uuid4().hex, *map(str, paths)]}
        started = anyio.current_time()
        while True:
            ranks = await self._check_weights(body)
            states = {rank.checksums.pop(JOB_STATE, "is unknown") for rank in ranks}
            if states == {"done"}:
                return [rank.as_checksums() for rank in ranks]
            if failures := states - {"done", "running"}:
                raise EngineRefused(f"{job.value} {min(failures)}")
            waited_s = anyio.current_time() - started
            if waited_s > (self._http.timeout.read or math.inf):
                raise EngineUnavailable(f"engine {self.url} has not finished {job.value} in {waited_s:.0f} s")
            await anyio.sleep(min(1, 0.01 + waited_s / 10))

    async def _check_weights(self, body: dict[str, Any]) -> list[_Rank]:
        reply = await self._admin("/weights_checker", body)
        if not reply.ranks:
            raise EngineUnavailable(f"engine {self.url} returned no checksums")
        return reply.ranks

    async def _admin(self, route: str, body: dict[str, Any]) -> _AdminReply:
        with translate_errors(self.url):
            reply = _AdminReply.model_validate(await self._call(route, body))
        if reply.success is False:  # Some engines report a failure with status 200.
            raise EngineRefused(f"{route}: {reply.message}")
        return reply

    async def _call(self, route: str, body: Any = None, **options: Any) -> Any:
        method = "GET" if body is None else "POST"
        content = None if body is None else orjson.dumps(body)
        with translate_errors(self.url):
            response = await self._http.request(method, self.url + route, content=content, **options)
            check_status(response, self.url, route)
            return orjson.loads(response.content)


def generate_body(
    requests: Sequence[GenerationRequest], stop: list[str], version: int, experts: ExpertShape | None
) -> dict[str, Any]:
    """The body of a batched `/generate` call, which also asks for keep-sets and, in an MoE model, expert choices."""
    return {
        "input_ids": [request.prompt for request in requests],
        "sampling_params": [
            request.sampling.model_dump(exclude={"seed"})
            | {"sampling_seed": request.sampling.seed, "stop": stop or None}
            | {"stop_token_ids": list(request.end_tokens) or None}
            for request in requests
        ],
        "return_sampling_mask": True,
        "return_routed_experts": experts is not None,
        "routed_experts_start_len": min(request.routed_inputs for request in requests),
        # Key the prefix cache by version. SGLang keeps it across updates, and would reuse KV from old weights.
        "cache_salt": f"version-{version}",
    }


@contextmanager
def translate_errors(url: str, *extra_errors: type[Exception]) -> Iterator[None]:
    """Turn network errors, malformed replies and `extra_errors` into `EngineUnavailable`.

    Any other error is a bug of ours, and must not be retried as an outage.
    """
    outages: tuple[type[Exception], ...] = (httpx.HTTPError, orjson.JSONDecodeError, *extra_errors)
    try:
        yield
    except ValidationError as error:
        raise EngineUnavailable(f"engine {url} gave a malformed reply ({first_problem(error)})") from error
    except outages as error:
        raise EngineUnavailable(f"engine {url}: {one_line(error)}") from error


def check_status(response: httpx.Response, url: str, route: str) -> None:
    """Raise the matching error for any status other than 200."""
    if response.status_code == 401 and route in ORDINARY_ROUTES:
        raise RunError(f"engine {url} wants a key for sampling; set {ENGINE_KEY} to it (for SGLang, its --api-key)")
    if response.status_code in (401, 403):
        raise RunError(f"engine {url} refuses our admin key; set the same SGLANG_ADMIN_API_KEY for it and for us")
    if response.status_code == 400:
        text = response.text[:300]
        # SGLang gives no error code for an overflow, so its wording is matched, here and nowhere else.
        refusal = ContextOverflow if "context" in text else EngineRefused
        raise refusal(f"{route}: {text}")
    if response.status_code != 200:
        outage = RouteNotFound if response.status_code == 404 else EngineUnavailable
        raise outage(f"engine {url} answered {route} with {response.status_code} {response.text[:200]}")


@asynccontextmanager
async def connect_engines(
    urls: Sequence[str], timeout_s: float, *, admin: bool = False
) -> AsyncIterator[list[EngineClient]]:
    """Yield a client for each URL. With `admin`, they send the admin key that weight updates need."""
    async with cluster_client(timeout_s, admin=admin) as http:
        yield [EngineClient(url, http) for url in urls]


def _require_32_bit_values(data: bytes) -> bytes:
    if len(data) % 4:
        raise ValueError("it is not an array of 32-bit values")
    return data


_Array = Annotated[Base64Bytes, AfterValidator(_require_32_bit_values)]


class _LabelledSpan(BaseModel):
    version: str
    start: int
    end: int


class _FinishReason(BaseModel):
    type: str


class _MetaInfo(BaseModel):
    """The parts of SGLang's `meta_info` that we read. Keep-sets come as base64 arrays, or else as lists."""

    finish_reason: _FinishReason
    weight_versions: list[_LabelledSpan] | None = None
    routed_experts: _Array | None = None
    output_token_sampling_mask_flat_b64: _Array | None = None
    output_token_sampling_mask_row_lengths_b64: _Array | None = None
    output_token_sampling_logprobs_flat_b64: _Array | None = None
    output_token_sampling_mask: list[list[int]] | None = None
    output_token_sampling_logprobs: list[float] | None = None


class _Reply(BaseModel):
    output_ids: list[int] | None = None
    meta_info: dict[str, Any]


def read_reply(
    body: dict[str, Any], request: GenerationRequest, experts: ExpertShape | None, url: str, *, overlaps: bool
) -> Generation:
    """Parse one `/generate` reply. `overlaps` says whether the engine runs SGLang's overlap scheduler.

    Engines silently ignore options that they were not started for, so every requested field is checked.
    """
    reply = _Reply.model_validate(body)
    tokens = reply.output_ids
    if not tokens:
        return Generation.empty()
    meta = _MetaInfo.model_validate(reply.meta_info)
    keep_sets, log_probs = _keep_sets(meta, url)
    choices = _expert_choices(meta, experts, url) if experts else None
    inputs = len(request.prompt) + len(tokens) - 1 - request.routed_inputs  # The last token was never an input.
    lines_up = len(tokens) == len(log_probs) == len(keep_sets.sizes) and keep_sets.sizes.sum() == len(keep_sets.ids)
    if not lines_up or (choices is not None and len(choices) < inputs):
        raise EngineUnavailable(f"engine {url} returned tokens, keep-sets and experts that do not line up")
    if meta.weight_versions is None:
        raise RunError(f"engine {url} does not say which weights sampled each token; use SGLang 0.5.21 or later")
    if not all(span.version.isdecimal() for span in meta.weight_versions):
        raise UnpublishedWeights(f"engine {url} sampled from weights that were never published")
    versions = [VersionSpan.model_validate(span.model_dump()) for span in meta.weight_versions]
    rows = None if choices is None else choices[len(choices) - inputs :]
    generation = Generation(tokens, log_probs, keep_sets, versions, meta.finish_reason.type, rows)
    return generation.shift_version_boundaries() if overlaps else generation


def _keep_sets(meta: _MetaInfo, url: str) -> tuple[KeepSets, list[float]]:
    """The keep-sets and the log-probabilities renormalised over them.

    `output_token_logprobs` cannot be used, as those are over the whole vocabulary.
    """
    if meta.output_token_sampling_mask_flat_b64 is not None:
        sizes = _integers(meta.output_token_sampling_mask_row_lengths_b64)
        ids = _integers(meta.output_token_sampling_mask_flat_b64)
        log_probs = np.frombuffer(meta.output_token_sampling_logprobs_flat_b64 or b"", "<f4").tolist()
        return KeepSets(sizes.astype(np.int64), ids.astype(np.int64)), log_probs
    if meta.output_token_sampling_mask is not None:
        return KeepSets.from_lists(meta.output_token_sampling_mask), meta.output_token_sampling_logprobs or []
    raise RunError(f"engine {url} returns no keep-sets; use SGLang 0.5.21 or later")


def _expert_choices(meta: _MetaInfo, shape: ExpertShape, url: str) -> ExpertIds:
    if not meta.routed_experts:
        raise RunError(f"engine {url} returns no expert choices; start it with --enable-return-routed-experts")
    ids = _integers(meta.routed_experts)
    if len(ids) % (shape.layers * shape.per_token) or ids.min() < 0 or ids.max() >= shape.per_layer:
        raise RunError(f"engine {url} returns expert choices that do not fit the model; is it serving another?")
    return to_smallest_uint(ids).reshape(-1, shape.layers, shape.per_token)


def _integers(data: bytes | None) -> NDArray[np.int32]:
    return np.frombuffer(data or b"", "<i4")
