"""What a large model needs of real SGLang: quantised weights, and an engine that spans machines."""

import json
from contextlib import AsyncExitStack
from pathlib import Path

import anyio
import pytest
import torch

from swe_events.config import load_config
from swe_events.consumers import node
from swe_events.engines.client import connect_engines
from swe_events.engines.http import cluster_client
from swe_events.runs.child_process import free_ports
from swe_events.store import open_store
from swe_events.store.folder import FolderStore
from swe_events.weight_sync.coordinator import Coordinator
from swe_events.weight_sync.remote import RemoteNode
from swe_events.weights.chain import write_version
from swe_events.weights.publishing import Publisher
from swe_events.weights.tensor_file import read_layout
from tests.contract.rig import endless_model, open_rig
from tests.contract.servers import needs_sglang, sglang_on_two_machines, sglang_server
from tests.harness import running
from tests.learning import ALONE, load_learner, served
from tests.versions import Versions

pytestmark = [needs_sglang, pytest.mark.anyio, pytest.mark.timeout(600)]

MARLIN_SIZES = {"hidden_size": 256, "intermediate_size": 256, "moe_intermediate_size": 256, "head_dim": 128}
WITHOUT_WARM_UP = "--skip-server-warmup"


def quantised_folder(learner, folder):
    store = FolderStore(folder / "store")
    Publisher(store, "run").publish_first(served(learner), learner.policy.files)
    write_version(store, 0, folder / "model")
    return folder / "model"


@pytest.mark.parametrize("quantization", ["fp8", "nvfp4"])
async def test_patches_leave_repacked_tensors_as_a_fresh_start_on_that_version_would(
    tmp_path, checked_requests, quantization
):
    original = endless_model(tmp_path / "original", "qwen3_moe", **MARLIN_SIZES)
    learner = load_learner(original, ALONE, f"model.quantization={quantization}")
    model = quantised_folder(learner, tmp_path / "first")
    server = {"ranks": 2, "flags": [WITHOUT_WARM_UP, "--dtype=bfloat16"]}
    server["script"] = Path(__file__).with_name("quantised_server.py")
    async with (
        sglang_server(load_config(), model, tmp_path, **server) as url,
        open_rig(url, model, "controller.sglang_plugin=true") as rig,
    ):
        history = [await rig.engine.checksums()]
        for _ in range(2):
            for master in learner.masters.values():
                master.mul_(1.5).add_(torch.randn_like(master), alpha=0.01)  # This changes global scales too.
            learner.round_masters()
            rig.stage_weights(served(learner))
            checked_requests.clear()
            result = await rig.updater.catch_up(rig.copy, audit=True)
            assert result.audited and "/update_weights_from_disk" not in dict(checked_requests)
            history.append(await rig.engine.checksums())
    first, second, last = (ranks[1].by_name for ranks in history)
    assert all(
        first[name] != second[name] != last[name] for name in last if name.endswith(("w13_weight", "proj.weight"))
    )
    async with (
        sglang_server(load_config(), quantised_folder(learner, tmp_path / "last"), tmp_path, **server) as url,
        connect_engines([url], 120, admin=True) as [fresh],
    ):
        assert await fresh.checksums() == history[-1]


async def test_engine_on_two_machines_is_patched_by_two_nodes_that_each_hold_half_the_experts(tmp_path):
    model = endless_model(tmp_path / "model", "qwen3_moe")
    ports = free_ports(2)
    machines = [f"http://127.0.0.1:{port}" for port in ports]
    common = [f"store.url={tmp_path / 'store'}", f"node.machines={json.dumps(machines)}", "node.own_experts_only=true"]
    common += ["controller.sglang_plugin=true", "controller.audit_every=2"]
    config = load_config(None, common)
    versions = Versions(open_store(config), model, shard_bytes=1)
    reports = []
    async with AsyncExitStack() as stack:
        flags = [WITHOUT_WARM_UP, "--ep-size=2"]
        url = await stack.enter_async_context(sglang_on_two_machines(config, model, tmp_path, flags))
        for number, port in enumerate(ports):
            own = [f"node.machine={number}", f"node.port={port}", f"node.staging_dir={tmp_path / str(number)}"]
            await stack.enter_async_context(
                running(node.serve, load_config(None, [*common, *own, f"engine.urls=['{url}']"]))
            )
        http = await stack.enter_async_context(cluster_client(30, admin=True))
        nodes = [RemoteNode(machine, http) for machine in machines]
        tasks = await stack.enter_async_context(anyio.create_task_group())
        coordinator = Coordinator(config, open_store(config), tasks, reports.append)
        for version in range(3):
            if version:
                versions.publish(share=0.3)
            with anyio.fail_after(60):
                while not (reports and reports[-1].version == version):
                    coordinator.wake(nodes)
                    await anyio.sleep(0.5)
        assert [(each.version, each.audited, each.error) for each in reports] == [
            (0, True, None),
            (1, False, None),
            (2, True, None),
        ]
        for number in range(2):
            [held] = (tmp_path / str(number)).glob("*/model/model.safetensors")
            experts = {int(spec.name.split(".")[5]) for spec in read_layout(held)[1] if ".experts." in spec.name}
            assert experts == set(range(4 * number, 4 * number + 4))
    assert (tmp_path / "machine-0.log").read_text().count("POST /update_weights_from_disk") == 1
