"""One of Kimi K2's layers of experts, or a part of it, from a trainer's shard into an engine's 16 ranks.

Each stage runs the product's code on one thread. The ranks are tensors in this process, in SGLang's layout.
"""

import argparse
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch

from swe_events.engines.sglang.audit import _sha256
from swe_events.engines.sglang.layout import RankLayout
from swe_events.engines.sglang.rank_patches import RankPatcher
from swe_events.engines.sglang.rank_writes import checked_write, sha256
from swe_events.models.slices import Axis, PublishedTensor, Slice
from swe_events.store.folder import FolderStore
from swe_events.trainer.distributed import Ranks
from swe_events.trainer.exporting import export_chunks
from swe_events.weight_sync.host_copy import HostCopy
from swe_events.weights.chain import fetch_from
from swe_events.weights.patch import read_patch
from swe_events.weights.publishing import Publisher
from swe_events.weights.rank_weights import allocate_rank_weights
from swe_events.weights.tensors import TensorSpec

HIDDEN, WIDTH, RANKS = 7168, 2048, 16
MODEL_ELEMENTS = 1.026e12
SHAPES = {"gate_proj": (WIDTH, HIDDEN), "up_proj": (WIDTH, HIDDEN), "down_proj": (HIDDEN, WIDTH)}
LAYER = "model.layers.1.mlp"
PARAMETERS = [f"{LAYER}.experts.w13_weight", f"{LAYER}.experts.w2_weight"]
ALONE = Ranks(torch.device("cpu"))


def expert_tensors(masters: torch.Tensor) -> dict[str, PublishedTensor]:
    size = HIDDEN * WIDTH
    names = [
        (f"{LAYER}.experts.{n}.{part}.weight", shape) for n in range(len(masters)) for part, shape in SHAPES.items()
    ]
    return {
        name: PublishedTensor(shape, [Slice(masters, number * size, 0, (Axis(size, 1, 1),))])
        for number, (name, shape) in enumerate(names)
    }


def rank_tensor(weights, parameter) -> torch.Tensor:
    """A rank's parameter, cut out of whole tensors by plain slicing."""
    blocks = [
        weights.bits[block.source.name].reshape(block.source.shape)[
            block.rows.start : block.rows.stop, block.columns.start : block.columns.stop
        ]
        for block in parameter.blocks
    ]
    return torch.from_numpy(np.concatenate([block.ravel() for block in blocks])).view(torch.bfloat16)


def measure(experts: int, step_size: float, scratch: Path) -> None:
    seconds: dict[str, float] = {}

    @contextmanager
    def timed(stage: str) -> Iterator[None]:
        started = time.process_time()
        yield
        seconds[stage] = time.process_time() - started

    masters = torch.empty(experts, 3 * HIDDEN * WIDTH).normal_(std=0.02)
    placed = expert_tensors(masters)
    specs = sorted((TensorSpec(name=n, dtype="BF16", shape=t.shape) for n, t in placed.items()), key=lambda s: s.name)
    router = TensorSpec(name=f"{LAYER}.gate.weight", dtype="BF16", shape=(experts, HIDDEN))
    base, new = (allocate_rank_weights(specs, 0, 1) for _ in range(2))
    export_chunks(base, placed, {}, ALONE)
    store = FolderStore(scratch / "store", is_durable=False)
    publisher = Publisher(store, "run", threads=1)
    manifest = publisher.publish_first(base, {})
    copy = HostCopy(scratch / "node")
    copy.load_snapshot(manifest, fetch_from(store))
    rules = [RankLayout([*specs, router], {}, rank, RANKS) for rank in range(RANKS)]
    layouts = [{name: rule.parameter(name) for name in PARAMETERS} for rule in rules]
    engine = [{name: rank_tensor(copy.weights, each) for name, each in layout.items()} for layout in layouts]
    patcher = RankPatcher(layouts)
    paths = [scratch / f"rank-{rank}.patch" for rank in range(RANKS)]

    for version in (1, 2):  # The first compiles the kernels and touches the memory.
        signs = torch.randn(masters.shape[1]).sign_()
        masters.add_(signs, alpha=step_size)
        with timed("Copy out of the trainer's shard"):
            export_chunks(new, placed, {}, ALONE)
        changed = sum(int((base[chunk] != new[chunk]).sum()) for chunk in new.chunks)
        with timed("Encode"):
            manifest = publisher.publish_next(manifest, base, new, version)
        with timed("Decode, verify and write the patch"):
            copy.stage_delta(manifest, fetch_from(store))
        with timed("Map to 16 ranks, and discard"):
            patcher.write(copy.patches_from(version - 1).paths, [Path(os.devnull)] * RANKS, threads=1)
        with timed("Map to 16 ranks, and write their files"):
            patcher.write(copy.patches_from(version - 1).paths, paths, threads=1)
        with timed("Stage in the ranks"):
            staged = [
                checked_write(write, tensors[write.tensor])
                for path, tensors in zip(paths, engine, strict=True)
                for write in read_patch(path)
            ]
        with timed("Write, in the pause"):
            for write in staged:
                write.apply()
        base, new = new, base
        writes = len(staged)
        del staged
        for path in paths:
            path.unlink()
    with timed("Audit: hash the host copy"):
        expected = [_sha256(copy.weights, each, False) for layout in layouts for each in layout.values()]
    with timed("Audit: hash the ranks"):
        assert [sha256(each) for tensors in engine for each in tensors.values()] == expected

    scale = MODEL_ELEMENTS / masters.numel()
    print(f"{experts} experts; {changed / masters.numel():.2%} changed; {writes} writes; ", end="")
    print(f"a delta of {manifest.delta_bytes / 1e6:.1f} MB, or {manifest.delta_bytes * scale / 1e9:.1f} GB for 1T")
    print("| Stage | Measured | For each changed element | Core-seconds for 1T |\n|---|--:|--:|--:|")
    for stage, taken in seconds.items():
        print(f"| {stage} | {taken:.3f} s | {taken / changed * 1e9:.1f} ns | {taken * scale:,.0f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--experts", type=int, default=16, help="of 384. Each takes 0.6 GB of memory.")
    parser.add_argument("--step", type=float, default=1.5e-7, help="how far every master weight moves")
    given = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        measure(given.experts, given.step, Path(folder))
