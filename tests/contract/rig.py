"""An engine, with a node's side of a run whose versions are made without training."""

import tempfile
from contextlib import asynccontextmanager
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from swe_events.config import load_config
from swe_events.config.loading import with_settings
from swe_events.engines.client import connect_engines
from swe_events.engines.pool import open_engine_pool
from swe_events.engines.sglang.audit import audit, combine
from swe_events.engines.sglang.updater import SglangUpdater
from swe_events.store.folder import FolderStore
from swe_events.weight_sync.engine_sync import EngineSync
from swe_events.weight_sync.host_copy import HostCopy
from swe_events.weights.chain import fetch_from, write_version
from tests.learning import load_sharded_policy
from tests.tiny import load_stock, make_model
from tests.versions import Versions


def endless_model(folder, family, **options):
    """It has no end token, so a long request is still running when we update."""
    make_model(folder, warm_up_steps=0, family=family, eos_token_id=None, **options)
    AutoTokenizer.from_pretrained(folder, eos_token=None).save_pretrained(folder)
    # Biases and some norms start at 0, where a flipped bit would have no effect on any log-prob.
    tensors = load_file(folder / "model.safetensors")
    for tensor in tensors.values():
        if not tensor.any():
            torch.nn.init.normal_(tensor, std=0.1)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    if family == "gpt_oss":  # SGLang builds its layers in the config's dtype, whatever `--dtype` says.
        config = folder / "config.json"
        config.write_text(config.read_text().replace("bfloat16", "float32"))
    return folder


class Rig:
    """An engine on version 0 of a new run, with the node's side of it."""

    def __init__(self, config, engine, model, folder):
        self.config, self.engine, self.model, self.folder = config, engine, model, folder
        self.store, self.copy = FolderStore(folder / "store"), HostCopy(folder / "staging")
        self.versions = Versions(self.store, model, unused=load_sharded_policy(model).unused)
        self.updater = EngineSync(SglangUpdater(engine, config.controller))
        self.copy.load_snapshot(self.versions.manifests[0], fetch_from(self.store))

    def stage(self, share=0.05, flip=1):
        self.copy.stage_delta(self.versions.publish(share=share, flip=flip), fetch_from(self.store))

    def stage_weights(self, weights):
        manifest = self.versions.publisher.publish_next(self.copy.manifest, self.copy.weights, weights, step=1)
        self.copy.stage_delta(manifest, fetch_from(self.store))

    def engine_pool(self, **settings):
        return open_engine_pool(with_settings(self.config, settings), self.model)

    def reference(self, version):
        write_version(self.store, version, folder := self.folder / f"version-{version}")
        return load_stock(folder).requires_grad_(False)

    async def audit(self):
        server_info = await self.engine.server_info()
        return combine([audit(self.copy.model, await self.engine.checksums(), server_info, [])[1]], server_info)


@asynccontextmanager
async def open_rig(url, model, *overrides):
    config = load_config(None, [f"engine.urls=['{url}']", *overrides])
    with tempfile.TemporaryDirectory() as folder:
        async with connect_engines([url], 120, admin=True) as [engine]:
            rig = Rig(config, engine, model, Path(folder))
            await rig.updater.catch_up(rig.copy, audit=True)
            yield rig
