"""The trainer's own step on fake tensors, as the first of any number of ranks. It needs only a model's config.json."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from swe_events.config import Config
from swe_events.errors import RunError, one_line
from swe_events.events import KeepSets, Segment, VersionSpan
from swe_events.models.building import empty_model, loading
from swe_events.models.experts import expert_shape
from swe_events.models.policy import choice_of, choose_for
from swe_events.models.precision import choose_compute_dtype
from swe_events.models.slices import saved_shapes
from swe_events.models.stored import DTYPE_NAMES
from swe_events.planning.fake_tensors import FakeRun
from swe_events.rl.schedule import step_settings
from swe_events.trainer.distributed import Ranks, arrange_ranks
from swe_events.trainer.episode import Episode
from swe_events.trainer.learner import Learner
from swe_events.trainer.partition import RankBatch
from swe_events.trainer.sharded_policy import ShardedPolicy
from swe_events.weights.tensors import TensorSpec

_CPU = torch.device("cpu")
_MAX_MICRO_BATCHES = 4
"""A context of more is extrapolated, as each further micro-batch keeps the same amount of memory."""
_SAMPLED_SHARE = 4
_WIDE_KEEP_SET_EVERY = 1024


class CannotPlan(RunError):
    """Raised if a step cannot run on fake tensors, as when the model's code branches on its values."""


class TrainerMemory(NamedTuple):
    """The bytes of one rank's tensors."""

    state: int
    """Weights, gradients and the optimiser."""
    peak: int


@dataclass(frozen=True)
class _FirstOfEquals(Ranks):
    """Rank 0 among ranks that do not exist. Each says what this one says, and none asks it for anything."""

    def gather(self, data: bytes) -> list[bytes]:
        return [data] * self.size

    def exchange(self, outgoing: Sequence[bytes]) -> list[bytes]:
        return [b""] * self.size


def trainer_memory(
    config: Config, folder: Path, size: int, context: int, *, on_gpu: bool, timeout_s: float
) -> TrainerMemory:
    """A step's memory on episodes of `context` tokens. It runs on a fake CPU, so `config` must set the precision."""
    with loading(folder):
        model = empty_model(folder, trust_remote_code=config.model.trust_remote_code)
    choose_for(model, _CPU)  # This needs real tensors, and is remembered.
    shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
    dtype = DTYPE_NAMES[getattr(torch, config.model.dtype)]
    named = saved_shapes(model) if config.model.quantization else shapes
    specs = [TensorSpec(name=name, dtype=dtype, shape=tuple(shape)) for name, shape in named.items()]
    settings = step_settings(config, 1, choose_compute_dtype(config.model, _CPU))
    keep = min(config.sampling.top_k, len(model.get_output_embeddings().weight))

    run = FakeRun(expert_shape(model.config.to_dict()), timeout_s)
    with _fake_ranks(config, size) as ranks, _blaming_fake_tensors(), run.active():
        policy = ShardedPolicy(folder, ranks, config, specs)
        with run.on_host() if on_gpu and config.trainer.offload_optimizer else nullcontext():
            learner = Learner(policy, config=config.trainer)
        learner.round_masters = lambda: None  # type: ignore[method-assign]  # It is slow, and works in small pieces.
        if config.trainer.kl_weight:
            frozen = partial(ShardedPolicy, folder, ranks, config, specs, is_frozen=True)
            learner.reference = policy.without_adapters() if policy.adapters else frozen()
        for parameter in policy.trained_parameters().values():  # As an earlier episode of the batch leaves them.
            parameter.grad = torch.zeros_like(parameter)
        state = run.live
        for each in filter(None, (policy, learner.reference)):
            each.model.set_attn_implementation(choice_of(each.model).attention)

        def peak_at(tokens: int) -> int:
            batch = RankBatch([made_up_episode(np.arange(tokens + 1) % keep, keep)], [1.0], tokens, learning=True)
            return run.peak_of(partial(learner.forward_backward, batch, settings))

        micro = settings.micro_batch_tokens
        simulated = min(context, _MAX_MICRO_BATCHES * micro)
        peak = peak_at(simulated)
        if simulated < context:
            peak += (peak - peak_at(simulated - micro)) * (context - simulated) // micro
        return TrainerMemory(state, max(peak, run.peak_of(partial(learner.update, settings))))


def made_up_episode(tokens: np.ndarray, keep: int) -> Episode:
    """An episode of these tokens, which are all below `keep`. It has sampled every fourth, and the last.

    A few keep-sets have `keep` ids, and the rest two. The widest one sets the size of a micro-batch's logits.
    """
    is_sampled = np.arange(len(tokens))[::-1] % _SAMPLED_SHARE == 0
    is_sampled[0] = False
    sampled = tokens[is_sampled].tolist()
    kept = [
        [token, (token + 1) % keep] if number % _WIDE_KEEP_SET_EVERY else list(range(keep))
        for number, token in enumerate(sampled)
    ]
    log_probs = [-float(np.log(len(ids))) for ids in kept]
    versions = [VersionSpan(version=0, start=0, end=len(kept))]
    mask = is_sampled.astype(int).tolist()
    segment = Segment(token_ids=tokens.tolist(), loss_mask=mask, log_probs=log_probs, versions=versions)
    return Episode.of_segments([segment], KeepSets.from_lists(kept))


@contextmanager
def _blaming_fake_tensors() -> Iterator[None]:
    try:
        yield
    except RunError:
        raise
    except Exception as error:
        raise CannotPlan(f"this model's step cannot run on fake tensors ({one_line(error)})") from error


@contextmanager
def _fake_ranks(config: Config, size: int) -> Iterator[Ranks]:
    """Ranks whose collectives return at once."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    if size == 1 and not config.trainer.mixed_precision:
        yield Ranks(_CPU)
        return
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=size)
    try:
        ranks = arrange_ranks(config.trainer, _CPU)
        yield _FirstOfEquals(*(getattr(ranks, field.name) for field in fields(ranks)))
    finally:
        dist.destroy_process_group()
