"""The checks of `selftest`. Each runs the product's own code on the device, on tiny random models."""

import gc
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import transformers
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

from swe_events.config import Config, load_config
from swe_events.errors import one_line
from swe_events.events import StepSettings
from swe_events.models.attention_kernels import block_backward, block_forward
from swe_events.models.dtensors import local
from swe_events.models.policy import choose_device
from swe_events.models.precision import choose_compute_dtype
from swe_events.planning.dry_run import made_up_episode, trainer_memory
from swe_events.rl.schedule import step_settings
from swe_events.selftest.samples import KEPT, MODELS, sample_group, write_model
from swe_events.trainer.distributed import enforce_determinism, join_ranks
from swe_events.trainer.episode import Episode
from swe_events.trainer.learner import Learner
from swe_events.trainer.partition import RankBatch
from swe_events.trainer.sharded_policy import ShardedPolicy
from swe_events.weights.tensors import Weights

_ADVANTAGES = [1.0, -0.5, 0.25]
_FP32 = ["model.compute_dtype=float32", "trainer.mixed_precision=false"]
_BF16 = ["model.compute_dtype=bfloat16", "trainer.mixed_precision=true", "trainer.activation_checkpointing=true"]
"""The defaults on CUDA."""
_VARIANTS = {
    "AdamW": [],
    "Muon, offloaded": ["trainer.optimizer=muon", "trainer.offload_optimizer=true"],
    "LoRA": ["trainer.lora_rank=4"],
    "FP8": ["model.quantization=fp8"],
}


class Finding(NamedTuple):
    """The result of one check."""

    check: str
    ok: bool
    detail: str


class Measured(NamedTuple):
    """A number that a check has measured, and the most that it may be."""

    name: str
    value: float
    limit: float


def run_checks(device_name: str) -> Iterator[Finding]:
    """Run every check. One that raises has failed, and the rest still run."""
    device = choose_device(device_name).type
    enforce_determinism()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if device == "cuda" and not torch.cuda.is_available():
        yield Finding("device", False, f"torch {torch.__version__} sees no GPU")
        return
    hardware = torch.cuda.get_device_name() if device == "cuda" else "the CPU"
    yield Finding("device", True, f"{hardware}, torch {torch.__version__}, transformers {transformers.__version__}")
    with tempfile.TemporaryDirectory(prefix="swe-events-selftest-") as scratch:
        folders = {name: write_model(name, Path(scratch, name)) for name in MODELS}
        larger = write_model("experts", Path(scratch, "larger"), num_hidden_layers=4, hidden_size=256)
        checks: dict[str, Callable[[], list[Measured]]] = {
            **{
                f"attention kernels: {dtype}": partial(check_attention, device, dtype)
                for dtype in ("float32", "bfloat16")
            },
            **{f"fp32 against stock: {name}": partial(check_stock, device, each) for name, each in folders.items()},
            **{f"bf16 mismatch: {name}": partial(check_mismatch, device, each) for name, each in folders.items()},
            **{
                f"quantiser: {name}": partial(check_quantiser, device, folders["experts"], name)
                for name in ("fp8", "nvfp4")
            },
            **{f"determinism: {name}": partial(check_repeat, device, folders["experts"], name) for name in _VARIANTS},
            "memory against plan": partial(check_memory, device, larger),
        }
        for name, check in checks.items():
            try:
                results = check()
            except Exception as error:
                yield Finding(name, False, one_line(error))
                continue
            detail = "; ".join(f"{each.name} {each.value:.2g} (at most {each.limit:g})" for each in results)
            yield Finding(name, all(each.value <= each.limit for each in results), detail)


def check_attention(device: str, dtype_name: str) -> list[Measured]:
    """The fused kernels against attention that is written out in float64 on the CPU, at sizes that fill no tile."""
    dtype = getattr(torch, dtype_name)
    errors: list[float] = []
    for queries, keys, is_causal in ((77, 77, True), (45, 301, False)):
        torch.manual_seed(0)
        inputs = [torch.randn(rows, heads, 64).to(dtype) for rows, heads in ((queries, 4), (keys, 2), (keys, 2))]
        gradient = torch.randn(queries, 4, 64).to(dtype)
        query, key, value = exact = [each.double().requires_grad_() for each in inputs]
        scores = torch.einsum("qhd,khd->qhk", query, key.repeat_interleave(2, dim=1)) / 8
        if is_causal:
            scores = scores.masked_fill(torch.ones(queries, keys).triu(1).bool()[:, None], -torch.inf)
        output = torch.einsum("qhk,khd->qhd", scores.softmax(-1), value.repeat_interleave(2, dim=1))
        expected = [output, scores.logsumexp(-1), *torch.autograd.grad(output, exact, gradient.double())]

        query, key, value = (each.to(device) for each in inputs)
        forward = block_forward(query, key, value, is_causal, 1 / 8)
        backward = block_backward(gradient.to(device), query, key, value, *forward, is_causal, 1 / 8)
        errors += map(_relative_error, [*forward, *backward], expected)
    return [Measured("error", float(np.max(errors)), 1e-4 if dtype == torch.float32 else 0.03)]


def check_stock(device: str, folder: Path) -> list[Measured]:
    """The engine's and the trainer's log-probs, and the gradient, against stock `transformers` on the CPU."""
    config = _config(device, _FP32)
    episodes = sample_group(folder, config, len(_ADVANTAGES))
    stock = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    expected = torch.stack([_stock_log_probs(stock, episode) for episode in episodes])
    (-(expected * torch.tensor(_ADVANTAGES)[:, None]).mean()).backward()
    from_engine = torch.tensor([episode.trajectory.segments[0].log_probs for episode in episodes])
    with _learner(folder, config) as (learner, settings):
        stats = learner.forward_backward(_batch(episodes), settings)
        ours = _gradient(learner.policy.model)
    return [
        Measured("engine", (from_engine - expected).abs().max().item(), 1e-4),
        Measured("trainer", stats.max_log_ratio, 1e-4),
        Measured("gradient", _relative_error(ours, _gradient(stock)), 1e-3),
    ]


def check_mismatch(device: str, folder: Path) -> list[Measured]:
    """The KL divergence between engine and trainer in bf16, on the same weights."""
    config = _config(device, _BF16)
    episodes = sample_group(folder, config, len(_ADVANTAGES))
    with _learner(folder, config) as (learner, settings):
        stats = learner.forward_backward(_batch(episodes), settings)
    return [Measured("KL", stats.kl_mismatch / stats.scored_tokens, 1e-3)]


def check_quantiser(device: str, folder: Path, quantization: str) -> list[Measured]:
    """The published codes and scales, against those that the CPU makes."""
    published = []
    for place in (device, "cpu"):
        with _learner(folder, _config(place, [*_FP32, f"model.quantization={quantization}"])) as (learner, _):
            published.append(_published(learner))
    return [Measured("differing elements", _count_differing(*published), 0)]


def check_repeat(device: str, folder: Path, variant: str) -> list[Measured]:
    """Two steps in bf16, taken twice. They must change the weights, and to the same bits."""
    config = _config(device, [*_BF16, *_VARIANTS[variant], "trainer.learning_rate=1e-3"])
    episodes = sample_group(folder, config, len(_ADVANTAGES))
    published = []
    for _ in range(2):
        with _learner(folder, config) as (learner, settings):
            before = _published(learner)
            for _ in range(2):
                learner.forward_backward(_batch(episodes), settings)
                learner.update(settings)
            published.append(_published(learner))
    return [
        Measured("differing elements", _count_differing(*published), 0),
        Measured("steps without effect", not _count_differing(before, published[0]), 0),
    ]


def check_memory(device: str, folder: Path) -> list[Measured]:
    """The peak of a step's tensors, against what `plan` says."""
    config = _config(device, [*_BF16, "trainer.micro_batch_tokens=1024"])
    context = 6 * 1024 if device == "cuda" else 3 * 1024
    planned = trainer_memory(config, folder, 1, context, on_gpu=device == "cuda", timeout_s=300).peak
    return [Measured("error", abs(planned / measure_peak(config, folder, context) - 1), 0.1)]


def measure_peak(config: Config, folder: Path, context: int) -> int:
    """The allocator's peak bytes while a learner is built, and takes a step on two episodes of `context` tokens."""

    def train() -> None:
        with _learner(folder, config) as (learner, settings):
            keep = min(config.sampling.top_k, learner.policy.limits().vocab_size)
            episodes = [made_up_episode((first + np.arange(context + 1)) % keep, keep) for first in range(2)]
            learner.forward_backward(RankBatch(episodes, [1.0, -1.0], context, learning=True), settings)
            learner.update(settings)

    gc.collect()
    if config.model.device == "cuda":
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        train()
        return torch.cuda.max_memory_allocated() - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # The profiler would log its start and stop.
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        train()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    return int(max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))))


def _config(device: str, settings: Sequence[str]) -> Config:
    return load_config(None, [f"model.device={device}", "trainer.micro_batch_tokens=64", *settings])


@contextmanager
def _learner(folder: Path, config: Config) -> Iterator[tuple[Learner, StepSettings]]:
    with join_ranks(config) as ranks:
        policy = ShardedPolicy(folder, ranks, config)
        policy.load_folder(folder)
        learner = Learner(policy, config=config.trainer)
        learner.round_masters()
        policy.prepare()
        yield learner, step_settings(config, config.steps, choose_compute_dtype(config.model, ranks.device))


def _batch(episodes: list[Episode]) -> RankBatch:
    return RankBatch(episodes, _ADVANTAGES, sum(len(each.keep_sets.sizes) for each in episodes), learning=True)


def _published(learner: Learner) -> Weights:
    return learner.policy.export(Weights.zeros(learner.policy.specs))


def _count_differing(first: Weights, second: Weights) -> int:
    return sum(int((bits != second.bits[name]).sum()) for name, bits in first.bits.items())


def _stock_log_probs(stock: transformers.PreTrainedModel, episode: Episode) -> Tensor:
    [segment] = episode.trajectory.segments
    tokens = torch.tensor(segment.token_ids)
    places = torch.tensor(segment.loss_mask).nonzero()[:, 0]
    logits: Tensor = stock(input_ids=tokens[None, :-1], use_cache=False).logits[0, places - 1]
    kept = logits.gather(1, torch.tensor(episode.keep_sets.ids).view(-1, KEPT))
    return logits.gather(1, tokens[places, None])[:, 0] - kept.logsumexp(-1)


def _gradient(model: torch.nn.Module) -> Tensor:
    return torch.cat([local(each.grad).flatten() for each in model.parameters() if each.grad is not None])


def _relative_error(ours: Tensor, expected: Tensor) -> float:
    return ((ours.cpu().double() - expected).abs().max() / expected.abs().max()).item()
