"""Check the inference engines, and the node services that relay weights to them.

An engine must answer, serve this run's model and return what training needs (the `contract` check). Engines and nodes
must accept our admin key, which guards weight updates. Nothing here pauses an engine or loads weights. Each engine
samples one token, as it does whenever a rollout worker starts.
"""

import os
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import anyio
import httpx

from swe_events.config import Config
from swe_events.doctor.blocking import in_thread, working_store
from swe_events.doctor.findings import Check, Findings
from swe_events.engines.backends import client_for, sampler_for
from swe_events.engines.client import check_status
from swe_events.engines.discovery import Discovery
from swe_events.engines.errors import EngineRefused, UnpublishedWeights
from swe_events.engines.generation import GenerationRequest
from swe_events.engines.http import cluster_client
from swe_events.engines.interface import Sampler
from swe_events.events import Sampling
from swe_events.files import cache_folder
from swe_events.models.experts import expert_shape
from swe_events.models.hub import check_model, read_config
from swe_events.service.admin_key import admin_key
from swe_events.store import Store
from swe_events.weights.chain import latest_version, write_companion_files

_MAX_CONCURRENT_CHECKS = 64
_SHAPE_KEYS = ("model_type", "vocab_size", "hidden_size", "num_hidden_layers")


@dataclass(frozen=True)
class _Run:
    """The run's config, object store and model, to check engines against. `store` is None if it cannot be used."""

    config: Config
    store: Store | None
    model: dict[str, Any]
    """The model's config.json, or {} if it could not be read."""


async def check_engines(config: Config, findings: Findings) -> None:
    """Check every configured engine and node concurrently, then any NVIDIA Dynamo frontend (a request router)."""
    # Probe only addresses that the config gives: whatever listens on a default port may be someone else's.
    if not config.engine.urls and not (config.engine.port and config.kafka.bootstrap_servers):
        reason = "none is named, so `run` starts its own; to check one that runs, set engine.urls"
        findings.skip(reason, "reach")
        engines = []
    else:
        engines = await _addresses(config.engine.addresses, "engine.urls", findings)
    nodes = await _addresses(config.controller.nodes, "controller.nodes", findings)
    run = await _describe_run(config, findings.timeout_s) if engines else _Run(config, None, {})
    findings_by_url = {url: Findings(findings.subject, findings.timeout_s) for url in [*engines, *nodes]}
    limit = anyio.Semaphore(_MAX_CONCURRENT_CHECKS)
    async with cluster_client(config.engine.timeout_s, admin=False) as http:

        async def check_url(url: str) -> None:
            async with limit:
                if url in engines:
                    await _check_engine(run, url, http, findings_by_url[url])
                else:
                    fix = f"start the node at {url}, with node.host=0.0.0.0"
                    with findings_by_url[url].check("node", fix) as check:
                        await _check_key(f"node {url}", f"{url}/ping", http, check)

        async with anyio.create_task_group() as checks:
            for url in findings_by_url:
                checks.start_soon(check_url, url)
        for url_findings in findings_by_url.values():
            findings.found += url_findings.found
        if frontend := config.engine.dynamo_frontend:
            with findings.check("contract", f"check the Dynamo frontend at {frontend}") as check:
                client = sampler_for(frontend, http, config.engine)
                await _check_contract(run, client, await client.version(), check)


async def _addresses(urls: list[str], key: str, findings: Findings) -> list[str]:
    """Resolve the URLs of the config key `key`, and fail a check for each `dns+` name that has no address."""
    addresses: list[str] = []
    for url in urls:
        fix = f"correct {key}, or wait until a pod behind that name is ready"
        with findings.check("reach", fix) as check:
            found = await Discovery([url], str).clients()
            addresses += found
            if not found:
                check.fail(f"{url} has no address", fix)
    return addresses


async def _describe_run(config: Config, timeout_s: float) -> _Run:
    """Open the store, and read the model's config.json from it, or from `model.name` if no weights are published."""
    store = await working_store(config, timeout_s / 2)

    def read_model() -> dict[str, Any]:
        if store is None or latest_version(store) is None:
            return read_config(check_model(config.model.name))
        with tempfile.TemporaryDirectory() as folder:
            write_companion_files(store, Path(folder))
            return read_config(Path(folder))

    with anyio.move_on_after(timeout_s), suppress(Exception):  # The `store` and `model` checks report errors.
        return _Run(config, store, await in_thread(read_model))
    return _Run(config, store, {})


async def _check_engine(run: _Run, url: str, http: httpx.AsyncClient, findings: Findings) -> None:
    """Run the `reach`, `model`, `contract` and `key` checks on one engine."""
    is_dynamo = bool(run.config.engine.dynamo_frontend)
    engine = client_for(url, http, run.config.engine)
    with findings.check("reach", f"start the engine at {url}, or correct engine.urls") as check:
        version = await engine.version(findings.timeout_s)
        check.ok(url)
    if check.has_failed:
        findings.skip(f"{url} cannot be reached", "model", "contract", "key")
        return
    with findings.check("model", f"check the log of the engine at {url}") as check:
        info = {} if is_dynamo else (await http.get(f"{url}/model_info")).json()
        _check_model(run, url, info, check)
        await _check_version(run, url, version, check)
    if is_dynamo:  # Skip `contract` and `key`: a Dynamo worker samples only via the frontend, and has no admin key.
        return
    with findings.check("contract", f"check the log of the engine at {url}") as check:
        if await engine.is_paused(findings.timeout_s):
            check.warn(f"{url} is paused", "if that outlasts an update, `status` and the controller's log say why")
        else:
            await _check_contract(run, engine, version, check)
    with findings.check("key", f"check the log of the engine at {url}") as check:
        await _check_key(f"engine {url}", f"{url}/weights_checker", http, check)


def _check_model(run: _Run, url: str, info: dict[str, Any], check: Check) -> None:
    """Compare the engine's model with the run's, by type and size.

    SGLang reports only the model's type. The sizes are compared only if the engine's model folder is on this machine.
    """
    served = {"model_type": info.get("model_type")}
    with suppress(Exception):
        served |= read_config(Path(info["model_path"]))
    for key in _SHAPE_KEYS:
        if served.get(key) and run.model.get(key) and served[key] != run.model[key]:
            check.fail(
                f"{url} serves a model with {key} {served[key]}, and this run's has {run.model[key]}",
                f"start it on {run.config.model.name}",
            )
            return


async def _check_version(run: _Run, url: str, version: int | None, check: Check) -> None:
    """Warn if the engine's weight version is unpublished, missing, or too far behind the store's newest."""
    store = run.store
    if store is None:
        check.ok(f"{url} has " + ("no published version" if version is None else f"version {version}"))
        return
    # Read the store's version after the engine's, so that on a live run the engine's cannot be the newer one.
    newest = await in_thread(lambda: latest_version(store))
    if version is not None and (newest is None or version > newest):
        check.warn(
            f"{url} has a version {version}, which this run has not published",
            "make sure that no other run uses it, and leave SGLang's --weight-version unset",
        )
    elif newest is not None and version is None:
        check.warn(f"{url} has been given no version, so it takes no traffic", "start its controller and its node")
    elif newest is not None and version is not None and newest - version > run.config.trainer.max_staleness + 1:
        check.warn(f"{url} is at version {version} of {newest}", "`status` and the controller's log say why")
    check.ok(f"{url} waits for version 0" if version is None else f"{url} serves version {version} of {newest}")


async def _check_contract(run: _Run, engine: Sampler, version: int | None, check: Check) -> None:
    """Sample one token, to check that the reply has what training needs.

    Training needs the token's keep-set (the ids that top-p could have chosen), weight version and any MoE expert ids.
    """
    top_k = run.config.sampling.top_k
    experts = expert_shape(run.model)
    request = GenerationRequest([0], Sampling(temperature=1, top_p=0.5, top_k=top_k, max_new_tokens=1, seed=0))
    try:
        with suppress(UnpublishedWeights):  # Safe to ignore: raised only after the reply's other fields are checked.
            await engine.generate([request], [], version or 0, experts)
    except EngineRefused as error:
        check.fail(
            f"{engine.url} refuses our sampling settings ({error})",
            f"start it with --sampling-mask-max-tokens of at least {top_k}, or lower sampling.top_k",
        )
    check.ok(f"{engine.url} returns keep-sets{', experts' if experts else ''} and versions")


async def _check_key(server: str, url: str, http: httpx.AsyncClient, check: Check) -> None:
    """Check that an admin route refuses a request with no key, and accepts ours.

    `server` is "engine URL" or "node URL". The requests carry invalid JSON, so even an accepted one changes nothing.
    """
    unkeyed = await http.post(url, content=b"{", auth=httpx.Auth())  # Without the engine key that `http` may add.
    if unkeyed.status_code == 403:
        check.fail(f"{server} has no admin key, and refuses all updates", "start it with SGLANG_ADMIN_API_KEY set")
    elif unkeyed.status_code in (400, 422):
        check.warn(f"{server} lets anyone change its weights", "start it with SGLANG_ADMIN_API_KEY set")
    elif unkeyed.status_code != 401:
        check_status(unkeyed, server.partition(" ")[2], httpx.URL(url).path)
    # Look for a key without calling `admin_key`, which would create one.
    elif not os.environ.get("SGLANG_ADMIN_API_KEY") and not (cache_folder() / "secrets").exists():
        check.warn(f"{server} wants a key, and we have none", "set SGLANG_ADMIN_API_KEY for its controller and node")
    elif (await http.post(url, content=b"{", headers={"authorization": f"Bearer {admin_key()}"})).status_code == 401:
        check.fail(f"{server} refuses our admin key", "set the same SGLANG_ADMIN_API_KEY for it and for us")
    check.ok(f"{server} takes our admin key")
