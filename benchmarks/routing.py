"""Routing replay: that it changes nothing on a model's own choices, and how far it cuts the KL mismatch otherwise.

The engine serves a copy with noise on its weights, and the trainer scores the same episodes with and without replay.
"""

import argparse
import gc
import tempfile
from pathlib import Path

import anyio
import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer

from swe_events.events.task import Task
from swe_events.logs import silence_logs
from swe_events.models.hub import fetch_model
from swe_events.tasks.builtin.functions import builtin_tasks
from swe_events.trainer.learner import Learner
from swe_events.trainer.partition import RankBatch
from tests.builders import STEP_SETTINGS
from tests.learning import ALONE, load_learner, load_sharded_policy
from tests.mixtures import RAMBLE, is_router, perturb, replay_differences, sample_batch
from tests.tiny import MIXTURES, make_model

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
NOISE = 0.02


def report(name: str, folder: Path, tasks: list[Task], scratch: Path) -> None:
    ids = torch.tensor([AutoTokenizer.from_pretrained(folder).encode(tasks[0].prompt)])
    own = replay_differences(AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), ids)
    batch = anyio.run(sample_batch, perturb(folder, scratch / "perturbed" / name, NOISE), tasks, 4, 48)
    learner = Learner(load_sharded_policy(folder))
    rank_batch = RankBatch(batch, [0.0] * len(batch), 1, learning=False)
    unforced, forced = (
        learner.forward_backward(rank_batch, STEP_SETTINGS.model_copy(update={"replay_routing": replay}))
        for replay in (False, True)
    )
    print(
        f"| {name} | {own['logits']:.0e} | {own['gradient']:.0e} | {own['smallest_router_gradient']:.0e} "
        f"| {forced.scored_tokens:,.0f} | {forced.rerouted_tokens / forced.routed_tokens:.0%} "
        f"| {unforced.kl_mismatch / unforced.scored_tokens:.1e} | {forced.kl_mismatch / forced.scored_tokens:.1e} "
        f"| {unforced.kl_mismatch / forced.kl_mismatch:.1f} |",
        flush=True,
    )


def take_a_step(folder: Path, tasks: list[Task]) -> None:
    """One step with Muon in fp32, on episodes that the local engine sampled from the same weights."""
    batch = anyio.run(sample_batch, folder, tasks, 2, 24)
    gc.collect()
    learner = load_learner(folder, ALONE, "model.dtype=float32", "trainer.optimizer=muon")
    router = next(master for name, master in learner.masters.items() if is_router(name))
    before = router.clone()
    metrics, skipped = learner.step(batch, STEP_SETTINGS, {0: 0})
    assert not skipped and not torch.equal(router, before)
    print(metrics.model_dump(include={"kl_mismatch", "max_log_ratio", "rerouted_share", "grad_norm", "unique_tokens"}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny-only", action="store_true", help=f"leave out {GRANITE}, which needs 18 GB of memory")
    parser.add_argument("--step", action="store_true", help=f"only train {GRANITE} for a step")
    given = parser.parse_args()
    silence_logs()
    transformers.logging.disable_progress_bar()
    tasks = [task.model_copy(update={"stop": []}) for task in builtin_tasks()[::160]]
    if given.step:
        take_a_step(fetch_model(GRANITE), tasks[:4])
        return
    print(
        "| Model | Logits | Gradients | Router's gradient | Tokens | Rerouted | KL, no replay | KL, replay | Factor |"
    )
    print("|---|--:|--:|--:|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as scratch:
        for family in MIXTURES:
            report(
                family, make_model(Path(scratch, family), warm_up_steps=0, family=family), [RAMBLE] * 32, Path(scratch)
            )
        if not given.tiny_only:
            report("granite-3.1-1b-a400m", fetch_model(GRANITE), tasks, Path(scratch))


if __name__ == "__main__":
    main()
