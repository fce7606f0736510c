"""A model folder through the trainer's publishing, the local engine's patches and an export, with no forward pass."""

import hashlib
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import load_file

from swe_events.config import load_config
from swe_events.engines.local.parameters import Parameters
from swe_events.models.building import load_model
from swe_events.models.dtensors import first_element, local
from swe_events.models.methods import Method
from swe_events.models.self_check import Choice
from swe_events.store.folder import FolderStore
from swe_events.trainer.loading import published_policy
from swe_events.trainer.sharded_policy import ShardedPolicy
from swe_events.weight_sync.host_copy import HostCopy
from swe_events.weights.chain import fetch_from, read_rank_weights, write_version
from swe_events.weights.publishing import Publisher
from swe_events.weights.rank_weights import RankWeights, allocate_rank_weights
from swe_events.weights.tensors import all_chunks
from tests.learning import ALONE, whole
from tests.tiny import load_stock

CPU = torch.device("cpu")


def tensors_in(folder):
    return load_file(folder / "model.safetensors")


def shapes_in(folder):
    return {name: tensor.shape for name, tensor in tensors_in(folder).items()}


def state_of(model):
    return {name: whole(tensor, local(tensor)).clone() for name, tensor in model.state_dict().items()}


def assert_same_weights(ours, stock):
    """`stock` may be a wrapper, with a vision tower."""
    expected = stock.state_dict()
    expected |= {name.replace("language_model.", ""): tensor for name, tensor in expected.items()}
    torch.testing.assert_close(ours, {name: expected[name] for name in ours}, atol=0, rtol=0)


def nudge(policy, every):
    """Change every so-manyth weight, in the same way however the model is sharded."""
    masters = {}
    for name, parameter in policy.model.named_parameters():
        rows = local(parameter).clone()
        positions = first_element(parameter) + torch.arange(rows.numel())
        rows.view(-1)[positions % every == 0] += 1 / 3
        masters[name] = rows
    policy.load_master_weights(masters)


# The check of a model's forward pass takes a second for each config, and has no bearing on its files.
@mock.patch("swe_events.trainer.sharded_policy.choose_for", lambda *_: Choice(Method.TREE, "eager", ""))
def publish_versions(folder, store, ranks=ALONE, *overrides):
    """Publish version 0, a sparse delta, and after a restart a dense one. Returns the manifests and state dicts."""
    config = load_config(None, overrides)
    publisher = Publisher(store, "run", peers=ranks)

    def export(policy):
        return policy.export(allocate_rank_weights(policy.specs, ranks.rank, ranks.size))

    policy = ShardedPolicy(folder, ranks, config)
    policy.load_folder(folder)
    states = [state_of(policy.model)]
    weights = [export(policy)]
    manifests = [publisher.publish_first(weights[0], policy.files, policy.unused)]
    for version, every in ((1, 7), (2, 1)):
        if version == 2:
            policy = published_policy(config, store, ranks)
            own = RankWeights(policy.specs, filter(policy.holds_part_of, all_chunks(policy.specs)))
            read_rank_weights(store, 1, own)
            policy.load_chunks(own)
            torch.testing.assert_close(state_of(policy.model), states[-1], atol=0, rtol=0)
        nudge(policy, every)
        states.append(state_of(policy.model))
        weights.append(export(policy))
        manifests.append(publisher.publish_next(manifests[-1], weights[-2], weights[-1], version))
    return manifests, states


def check_engine_follows(folder, store, manifests, states, scratch):
    """An engine that starts on `folder`, and gets version 0 and then patches, holds the trainer's weights."""
    model = load_model(folder, CPU)
    parameters = Parameters(model, keep_spare=False)
    copy = HostCopy(scratch)
    copy.load_snapshot(manifests[0], fetch_from(store))
    parameters.load_folder(copy.model_folder)
    for manifest, state in zip(manifests, states, strict=True):
        if manifest.version:
            copy.stage_delta(manifest, fetch_from(store))
            parameters.stage_patches(copy.patches_from(manifest.version - 1).paths)
            parameters.commit_patches()
        torch.testing.assert_close(state_of(model), state, atol=0, rtol=0)
        expected = {name: hashlib.sha256(bits).hexdigest() for name, bits in copy.weights.bits.items()}
        checksums = parameters.checksums(None)
        assert checksums.items() <= expected.items() and expected.keys() - checksums.keys() <= copy.model.unused


def check_round_trip(folder: Path, scratch: Path, load=load_stock):
    """Check every stage against `from_pretrained`. Returns the export's folder, and the manifest of version 0."""
    assert_same_weights(state_of(load_model(folder, CPU)), load(folder))
    store = FolderStore(scratch / "store", is_durable=False)
    manifests, states = publish_versions(folder, store)
    check_engine_follows(folder, store, manifests, states, scratch / "node")
    write_version(store, 2, scratch / "export")
    assert_same_weights(states[-1], load(scratch / "export"))
    return scratch / "export", manifests[0]
