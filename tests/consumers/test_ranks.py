"""The trainer under `torchrun`, against the same trainer in one process."""

import json
import shutil
from collections import Counter
from pathlib import Path

import anyio
import pytest
import torch

from swe_events.bus import join_run, records
from swe_events.config.loading import to_toml
from swe_events.consumers import trainer
from swe_events.events import wire
from swe_events.runs.checkpoint_index import read_checkpoint
from swe_events.store import open_store
from swe_events.trainer.checkpoints import saving
from swe_events.trainer.learner import Learner
from swe_events.weights.chain import read_manifest, read_rank_weights
from swe_events.weights.publishing import Publisher
from swe_events.weights.rank_weights import allocate_rank_weights
from swe_events.weights.tensors import TensorSpec, Weights
from tests.builders import group_events
from tests.consumers.driving import history
from tests.consumers.test_repair import contents, damage
from tests.harness import cli, eventually
from tests.learning import ALONE, load_sharded_policy
from tests.ranks import checkpoint_lines, launch_on, log_lines, rank_process, started
from tests.tiny import make_model

pytestmark = [pytest.mark.anyio, pytest.mark.heavy]

# Uneven on purpose: an odd number of episodes, a step with one useful pair, and one with none.
REWARDS = [(1, 0, 0, 1, 0), (0, 1), (1, 0), (1, 1), (0, 0), (1, 1), (0, 1, 1), (1, 0, 1, 1)]
FAILING_ON_RANK_1 = """
import os
from swe_events.errors import Outage
from swe_events.weights.publishing import Publisher

def fail(*_):
    raise Outage("the disk is full")

if os.environ.get("RANK") == "1":
    Publisher.publish_next = fail
"""


@pytest.fixture(scope="module")
def deepseek(tmp_path_factory):
    """It has tied embeddings, a buffer, a dense layer, and rows that the ranks cannot share evenly."""
    return make_model(tmp_path_factory.mktemp("deepseek"), warm_up_steps=0, family="deepseek_v3")


@pytest.fixture
def configure(make_kafka_config, deepseek, tmp_path):
    def configure(twin, *overrides):
        common = ["steps=4", "trainer.batch_groups=2", "trainer.max_staleness=8", "trainer.learning_rate=1e-3"]
        own = [f"name={make_kafka_config().name}-{twin}", f"store.url={tmp_path / twin}", f"model.name={deepseek}"]
        return make_kafka_config(*common, *own, "trainer.micro_batch_tokens=6", "trainer.threads=1", *overrides)

    return configure


async def deliver(config, groups=None):
    async with join_run(config, "test") as bus:
        for group in groups or range(len(REWARDS)):
            # Groups agree on the first token's experts: on one rank they share it, and on two they do not.
            experts = [[[0, 0], [0, 7], [0, 4]]]
            experts += [[[0, 0], [token, 7 - group % 3], [group % 4, 4 + token]] for token in (1, 2)]
            await bus.publish(*group_events(group, REWARDS[group], run_id=bus.run_id, experts=experts))


async def train_on(ranks, config, tmp_path):
    with started(launch_on(ranks, config, tmp_path), tmp_path / "log") as torchrun:
        assert await eventually(lambda: torchrun.poll() is not None, 280) and torchrun.returncode == 0
    assert "other bits" not in (tmp_path / "log").read_text()


def lone_policy(config):
    options = [f"trainer.lora_rank={config.trainer.lora_rank}"]
    options += [f"model.quantization={config.model.quantization}"] * bool(config.model.quantization)
    return load_sharded_policy(Path(config.model.name), ALONE, *options)


async def outcome(config):
    state = Learner(lone_policy(config), config=config.trainer).state()
    async with join_run(config, "test") as bus:
        saving.load(saving.in_store(bus.store, read_checkpoint(bus.store, config.steps)), state)
        metrics = [
            step.metrics.model_dump(exclude={"train_s", "computed_tokens"}, exclude_defaults=True)
            for step in await bus.history("steps")
        ]
    return state, metrics


async def assert_same_run(config, alone, tmp_path):
    await deliver(alone)
    await trainer.serve(alone)
    (state, metrics), (expected_state, expected_metrics) = await outcome(config), await outcome(alone)
    assert metrics == [pytest.approx(each, rel=1e-3, abs=1e-6) for each in expected_metrics]
    # Adam divides by the gradient's size, so float error in a tiny one shows in the master.
    for kind, tolerance in (("master/", 2e-5), ("exp_avg/", 1e-5), ("momentum/", 1e-5), ("buffer/", 0), ("step/", 0)):
        ours, theirs = ({name: each[name] for name in each if kind in name} for each in (state, expected_state))
        torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=0)
    lone = lone_policy(config)
    lone.load_master_weights({name.removeprefix("master/"): tensor for name, tensor in state.items()})
    published = lone.export(allocate_rank_weights(lone.specs, 0, 1))
    assert published.checksum(ALONE) == read_manifest(open_store(config), config.steps).checksum


async def test_two_ranks_give_the_update_of_one(configure, tmp_path):
    options = ["trainer.kl_weight=0.1", "trainer.optimizer=muon", "model.quantization=nvfp4"]
    config = configure("two", "trainer.activation_checkpointing=true", *options)
    await deliver(config)
    await train_on(2, config, tmp_path)
    await assert_same_run(config, configure("one", *options), tmp_path)
    first, second = read_manifest(open_store(config), 1).delta.shards
    assert first.stop <= second.start


async def test_ranks_hold_large_mislabelled_and_repeated_records_and_report_bad_ones(configure, tmp_path, monkeypatch):
    config = configure("two", "trainer.buffer_batches=1")
    headers = wire.headers
    with monkeypatch.context() as patch:
        patch.setattr(records, "MAX_INLINE_BYTES", 0)
        await deliver(config, [7, 6, 1])
        open_store(config).delete(next(iter(open_store(config).keys("payloads"))))
        await deliver(config, [7, 6, 1])
        patch.setattr(wire, "headers", lambda event: headers(event) | {"ce_id": "1-wrong"})
        await deliver(config, [0, 2])
        patch.setattr(wire, "encode", lambda event: b"garbage")
        await deliver(config, [3])
    await deliver(config, [3, 4, 5])
    await train_on(2, config, tmp_path)
    await assert_same_run(config, configure("one"), tmp_path)
    reasons = Counter(letter.reason.split()[0] for letter in await history(config, "dead-letters"))
    assert reasons.total() == 7 and reasons["not"] == 6
    assert "of the mismatch" in cli("replay", tmp_path / "live.toml", "--explain=1").stdout


async def test_rank_that_cannot_publish_its_share_stops_the_trainer(configure, tmp_path):
    config = configure("two")
    (tmp_path / "sitecustomize.py").write_text(FAILING_ON_RANK_1)
    launch = launch_on(2, config, tmp_path)
    await deliver(config, range(2))
    with started(
        launch._replace(environment=launch.environment | {"PYTHONPATH": str(tmp_path)}), tmp_path / "log"
    ) as run:
        assert await eventually(lambda: run.poll() is not None, 200) and run.returncode
    assert "the disk is full" in [line["cause"] for line in log_lines(tmp_path / "log", "stopped")]


async def test_checkpoint_reopens_at_other_world_sizes(configure, tmp_path):
    await deliver(configure("many"))
    await train_on(3, configure("many", "steps=1"), tmp_path)
    await train_on(4, configure("many", "steps=3", "trainer.replicas=2"), tmp_path)
    await trainer.serve(configure("many"))
    await assert_same_run(configure("many"), configure("one"), tmp_path)


async def train_and_lose_a_rank(ranks, config, tmp_path):
    """The last rank is killed and its disk wiped after step 2, and the trainer must go on from there."""
    await deliver(config, range(4))
    with started(launch_on(ranks, config, tmp_path), tmp_path / "log") as torchrun:
        await eventually(lambda: len(checkpoint_lines(tmp_path / "log", step=2)) == ranks, 280)
        rank_process(torchrun, ranks - 1).kill()
        shutil.rmtree(next(config.trainer.local_dir.glob(f"*/rank-{ranks - 1}")))
    await deliver(config, range(4, 8))
    await train_on(ranks, config, tmp_path)
    assert [each.resumed_after for each in await history(config, "decisions") if each.kind == "start"] == [0, 2]


async def test_rank_that_is_killed_and_wiped_is_rebuilt_from_its_peer_and_the_run_replays(configure, tmp_path):
    config = configure("two", "trainer.mixed_precision=true", "trainer.checkpoint_share=1")
    await train_and_lose_a_rank(2, config, tmp_path)
    assert "All 4 versions match" in cli("replay", tmp_path / "live.toml", "--verify").stdout


async def test_store_of_two_ranks_is_repaired_byte_for_byte(configure, tmp_path):
    config, store = configure("two", "weights.snapshot_every=2"), tmp_path / "two"
    await deliver(config)
    await train_on(2, config, tmp_path)
    before = contents(store)
    for pattern in ("deltas/00000001/*", "snapshots/00000002/*", "manifests/00000003.json"):
        damage(store, pattern, "deleted")
    damage(store, "checkpoints/00000004/" + "?" * 32, "truncated")
    repaired = json.loads(cli("store", "repair", tmp_path / "live.toml", "--json").stdout)["repaired"]
    assert [each["kind"] for each in repaired] == ["delta", "snapshot", "manifest", "checkpoint"]
    assert contents(store) == before


async def test_expert_context_and_data_parallelism_together_survive_a_killed_rank(configure, tmp_path):
    options = ["trainer.optimizer=muon", "model.quantization=fp8", "trainer.kl_weight=0.1"]
    layout = ["trainer.expert_parallel=2", "trainer.context_parallel=2", "trainer.checkpoint_share=1"]
    config = configure("four", *layout, *options)
    await train_and_lose_a_rank(4, config, tmp_path)
    await assert_same_run(config, configure("one", *options), tmp_path)


async def test_lora_resumes_from_a_cleaned_store_at_another_layout_and_replays(configure, tmp_path):
    options = ["trainer.lora_rank=2", "trainer.kl_weight=0.1", "trainer.learning_rate=1e-4"]
    cleaned = ["weights.snapshot_every=1", "store.replay_horizon_steps=1", "trainer.checkpoint_every_s=0"]
    await deliver(configure("two"))
    await trainer.serve(configure("two", "steps=3", *options, *cleaned))
    config = configure("two", "trainer.expert_parallel=2", "trainer.offload_optimizer=true", *options, *cleaned)
    assert not list(open_store(config).keys("snapshots/00000001"))
    await train_on(2, config, tmp_path)
    await assert_same_run(config, configure("one", *options), tmp_path)
    (tmp_path / "one.toml").write_text(to_toml(configure("one", *options), tmp_path))
    assert "All 4 versions match" in cli("replay", tmp_path / "one.toml", "--verify").stdout
    assert "step 4" in cli("weights", "export", tmp_path / "live.toml", "--adapter", "-o", tmp_path / "adapter").stdout


async def test_run_goes_on_with_fewer_replicas_and_takes_them_back(configure, tmp_path):
    config = configure("many", "trainer.ranks_per_replica=1", "trainer.checkpoint_share=1")
    launch = launch_on(1, config, tmp_path)

    def node(name):
        rendezvous = "store_type=file,last_call_timeout=4,keep_alive_interval=1,keep_alive_max_attempt=4"
        elastic = [
            "--nnodes=1:2",
            "--max-restarts=9",
            f"--rdzv-endpoint={tmp_path / 'nodes'}",
            f"--rdzv-conf={rendezvous}",
        ]
        at = launch.command.index("--local-addr=127.0.0.1")
        command = [*launch.command[:at], *elastic, *launch.command[at:], f"--set=trainer.local_dir={tmp_path / name}"]
        return started(launch._replace(command=command), tmp_path / f"{name}.log")

    async def ranks_become(layout, after):
        with anyio.fail_after(200):
            while True:
                starts = [each for each in await history(config, "decisions") if each.kind == "start"]
                if starts and starts[-1].environment["ranks"] == layout:
                    return await deliver(config, range(2 * after, 2 * after + 2))
                await anyio.sleep(0.5)

    with node("a") as first, node("b") as second:
        await ranks_become("2 x 1", after=0)
        await eventually(lambda: all(checkpoint_lines(tmp_path / f"{name}.log", step=1) for name in "ab"))
        lost, name = (first, "a") if rank_process(first, 0) else (second, "b")
        lost.kill()
        shutil.rmtree(tmp_path / name)
        await ranks_become("1 x 1", after=1)
        with node(name) as returned:
            await ranks_become("2 x 1", after=2)
            await deliver(config, range(6, 8))
            assert await eventually(lambda: returned.poll() is not None, 120) and returned.returncode == 0
    starts = [each for each in await history(config, "decisions") if each.kind == "start"]
    assert [each.resumed_after for each in starts if each.environment["ranks"] == "1 x 1"][-1] == 1
    await assert_same_run(config, configure("one"), tmp_path)


def test_a_rank_that_holds_a_version_reads_only_the_deltas_after_it(make_config):
    store, spec = open_store(make_config()), TensorSpec(name="a", dtype="U8", shape=(1000,))
    versions = [Weights({spec: torch.randint(256, spec.shape, dtype=torch.uint8).numpy()}) for _ in range(4)]
    publisher = Publisher(store, "run")
    manifests = [publisher.publish_first(versions[0], {})]
    for step in (1, 2, 3):
        manifests.append(publisher.publish_next(manifests[-1], versions[step - 1], versions[step], step))
    share = allocate_rank_weights([spec], 0, 1)
    read_rank_weights(store, 1, share)
    for shard in (*manifests[0].snapshot.shards, *manifests[1].delta.shards):
        store.put(shard.key, b"already applied")
    read_rank_weights(store, 3, share, current=1)
    assert share.checksum(ALONE) == manifests[3].checksum


def test_a_rank_reads_only_the_shards_of_its_own_share(make_config):
    store, specs = open_store(make_config()), [TensorSpec(name=name, dtype="U8", shape=(3_000_000,)) for name in "ab"]
    weights = Weights({spec: torch.randint(256, spec.shape, dtype=torch.uint8).numpy() for spec in specs})
    shards = Publisher(store, "run", shard_bytes=1).publish_first(weights, {}).snapshot.shards
    for shard in shards[:3]:
        store.put(shard.key, b"not for this rank")
    share = allocate_rank_weights(specs, 1, 2)
    read_rank_weights(store, 0, share)
    assert [chunk.spec.name for chunk in share.chunks] == ["b"] * 3
    assert all((share[chunk] == weights[chunk]).all() for chunk in share.chunks)
