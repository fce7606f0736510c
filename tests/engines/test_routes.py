"""The local engine against SGLang's recorded contract."""

import json

import anyio
import httpx
import pytest
import torch
from transformers import AutoModelForCausalLM

from swe_events.engines.client import connect_engines
from swe_events.engines.generation import GenerationRequest
from swe_events.errors import RunError
from tests.builders import SAMPLING
from tests.harness import served_engine

pytestmark = pytest.mark.anyio

PROMPT = [9, 10, 11, 2, 3]
LONG = {"max_new_tokens": 1500, "ignore_eos": True, "top_k": 8, "sampling_seed": 1}


@pytest.fixture
async def engine(make_config, other_model):
    async with served_engine(make_config(), other_model) as clients:
        yield clients


@pytest.fixture
def http(engine):
    return engine[1]


async def generate(http, params, **fields):
    response = await http.post("/generate", json={"input_ids": PROMPT, "sampling_params": params, **fields})
    assert response.status_code == 200, response.text
    return response.json()


async def interrupt(http, action, **fields):
    """Stream a long request, run `action` after its first chunk, and return its last."""
    body = {"input_ids": PROMPT, "sampling_params": LONG, "stream": True, **fields}
    chunks = []
    async with http.stream("POST", "/generate", json=body) as response:
        async for line in response.aiter_lines():
            if line:
                chunks.append(line.removeprefix("data: "))
                if len(chunks) == 1:
                    await action()
    assert chunks[-1] == "[DONE]"
    return json.loads(chunks[-2])


def full_log_probs(folder, ids, temperature=1.0):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return (model(torch.tensor([ids])).logits[0].detach() / temperature).log_softmax(-1)


async def test_both_kinds_of_log_prob_match_stock_transformers(http, other_model):
    params = {"temperature": 0.7, "top_p": 0.6, "top_k": 1024, "max_new_tokens": 12, "ignore_eos": True}
    reply = await generate(http, params, return_logprob=True, return_sampling_mask=True)
    meta, output = reply["meta_info"], reply["output_ids"]
    assert meta["finish_reason"] == {"type": "length", "length": 12, "ignored_stop": None}
    assert meta["weight_versions"] == [{"version": "0", "start": 0, "end": 12}]
    for place, row in enumerate(full_log_probs(other_model, PROMPT + output, 0.7)[len(PROMPT) - 1 : -1]):
        probs, order = row.exp().sort(descending=True)
        kept, token = order[probs.cumsum(0) - probs <= 0.6].tolist(), output[place]
        assert meta["output_token_sampling_mask"][place] == kept
        assert meta["output_token_logprobs"][place] == [pytest.approx(row[token].item(), abs=1e-4), token, None]
        renormalised = row[token] - row[kept].logsumexp(0)
        assert meta["output_token_sampling_logprobs"][place] == pytest.approx(renormalised.item(), abs=1e-4)


async def test_prompt_can_be_scored_without_sampling(http, other_model):
    meta = (await generate(http, {"max_new_tokens": 0}, return_logprob=True, logprob_start_len=0))["meta_info"]
    expected = full_log_probs(other_model, PROMPT)[range(4), PROMPT[1:]].tolist()
    assert [entry[0] for entry in meta["input_token_logprobs"]] == [
        None,
        *(pytest.approx(x, abs=1e-4) for x in expected),
    ]


async def test_seed_gives_the_same_tokens_alone_and_in_a_batch(engine):
    client, _ = engine
    requests = [
        GenerationRequest(PROMPT, SAMPLING.model_copy(update={"seed": seed, "max_new_tokens": 10})) for seed in range(6)
    ]
    together = [each.token_ids for each in await client.generate(requests, [], 0)]
    alone = [(await client.generate([request], [], 0))[0].token_ids for request in requests]
    assert together == alone
    assert len({tuple(ids) for ids in together}) > 3


async def test_group_too_large_for_the_engine_is_served_in_parts(make_config, other_model):
    config = make_config("engine.max_running_requests=3", "engine.max_total_tokens=15")
    async with served_engine(config, other_model) as (_, http):
        replies = await generate(http, {"n": 7, "max_new_tokens": 4, "ignore_eos": True})
    assert [len(reply["output_ids"]) for reply in replies] == [4] * 7


async def test_stop_token_and_stop_string_stay_in_the_output_ids(http):
    params = LONG | {"top_k": -1, "ignore_eos": False}
    replies = await generate(http, params | {"stop_token_ids": list(range(19)), "n": 2})
    assert all(
        each["meta_info"]["finish_reason"] == {"type": "stop", "matched": each["output_ids"][0]} for each in replies
    )
    reply = await generate(http, LONG | {"top_k": -1, "stop": "\n"})
    assert reply["meta_info"]["finish_reason"] == {"type": "stop", "matched": "\n"}
    assert reply["output_ids"][-1] in (2, 8) and "\n" not in reply["text"]


@pytest.mark.parametrize(
    "body",
    [
        {"input_ids": []},
        {"input_ids": [19]},
        {"input_ids": [-1]},
        {"input_ids": [[1], []]},
        {"input_ids": [1], "sampling_params": {"seed": 1}},
        {"input_ids": [1], "sampling_params": {"max_new_tokens": 2048}},
        {"input_ids": [1], "sampling_params": {"repetition_penalty": 1.2}},
        {"input_ids": [1], "return_sampling_mask": True},
    ],
)
async def test_bad_request_gets_400_and_the_engine_lives(http, body):
    response = await http.post("/generate", json=body)
    assert response.status_code == 400 and response.json()["error"]["message"]
    assert (await generate(http, {"max_new_tokens": 1}))["output_ids"]


async def test_weight_routes_need_the_admin_key(http):
    async with httpx.AsyncClient(base_url=http.base_url) as stranger:
        for route in ("/pause_generation", "/update_weights_from_disk", "/plugin_weight_update", "/weights_checker"):
            assert (await stranger.post(route, json={})).status_code == 401


async def test_abort_returns_the_tokens_so_far(http):
    async def abort():
        assert (await http.post("/generate", json={"input_ids": [1], "rid": "ep"})).status_code == 400
        await http.post("/abort_request", json={"rid": "ep"})

    reply = await interrupt(http, abort, rid="ep", return_sampling_mask=True)
    assert reply["meta_info"]["finish_reason"]["type"] == "abort"
    assert 0 < len(reply["output_ids"]) == len(reply["meta_info"]["output_token_sampling_mask"]) < 1500


@pytest.mark.parametrize("mode", ["in_place", "retract"])
async def test_update_in_mid_generation_labels_each_token_with_its_weights(engine, other_model, tiny_model, mode):
    client, http = engine

    async def update():
        await http.post("/pause_generation", json={"mode": mode})
        assert (await http.get("/ready")).status_code == 503
        assert (await http.post("/flush_cache")).status_code == (400 if mode == "in_place" else 200)
        await client.load_folder(tiny_model, 1)
        await client.resume()

    reply = await interrupt(http, update, return_logprob=True)
    (old, new), output = reply["meta_info"]["weight_versions"], reply["output_ids"]
    assert (old["version"], new["version"], old["end"], new["end"]) == ("0", "1", new["start"], 1500)
    # The reference keeps the old weights' KV, unless the requests were retracted.
    before, after = (
        AutoModelForCausalLM.from_pretrained(each, dtype=torch.float32) for each in (other_model, tiny_model)
    )
    context, boundary = PROMPT + output[: old["end"]], old["end"]
    prefix = (before if mode == "in_place" else after)(torch.tensor([context[:-1]]), use_cache=True)
    first_new = after(torch.tensor([context[-1:]]), cache=prefix.cache).logits[0, -1].log_softmax(-1)[output[boundary]]
    last_old = full_log_probs(other_model, context)[-2, context[-1]]
    reported = [entry[0] for entry in reply["meta_info"]["output_token_logprobs"][boundary - 1 : boundary + 1]]
    assert reported == pytest.approx([last_old.item(), first_new.item()], abs=1e-4)


async def test_new_request_after_an_update_matches_a_fresh_engine(engine, make_config, tiny_model):
    client, http = engine
    params, fresh_replies = {"max_new_tokens": 5, "sampling_seed": 0, "ignore_eos": True}, []

    async def update_then_ask():
        await client.pause()
        await client.load_folder(tiny_model, 1)
        await client.resume()
        fresh_replies.append(await generate(http, params, return_logprob=True))
        await http.post("/abort_request", json={"abort_all": True})

    await interrupt(http, update_then_ask)
    async with served_engine(make_config(), tiny_model) as (_, fresh):
        fresh_replies.append(await generate(fresh, params, return_logprob=True))
    updated, expected = ([row[0] for row in each["meta_info"]["output_token_logprobs"]] for each in fresh_replies)
    assert updated == pytest.approx(expected, abs=1e-5)


async def test_request_waits_out_a_pause(engine):
    client, http = engine
    await client.pause()
    with anyio.move_on_after(0.5) as waiting:
        await generate(http, {"max_new_tokens": 1})
    assert waiting.cancelled_caught and await client.version() == 0


async def test_with_an_engine_key_only_its_holders_sample(make_config, tiny_model, monkeypatch):
    monkeypatch.setenv("SWE_EVENTS_ENGINE_KEY", "engine-key")
    async with served_engine(make_config(), tiny_model) as (client, http):
        body = {"input_ids": [3, 5], "sampling_params": {"max_new_tokens": 1}}
        for key, status in (("wrong", 401), ("engine-key", 200)):
            reply = await http.post("/generate", json=body, headers={"authorization": f"Bearer {key}"})
            assert reply.status_code == status
        assert (await http.post("/pause_generation", headers={"authorization": "Bearer engine-key"})).status_code == 401
        async with connect_engines([client.url], 10, admin=False) as [worker]:
            assert await worker.version() == await client.version() == 0
        monkeypatch.delenv("SWE_EVENTS_ENGINE_KEY")
        async with connect_engines([client.url], 10, admin=False) as [worker]:
            with pytest.raises(RunError, match="wants a key for sampling; set SWE_EVENTS_ENGINE_KEY"):
                await worker.version()
