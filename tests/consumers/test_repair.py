"""A store with damaged and deleted objects."""

import shutil

import pytest

from swe_events.consumers import trainer
from swe_events.errors import RunError, root_cause
from swe_events.launcher.repairing import check_store, repair_store
from tests.consumers.driving import deliver, history, outcome
from tests.tiny import make_model

pytestmark = pytest.mark.anyio


def contents(store):
    folders = ("manifests", "deltas", "snapshots", "files", "checkpoints")
    return {path: path.read_bytes() for folder in folders for path in (store / folder).rglob("*") if path.is_file()}


def damage(store, pattern, how):
    path = min(store.glob(pattern))
    data = path.read_bytes()
    path.unlink()
    if how != "deleted":
        path.write_bytes(data[: len(data) // 2] if how == "truncated" else data[:-1] + bytes([data[-1] ^ 1]))


@pytest.mark.parametrize(
    ("damages", "names"),
    [
        ({"deltas/00000003/*": "truncated"}, ["the delta of version 3"]),
        ({"snapshots/00000002/*": "deleted"}, ["the snapshot of version 2"]),
        ({"checkpoints/00000004/*.json": "truncated"}, ["the checkpoint of step 4"]),
        ({"manifests/00000004.json": "deleted"}, ["the manifest of version 4"]),
        ({"manifests/00000000.json": "truncated"}, ["the manifest of version 0"]),
        (
            {"snapshots/00000000/*": "flipped", "files/*": "deleted", "checkpoints/*/" + "?" * 32: "flipped"},
            ["the files of version 0", "the snapshot of version 0", "the checkpoint of step 4"],
        ),
    ],
)
async def test_damage_is_found_and_rebuilt_byte_for_byte(configure, tmp_path, damages, names):
    config, store = configure("weights.snapshot_every=2"), tmp_path / "store"
    await deliver(config, range(8))
    await trainer.serve(config)
    before = contents(store)
    assert await check_store(config) == []
    for pattern, how in damages.items():
        damage(store, pattern, how)
    assert [each.name for each in await repair_store(config, [], print)] == names
    assert contents(store) == before
    assert sum(incident.kind == "repaired" for incident in await history(config, "incidents")) == len(names)


async def test_repair_writes_nothing_from_a_model_that_has_changed(configure, tiny_model, tmp_path):
    config, store = configure(f"model.name={shutil.copytree(tiny_model, tmp_path / 'model')}"), tmp_path / "store"
    await deliver(config, range(8))
    await trainer.serve(config)
    damage(store, "snapshots/00000000/*", "deleted")
    before = contents(store)
    make_model(tmp_path / "model", seed=1, warm_up_steps=0)
    with pytest.raises((RunError, ExceptionGroup)) as raised:
        await repair_store(config, [], print)
    assert "no longer the model that the run began with" in str(root_cause(raised.value)) and contents(store) == before


@pytest.mark.parametrize(
    "damages",
    [
        {"checkpoints/00000002/" + "?" * 32: "truncated"},
        {"checkpoints/00000002/*.json": "flipped", "deltas/00000001/*": "deleted"},
        {"manifests/00000002.json": "truncated"},
        {"checkpoints/00000002/" + "?" * 32: "deleted", "snapshots/00000000/*": "truncated"},
    ],
)
async def test_trainer_resumes_past_damage_with_the_same_bits(configure, undisturbed, tmp_path, damages):
    await deliver(config := configure(), range(8))
    await trainer.serve(configure("steps=2"))
    for pattern, how in damages.items():
        damage(tmp_path / "store", pattern, how)
    await trainer.serve(config)
    assert await outcome(config) == undisturbed
