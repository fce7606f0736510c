"""What we rely on in an engine. The same tests run against the local one and against SGLang."""

import re
from contextlib import AsyncExitStack

import anyio
import httpx
import numpy as np
import pytest
import torch

from swe_events.config import load_config
from swe_events.engines.client import connect_engines
from swe_events.engines.errors import EngineRefused
from swe_events.engines.generation import GenerationRequest
from swe_events.engines.pool import open_engine_pool
from swe_events.engines.sglang.audit import audit
from swe_events.engines.sglang.updater import SglangUpdater
from swe_events.errors import RunError, root_cause
from swe_events.events import Sampling
from swe_events.models.hub import read_config
from swe_events.rollout.agents.single_turn import SingleTurnAgent
from swe_events.rollout.grading.rewards import open_grader
from swe_events.weight_sync.engine_sync import EngineSync
from swe_events.weights.patch import PATCH_HANDLER, RANK_PATCH_HANDLER, Patches
from tests.builders import STEP_SETTINGS, assignment
from tests.contract.rig import endless_model, open_rig
from tests.contract.servers import FLAGS, SHAPES, needs_sglang, sglang_server
from tests.harness import eventually, join, served_engine
from tests.learning import load_learner
from tests.mixtures import RAMBLE, perturb
from tests.tiny import WORDS

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("checked_requests")]

PROMPT = [9, 10, 11, 2, 3, 5, 8] * 3
# The current families that SGLang samples from on a CPU. `test_families.py` has the rest.
SAMPLED = ["kimi_k2", "kimi_k25", "glm4_moe", "gpt_oss", "gemma3_text", "olmo3"]
SERVERS = [
    pytest.param(("llama", None), id="local-dense"),
    pytest.param(("qwen3_moe", None), id="local-moe"),
    pytest.param(("llama", ["--disable-overlap-schedule"]), id="sglang-dense", marks=needs_sglang),
    pytest.param(("qwen3_moe", []), id="sglang-moe", marks=needs_sglang),
    *(pytest.param((family, FLAGS.get(family, [])), id=f"sglang-{family}", marks=needs_sglang) for family in SAMPLED),
]


def sampling(tokens, seed=0, temperature=1):
    return Sampling(temperature=temperature, top_p=0.9, top_k=1024, max_new_tokens=tokens, seed=seed)


@pytest.fixture(scope="module", params=SERVERS)
async def server(request, tmp_path_factory):
    (family, flags), config = request.param, load_config(None, ["model.device=cpu"])
    model = endless_model(tmp_path_factory.mktemp(family), family, **SHAPES.get(family, {}))
    async with AsyncExitStack() as stack:
        if flags is None:
            yield (await stack.enter_async_context(served_engine(config, model, "default")))[0].url, model
        else:
            yield (
                await stack.enter_async_context(
                    sglang_server(config, model, tmp_path_factory.mktemp("logs"), 1, flags)
                ),
                model,
            )


@pytest.fixture
async def rig(server):
    async with open_rig(*server) as rig:
        yield rig


def log_prob(logits, generation, place):
    kept = generation.keep_sets.to_lists()[place]
    return (logits[generation.token_ids[place]] - logits[kept].logsumexp(0)).item()


def long_request(rig):
    """Enough tokens to last for seconds. Triton's interpreter, which alone decodes gpt-oss here, is far slower."""
    return 30 if read_config(rig.model)["model_type"] == "gpt_oss" else 1000


async def during_generation(engine_pool, checked_requests, action, tokens):
    """Runs `action` while one long request is in flight, and returns that."""
    results = []

    async def generate():
        results.extend(await engine_pool.generate(PROMPT, [sampling(tokens)], [], 0))

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(generate)
        await eventually(lambda: any(body.get("input_ids") == [PROMPT] for _, body in checked_requests))
        await anyio.sleep(0.3)
        await action()
    return results[0]


async def test_trainer_scores_tokens_as_the_engine_sampled_them(rig):
    async with open_grader(rig.config) as grader, rig.engine_pool() as engine_pool:
        events = await SingleTurnAgent(engine_pool, grader).attempt(
            assignment(0, task=RAMBLE, size=4, sampling=sampling(20, 0, 0.7))
        )
    batch, learner = join(events), load_learner(rig.model)
    metrics, _ = learner.step(batch, STEP_SETTINGS, {0: 0})
    assert (metrics.scored_tokens, metrics.max_log_ratio < 1e-4) == (80, True)
    assert metrics.rerouted_share == (0 if learner.policy.routers.layers else None)
    assert 1 < metrics.mean_keep_set < len(WORDS) - 1


async def test_slices_give_what_one_request_would(rig):
    samplings = [sampling(20, seed) for seed in range(3)]
    async with rig.engine_pool() as whole, rig.engine_pool(**{"engine.slice_tokens": 3}) as sliced:
        expected, actual = [await engine_pool.generate(PROMPT, samplings, [], 0) for engine_pool in (whole, sliced)]
    assert len({tuple(each.token_ids) for each in expected}) == 3
    for one, joined in zip(expected, actual, strict=True):
        assert (joined.token_ids, joined.versions, joined.finish_reason) == (one.token_ids, one.versions, "length")
        assert (joined.keep_sets.hash, joined.log_probs) == (one.keep_sets.hash, pytest.approx(one.log_probs, abs=1e-4))
        assert np.array_equal(joined.experts, one.experts)


@pytest.mark.parametrize("plugin", ["false", "true"], ids=["default", "plugin"])
async def test_update_in_mid_generation_keeps_the_kv_cache_and_labels_every_token(server, checked_requests, plugin):
    async with (
        open_rig(*server, f"controller.sglang_plugin={plugin}") as rig,
        rig.engine_pool(**{"engine.slice_tokens": 2000}) as engine_pool,
    ):
        rig.stage(share=0.2, flip=0x40)
        checked_requests.clear()
        generation = await during_generation(
            engine_pool, checked_requests, lambda: rig.updater.catch_up(rig.copy, audit=False), long_request(rig)
        )
        await rig.audit()
        reloads = plugin == "false" and not (await rig.engine.server_info()).is_local
        assert [route for route, _ in checked_requests].count("/update_weights_from_disk") == reloads
        old, new = generation.versions
        assert (old.version, new.version, new.end) == (0, 1, long_request(rig))
        context = torch.tensor([PROMPT + generation.token_ids[: old.end]])
        before = rig.reference(0)(context[:, :-1], use_cache=True)
        after = rig.reference(1)(context[:, -1:], cache=before.cache)
    expected = [
        log_prob(before.logits[0, -1], generation, old.end - 1),
        log_prob(after.logits[0, -1], generation, old.end),
    ]
    assert generation.log_probs[old.end - 1 : old.end + 1] == pytest.approx(expected, abs=1e-4)


def stock_scores(model, generation):
    """A stock model's log-probs of the sampled tokens, and the experts that it chose, [inputs, k], by decoder layer."""
    chosen = {}
    for name, module in model.named_modules():
        if match := re.search(r"layers\.(\d+)\..*\bexperts$", name):
            module.register_forward_pre_hook(lambda _, inputs, layer=int(match[1]): chosen.update({layer: inputs[1]}))
    logits = model(torch.tensor([PROMPT + generation.token_ids[:-1]])).logits[0, len(PROMPT) - 1 :]
    return [log_prob(row, generation, place) for place, row in enumerate(logits)], chosen


@pytest.mark.parametrize("plugin", ["false", "true"], ids=["default", "plugin"])
async def test_log_probs_and_experts_after_an_update_are_those_of_the_new_weights(server, checked_requests, plugin):
    """Checksums miss what an engine derives from its weights, such as latent attention's absorbed matrices."""
    whole_vocabulary = sampling(8).model_copy(update={"top_p": 1})
    async with open_rig(*server, f"controller.sglang_plugin={plugin}") as rig, rig.engine_pool() as engine_pool:
        await engine_pool.generate(PROMPT, [whole_vocabulary], [], 0)
        rig.stage(share=0.5, flip=0x40)
        checked_requests.clear()
        await rig.updater.catch_up(rig.copy, audit=False)
        reloads = plugin == "false" and not (await rig.engine.server_info()).is_local
        assert [route for route, _ in checked_requests].count("/update_weights_from_disk") == reloads
        [generation] = await engine_pool.generate(PROMPT, [whole_vocabulary], [], 0)
        old, _ = stock_scores(rig.reference(0), generation)
        new, experts = stock_scores(rig.reference(1), generation)
    assert generation.log_probs == pytest.approx(new, abs=1e-4)
    assert generation.log_probs != pytest.approx(old, abs=1e-2)
    assert (generation.experts is None) == (not experts)
    for layer, chosen in experts.items():
        assert generation.experts.shape == (len(PROMPT) + 7, read_config(rig.model)["num_hidden_layers"], 2)
        assert np.array_equal(np.sort(generation.experts[:, layer]), np.sort(chosen))


async def test_new_request_after_an_update_reuses_no_old_kv(rig):
    async with rig.engine_pool() as engine_pool:
        await engine_pool.generate(PROMPT, [sampling(1)], [], 0)
        rig.stage(share=0.5, flip=0x40)
        await rig.updater.catch_up(rig.copy, audit=False)
        [generation] = await engine_pool.generate(PROMPT, [sampling(1)], [], 0)
    fresh = log_prob(rig.reference(1)(torch.tensor([PROMPT])).logits[0, -1], generation, 0)
    assert fresh < 0 and generation.log_probs == pytest.approx([fresh], abs=1e-4)


async def test_full_load_forgets_what_other_weights_cached_under_the_same_version(rig):
    await rig.engine.pause()
    await rig.engine.load_folder(perturb(rig.model, rig.folder / "other", 0.5), 0)
    await rig.engine.resume()
    request = GenerationRequest(PROMPT, sampling(1))
    await rig.engine.generate([request], [], 0)
    await rig.engine.pause()
    await EngineSync(SglangUpdater(rig.engine, rig.config.controller)).catch_up(rig.copy, audit=False)
    [generation] = await rig.engine.generate([request], [], 0)
    fresh = log_prob(rig.reference(0)(torch.tensor([PROMPT])).logits[0, -1], generation, 0)
    assert fresh < 0 and generation.log_probs == pytest.approx([fresh], abs=1e-4)


async def test_aborted_request_goes_on_from_its_tokens(rig, checked_requests):
    async def abort():
        async with httpx.AsyncClient(headers={"authorization": "Bearer test-key"}) as http:
            await http.post(f"{rig.engine.url}/abort_request", json={"abort_all": True})

    async with rig.engine_pool(**{"engine.slice_tokens": 2000}) as engine_pool:
        generation = await during_generation(engine_pool, checked_requests, abort, long_request(rig))
    [resumed] = checked_requests[-1][1]["input_ids"]
    assert len(PROMPT) < len(resumed) and resumed == (PROMPT + generation.token_ids)[: len(resumed)]
    assert len(generation.token_ids) == len(generation.keep_sets.sizes) == long_request(rig)
    assert generation.experts is None or len(generation.experts) == len(PROMPT) + long_request(rig) - 1


async def test_token_outside_the_vocabulary_never_reaches_the_engine(rig, checked_requests):
    async with rig.engine_pool() as engine_pool:
        for prompt in ([3, 1000], [3, -1], []):
            with pytest.raises(EngineRefused, match="vocabulary"):
                await engine_pool.generate(prompt, [sampling(1)], [], 0)
            assert [prompt] not in [body.get("input_ids") for _, body in checked_requests]


async def test_bad_patch_is_refused_and_the_engine_serves_on(rig):
    (garbage := rig.folder / "garbage").write_bytes(b"not a patch")
    handler = PATCH_HANDLER if (await rig.engine.server_info()).is_local else RANK_PATCH_HANDLER
    await rig.engine.begin_update()
    for base, fault in (("0", "not a patch"), ("7", "wrong base")):
        with pytest.raises(EngineRefused, match=fault):
            await rig.engine.apply_patches(handler, Patches(paths=[garbage], base_version=base), 1)
    await rig.engine.end_update()
    await rig.audit()
    assert (await rig.engine.generate([GenerationRequest(PROMPT, sampling(2))], [], 0))[0].versions[0].version == 0


async def test_audit_notices_a_single_wrong_bit_in_any_tensor(rig):
    theirs, server_info = await rig.engine.checksums(), await rig.engine.server_info()
    for name in rig.copy.weights.bits.keys() - rig.copy.model.unused:
        bits = rig.copy.weights.bits[name]
        bits[-1] ^= 1
        with pytest.raises(EngineRefused, match="differ from version 0"):
            audit(rig.copy.model, theirs, server_info, [])
        bits[-1] ^= 1


async def test_wrong_admin_key_is_named(rig, monkeypatch):
    monkeypatch.setenv("SGLANG_ADMIN_API_KEY", "another")
    async with connect_engines([rig.engine.url], 10, admin=True) as [engine]:
        with pytest.raises(RunError, match="set the same SGLANG_ADMIN_API_KEY"):
            await engine.pause()


@pytest.mark.parametrize("server", [SERVERS[0], SERVERS[2]], indirect=True)
async def test_worker_that_needs_routing_stops_at_an_engine_without(rig, tiny_mixture):
    with pytest.raises(ExceptionGroup) as raised:
        async with open_engine_pool(rig.config, tiny_mixture):
            await anyio.sleep(30)
    assert "start it with --enable-return-routed-experts" in str(root_cause(raised.value))


@needs_sglang
@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("qwen2", []),
        ("qwen3_moe", ["--ep-size=2"]),
        ("mixtral", []),
        ("granitemoe", []),
        ("deepseek_v3", []),
    ],
)
async def test_plugin_writes_fused_and_sharded_parameters_exactly(tmp_path, family, flags):
    model = endless_model(tmp_path / "model", family)
    async with (
        sglang_server(load_config(), model, tmp_path, 2, [*flags, "--skip-server-warmup"]) as url,
        open_rig(url, model, "controller.sglang_plugin=true") as rig,
    ):
        rig.stage(share=0.05)
        rig.stage(share=0.9)
        assert not (await rig.updater.catch_up(rig.copy, audit=False)).audited  # So it was no full load.
        assert (await rig.engine.version(), len(await rig.engine.checksums())) == (2, 2)
        await rig.audit()


@pytest.mark.parametrize(
    "body", [{"input_ids": [1], "sampling_params": {"seed": 1}}, {"input_ids": [1], "cash_salt": "a"}]
)
def test_request_check_refuses_what_sglang_would_refuse_or_ignore(check_request, body):
    with pytest.raises((ValueError, AssertionError)):
        check_request("/generate", body)
