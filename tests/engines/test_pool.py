"""Several engines, which come, go and fail."""

import json
import socket
from contextlib import AsyncExitStack

import anyio
import numpy as np
import pytest
from starlette.responses import Response
from transformers import AutoTokenizer

from swe_events.bus import join_run
from swe_events.consumers import controller
from swe_events.engines.generation import Generation, PartialRollout
from swe_events.engines.pool import SessionAffinity, open_engine_pool
from swe_events.errors import root_cause
from swe_events.events import KeepSets, Sampling, VersionSpan
from swe_events.runs.child_process import free_ports
from tests.builders import SAMPLING
from tests.harness import eventually, running, served_engine, wait_for_event
from tests.tiny import make_model
from tests.versions import Versions

pytestmark = pytest.mark.anyio

PROMPT = [9, 10, 11]
LONG = Sampling(temperature=1, top_p=0.9, top_k=8, max_new_tokens=40, seed=1)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = make_model(tmp_path_factory.mktemp("endless"), warm_up_steps=0, family="mixtral", eos_token_id=None)
    AutoTokenizer.from_pretrained(folder, eos_token=None).save_pretrained(folder)
    return folder


class ForwardedPort:
    """Stands before an engine, notes the prompts that pass, and fails in a chosen way after some of them."""

    def __init__(self, fails_after=None, how="error"):
        self.prompts, self.fails_after, self.how = [], fails_after, how

    def __call__(self, app):
        async def guarded(scope, receive, send):
            if self.fails_after is not None and len(self.prompts) >= self.fails_after:
                generates = scope["path"] == "/generate"
                if self.how == "freezes" or (self.how == "stays paused" and generates):
                    await anyio.sleep_forever()
                if self.how == "talks nonsense":
                    return await Response("[]")(scope, receive, send)
                if self.how == "error" or generates or (self.how == "stays paused" and scope["path"] == "/ready"):
                    return await Response(status_code=503)(scope, receive, send)

            async def noting():
                message = await receive()
                prompts = json.loads(message.get("body") or "{}").get("input_ids", [])
                self.prompts += [each for each in prompts if each != [0]]
                return message

            return await app(scope, noting, send)

        return guarded


async def start_engines(stack, config, model, doors, versions="00"):
    served = [served_engine(config, model, version, door) for door, version in zip(doors, versions, strict=False)]
    return f"engine.urls={[(await stack.enter_async_context(each))[0].url for each in served]}"


async def test_groups_are_spread_evenly_and_each_stays_on_one_engine(make_config, model):
    doors = [ForwardedPort(), ForwardedPort()]
    async with AsyncExitStack() as stack:
        urls = await start_engines(stack, make_config(), model, doors)
        engine_pool = await stack.enter_async_context(
            open_engine_pool(make_config(urls, "engine.slice_tokens=20"), model)
        )
        await anyio.sleep(1)
        async with anyio.create_task_group() as groups:
            for first in range(1, 7):
                groups.start_soon(engine_pool.generate, [first, 3], [LONG] * 2, [], 0)
        one, other = ({prompt[0] for prompt in door.prompts} for door in doors)
        assert (len(one), len(other), one & other) == (3, 3, set())

        affinity, before = SessionAffinity(), [len(door.prompts) for door in doors]
        for turn in range(8):
            await engine_pool.generate(PROMPT + [4] * turn, [SAMPLING], [], 0, affinity)
    assert sorted(len(door.prompts) - count for door, count in zip(doors, before, strict=True)) == [0, 8]


@pytest.mark.parametrize("how", ["error", "freezes", "fails only to generate", "talks nonsense", "stays paused"])
async def test_requests_of_a_failing_engine_go_on_elsewhere_from_their_tokens(make_config, model, how):
    failing, spare = ForwardedPort(fails_after=2, how=how), ForwardedPort(fails_after=0)
    async with AsyncExitStack() as stack:
        urls = await start_engines(stack, make_config(), model, [failing, spare])
        config, results = (
            make_config(urls, "engine.slice_tokens=10", "engine.probe_timeout_s=2", "engine.max_pause_s=1"),
            [],
        )
        engine_pool = await stack.enter_async_context(open_engine_pool(config, model))

        async def generate():
            results.extend(await engine_pool.generate(PROMPT, [LONG], [], 0))

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(generate)
            await eventually(lambda: len(failing.prompts) == 2)
            spare.fails_after = None
        assert [len(prompt) for prompt in spare.prompts] == [23, 33]
        await generate()
    resumed, undisturbed = results
    assert resumed.token_ids == undisturbed.token_ids and np.array_equal(resumed.experts, undisturbed.experts)


async def test_engine_that_lags_or_has_no_published_version_takes_no_traffic(make_config, model):
    doors = [ForwardedPort(), ForwardedPort(), ForwardedPort()]
    async with AsyncExitStack() as stack:
        urls = await start_engines(stack, make_config(), model, doors, ["default", "1", "2"])
        with pytest.raises(ExceptionGroup) as raised:
            async with open_engine_pool(make_config(urls, "engine.timeout_s=3"), model) as engine_pool:
                for min_version in (2, 2, 2, 3):
                    await engine_pool.generate(PROMPT, [SAMPLING], [], min_version)
    assert [len(door.prompts) for door in doors] == [0, 0, 3]
    assert "serves version 2); check that the engine and its controller are running" in str(root_cause(raised.value))


async def test_completion_that_outgrows_the_context_is_cut_off_and_not_dropped(make_config, model):
    async with AsyncExitStack() as stack:
        urls = await start_engines(stack, make_config("engine.max_total_tokens=25"), model, [ForwardedPort()])
        async with open_engine_pool(make_config(urls, "engine.slice_tokens=10"), model) as engine_pool:
            generations = await engine_pool.generate(PROMPT, [LONG] * 2, [], 0)
    assert [(len(each.token_ids), each.finish_reason) for each in generations] == [(22, "length")] * 2


async def test_engines_found_by_dns_join_and_leave(make_kafka_config, model, monkeypatch):
    [port], records, doors = free_ports(1), ["127.0.0.2"], [ForwardedPort(), ForwardedPort()]
    look_up = socket.getaddrinfo

    def resolver(host, *rest, **options):
        hosts = records if host in ("engines.test", b"engines.test") else [host]
        return [entry for each in hosts for entry in look_up(each, *rest, **options)]

    monkeypatch.setattr(socket, "getaddrinfo", resolver)
    config = make_kafka_config(f"engine.urls=['dns+http://engines.test:{port}']", "controller.poll_s=0.2")
    async with AsyncExitStack() as stack:
        for host, door in zip(("127.0.0.2", "127.0.0.3"), doors, strict=True):
            own = make_kafka_config(f"engine.host={host}", f"engine.port={port}")
            await stack.enter_async_context(served_engine(own, model, "default", door))
        bus = await stack.enter_async_context(join_run(config, "test"))
        versions = Versions(bus.store, model, bus.run_id)
        await stack.enter_async_context(running(controller.serve, config))
        engine_pool = await stack.enter_async_context(open_engine_pool(config, model))
        await engine_pool.generate(PROMPT, [SAMPLING], [], 0)

        records[:] = ["127.0.0.3"]
        await wait_for_event(bus, "status", engine=f"http://127.0.0.2:{port}", version=None)
        versions.publish()
        [generation] = await engine_pool.generate(PROMPT, [SAMPLING], [], 1)
    assert ([len(door.prompts) for door in doors], generation.versions[0].version) == ([1, 1], 1)


def piece(text, *spans):
    versions = [VersionSpan(version=version, start=start, end=end) for version, start, end in spans]
    tokens = list(text.encode())
    return Generation(tokens, [0.0] * len(tokens), KeepSets.from_lists([[each] for each in tokens]), versions, "length")


def test_stop_string_across_two_slices_ends_the_completion():
    draft = PartialRollout(PROMPT, LONG, ["\ndef"], lambda tokens: bytes(tokens).decode(), slice_tokens=8)
    draft.extend(piece("x\nd", (0, 0, 3)))
    assert not draft.is_finished
    draft.extend(piece("ef g():", (0, 0, 1), (1, 1, 4), (2, 4, 7)))
    assert (bytes(draft.so_far.token_ids), draft.so_far.finish_reason) == (b"x\ndef", "stop")
    assert draft.so_far.versions == piece("", (0, 0, 4), (1, 4, 5)).versions
    assert draft.so_far.keep_sets.to_lists() == [[each] for each in b"x\ndef"]


def test_overlap_schedulers_early_labels_are_moved_one_token_on():
    moved = piece("abcdef", (0, 0, 2), (1, 2, 5), (2, 5, 6)).shift_version_boundaries()
    assert moved.versions == piece("", (0, 0, 3), (1, 3, 6)).versions
