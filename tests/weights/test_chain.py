import json

import pytest

from swe_events.errors import RunError
from swe_events.runs.checkpoint_index import checkpoint_steps, remove_checkpoints
from swe_events.store import open_store
from swe_events.store.keys import manifest_key
from swe_events.weight_sync.host_copy import HostCopy
from swe_events.weights.chain import fetch_from, latest_version, path_to, read_manifest, write_version
from swe_events.weights.publishing import Fenced
from swe_events.weights.retention import remove_before
from swe_events.weights.tensors import BadWeights
from tests.versions import Versions, same_bits


@pytest.fixture
def store(make_config):
    return open_store(make_config())


@pytest.fixture
def versions(store, tiny_model):
    return Versions(store, tiny_model, snapshot_every=3, shard_bytes=500)


@pytest.fixture
def copy(store, versions, tmp_path):
    copy = HostCopy(tmp_path / "staging")
    copy.load_snapshot(versions.manifests[0], fetch_from(store))
    return copy


def test_every_version_is_rebuilt_bit_for_bit_an_empty_delta_included(store, versions, tmp_path):
    versions.publish(3)
    assert versions.publish(share=0).checksum == versions.manifests[3].checksum
    versions.publish()
    assert latest_version(store) == latest_version(store, known=2) == 5
    for version, expected in enumerate(versions.weights):
        assert same_bits(write_version(store, version, tmp_path / str(version)), expected)


@pytest.mark.parametrize(("current", "expected"), [(None, [6, 7]), (0, [6, 7]), (3, [4, 5, 6, 7]), (6, [7]), (7, [])])
def test_replica_far_behind_starts_from_the_newest_snapshot(store, versions, current, expected):
    versions.publish(7)
    assert [link.manifest.version for link in path_to(store, 7, current)] == expected


def test_second_trainer_is_fenced_unless_it_publishes_the_same_weights(store, versions, tmp_path):
    rival_weights, first = versions.changed(seed=99), versions.publish()
    again = versions.publisher.publish_next(versions.manifests[0], versions.weights[0], versions.weights[1], 1)
    assert again == first
    with pytest.raises(Fenced, match="version 1 was already published with other weights"):
        versions.publisher.publish_next(versions.manifests[0], versions.weights[0], rival_weights, 1)
    assert same_bits(write_version(store, 1, tmp_path / "model"), versions.weights[1])


@pytest.mark.parametrize(
    ("damage", "fault"),
    [
        (lambda data: data[:-1], "truncated"),
        (lambda data: data[:-1] + bytes([data[-1] ^ 1]), "corrupt"),
        (lambda data: data * 2, "corrupt"),
    ],
)
def test_bad_shard_is_refused_and_changes_nothing(store, versions, copy, damage, fault):
    manifest = versions.publish()
    key = manifest.delta.shards[-1].key
    store.put(key, damage(store.get(key)))
    with pytest.raises(BadWeights, match=f"{key} is {fault}"):
        copy.stage_delta(manifest, fetch_from(store))
    assert copy.version == 0 and same_bits(copy.weights, versions.weights[0])


def test_delta_is_applied_only_once_in_order_and_to_its_own_base(
    store, versions, copy, make_config, other_model, tmp_path
):
    versions.publish(3)
    strangers = Versions(open_store(make_config(f"store.url={tmp_path / 'other'}")), other_model)
    copy.stage_delta(versions.manifests[1], fetch_from(store))
    for manifest, fault in [
        (versions.manifests[1], "repeated"),
        (versions.manifests[3], "out of order"),
        (strangers.publish(2), "wrong base"),
    ]:
        with pytest.raises(BadWeights, match=fault):
            copy.stage_delta(manifest, fetch_from(store))
    assert copy.version == 1 and same_bits(copy.weights, versions.weights[1])


def test_host_copy_that_has_rotted_is_noticed(store, versions, copy):
    copy.weights.bits["model.norm.weight"][0] ^= 1
    with pytest.raises(BadWeights, match=r"model\.norm\.weight"):
        copy.stage_delta(versions.publish(), fetch_from(store))
    assert copy.version is None


def test_manifest_that_claims_an_absurd_size_is_refused(store, versions):
    manifest = json.loads(versions.publish().to_bytes())
    manifest["delta"]["shards"][0]["size"] = 1 << 60
    store.put(manifest_key(1), json.dumps(manifest).encode())
    with pytest.raises(RunError, match="absurd size"):
        read_manifest(store, 1)


def test_clean_up_keeps_what_rebuilds_the_needed_version(store, versions, tmp_path):
    versions.publish(7)
    assert remove_before(store, needed=5) == 3
    assert {key.split("/")[1][-1] for key in store.keys("deltas") + store.keys("snapshots")} == set("34567")
    for version in range(3, 8):
        assert same_bits(write_version(store, version, tmp_path / str(version)), versions.weights[version])
    assert [(link.manifest.version, link.as_snapshot) for link in path_to(store, 4, 1)] == [(3, True), (4, False)]
    with pytest.raises(RunError, match=r"version 2 needs is gone: .* older than store\.replay_horizon_steps"):
        write_version(store, 2, tmp_path / "gone")


def test_files_that_a_person_left_in_the_store_are_neither_read_nor_removed(store, versions):
    versions.publish(7)
    strays = ["deltas/notes.txt", "snapshots/00000000/notes.txt", "manifests/2026.json", "manifests/00000009.bak"]
    strays += ["checkpoints/old/checkpoint.json", "checkpoints/00000001/notes.txt"]
    for key in strays:
        store.put(key, b"mine")
    assert (latest_version(store), checkpoint_steps(store), remove_before(store, needed=5)) == (7, [], 3)
    remove_checkpoints(store, range(8))
    assert [store.get(key) for key in strays] == [b"mine"] * len(strays)


def test_snapshot_too_large_for_the_disk_is_refused_before_it_is_written(store, versions, tmp_path):
    manifest = json.loads(versions.manifests[0].to_bytes())
    manifest["snapshot"]["tensors"] = [{"name": str(n), "dtype": "U8", "shape": [1 << 40]} for n in range(10_000)]
    store.put(manifest_key(0), json.dumps(manifest).encode())
    with pytest.raises(BadWeights, match="version 0 claims a size of"):
        write_version(store, 0, tmp_path / "model")
