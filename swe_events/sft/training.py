"""The SFT loop. It reuses the RL `Learner`, since cross-entropy is the policy-gradient loss with every advantage 1."""

import itertools
import math
import random
import shutil
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import safetensors.torch
import xxhash
from huggingface_hub import save_torch_state_dict

from swe_events.config import Config
from swe_events.config.settings import TrainerConfig
from swe_events.errors import RunError
from swe_events.events import KeepSets, StepSettings
from swe_events.files import atomic_write
from swe_events.models.dtensors import local
from swe_events.models.hub import weight_files
from swe_events.models.precision import choose_compute_dtype
from swe_events.models.stored import as_tensor
from swe_events.rl.objective import Objective
from swe_events.rl.schedule import step_settings
from swe_events.sft.examples import Example
from swe_events.trainer.distributed import Ranks
from swe_events.trainer.episode import Episode
from swe_events.trainer.learner import Learner
from swe_events.trainer.sharded_policy import ShardedPolicy
from swe_events.weights.rank_weights import RankWeights
from swe_events.weights.tensors import Weights

_CHECKPOINT_EVERY_S = 300


class Checkpoints:
    """One rank's SFT checkpoints of weights and optimiser state, in a hidden folder beside the output.

    `fingerprint` is a hash of the job's inputs, so that only the same job resumes from them.
    """

    def __init__(self, output: Path, fingerprint: str, ranks: Ranks) -> None:
        self._root = output.absolute().with_name(f".{output.absolute().name}.checkpoints")
        self._folder = self._root / fingerprint / f"rank-{ranks.rank}-of-{ranks.size}"
        self._ranks = ranks

    def save(self, step: int, learner: Learner) -> None:
        """Save a checkpoint, and remove older ones once every rank has saved its own. All ranks call this together."""
        older = list(self._folder.glob("*.safetensors"))
        path = self._folder / f"{step}.safetensors"
        with atomic_write(path) as scratch:
            tensors = {name: local(tensor) for name, tensor in learner.state().items()}
            safetensors.torch.save_file(tensors, scratch)
        self._ranks.gather(b"")  # A barrier: after it, every rank has saved this step.
        for old_path in set(older) - {path}:
            old_path.unlink()

    def load(self, learner: Learner) -> int:
        """Restore the newest step that every rank has, and return it. 0 if there is none."""
        steps = [int(path.stem) for path in self._folder.glob("*.safetensors")]
        step = int(self._ranks.gather_numbers(max(steps, default=0)).min())
        if step:
            saved = safetensors.torch.load_file(self._folder / f"{step}.safetensors")
            for name, tensor in learner.state().items():
                local(tensor).copy_(saved[name])
        return step

    def remove(self) -> None:
        """Remove every checkpoint made for this output, including other ranks' and other jobs'."""
        shutil.rmtree(self._root, ignore_errors=True)


def fine_tune(
    examples: Sequence[Example],
    model: Path,
    output: Path,
    config: Config,
    ranks: Ranks,
    stop: threading.Event,
    say: Callable[[str], None],
) -> list[float] | None:
    """Train, write a model folder, and return each step's loss. All ranks call this, and only rank 0 has examples.

    If `stop` is set on any rank, saves a checkpoint and returns None. A later call with the same inputs resumes there.
    """
    ranks.use_device()
    one_epoch = math.ceil(len(examples) / config.sft.batch_size)
    steps = int(ranks.gather_numbers(config.sft.steps or one_epoch)[0, 0])
    fingerprint = ranks.gather(_fingerprint(examples, model, config).encode())[0].decode()
    checkpoints = Checkpoints(output, fingerprint, ranks)
    policy = ShardedPolicy(model, ranks, config)
    policy.load_folder(model)
    with_adamw = config.trainer.model_copy(update={"optimizer": "adamw"})
    learner = Learner(policy, Objective(advantage=lambda rewards: [1.0] * len(rewards)), with_adamw)
    done = checkpoints.load(learner)
    learner.round_masters()
    policy.prepare()
    say(f"Resuming after step {done}" if done else f"Training on {len(examples)} conversations for {steps} steps")

    dtype = ranks.gather(choose_compute_dtype(config.model, ranks.device).encode())[0].decode()
    batches = itertools.islice(_batches(examples, config.sft.batch_size, config.seed), done, None)
    losses = []
    saved_at = time.monotonic()
    for step in range(done + 1, steps + 1):
        settings = _step_settings(config, step, steps, dtype)
        if ranks.rank == 0:
            metrics, skipped = learner.step(next(batches), settings, {0: 0})
            if skipped or metrics.loss is None:
                raise RunError(f"SFT diverged at step {step}: {skipped}; lower sft.learning_rate")
            losses.append(metrics.loss)
            say(f"SFT step {step}/{steps}: loss {metrics.loss:.4f}")
        else:
            learner.join_step(settings)
        is_due = time.monotonic() - saved_at > _CHECKPOINT_EVERY_S
        must_stop, must_save = ranks.gather_numbers(stop.is_set(), is_due).max(axis=0).tolist()
        if step < steps and (must_stop or must_save):
            checkpoints.save(step, learner)
            saved_at = time.monotonic()
            if must_stop:
                return None
    _write_model(policy, output)
    checkpoints.remove()
    return losses


def _step_settings(config: Config, step: int, steps: int, compute_dtype: str) -> StepSettings:
    """Settings for plain cross-entropy: each token is scored over the whole vocabulary, with no importance weight."""
    trainer = TrainerConfig(
        learning_rate=config.sft.learning_rate,
        warmup_steps=math.ceil(steps / 10),
        schedule="linear",
        importance="off",
        replay_keep_sets=False,
        replay_routing=False,
        micro_batch_tokens=config.trainer.micro_batch_tokens,
    )
    return step_settings(config.model_copy(update={"trainer": trainer, "steps": steps}), step, compute_dtype)


def _batches(examples: Sequence[Example], size: int, seed: int) -> Iterator[list[Episode]]:
    """Batches without end, reshuffled for each epoch."""
    rng = random.Random(seed)
    shuffled = (example for _ in itertools.count() for example in rng.sample(examples, len(examples)))
    while True:
        yield [_as_episode(next(shuffled), group) for group in range(size)]


def _as_episode(example: Example, group: int) -> Episode:
    """Wrap an example as an episode in a group of its own.

    `Episode` needs a keep-set (the ids left by top-p and top-k) for each assistant token, so it gets placeholders.
    """
    keep_sets = KeepSets.from_lists([[0]] * sum(len(segment.log_probs) for segment in example))
    return Episode.of_segments(example, keep_sets, group)


def _fingerprint(examples: Sequence[Example], model: Path, config: Config) -> str:
    """A hash of the examples, model and settings, so that a checkpoint of another job is never resumed."""
    files = [(file.resolve(), file.stat().st_mtime_ns) for file in weight_files(model)]
    settings = [config.seed, config.sft, config.model.dtype, config.trainer.mixed_precision, config.trainer.lora_rank]
    digest = xxhash.xxh3_64(repr([files, settings]).encode())
    for segment in itertools.chain.from_iterable(examples):
        digest.update(np.array([segment.token_ids, segment.loss_mask]).tobytes())
    return digest.hexdigest()


def _write_model(policy: ShardedPolicy, output: Path) -> None:
    """Write the policy as a Hugging Face model folder. All ranks call this together, and rank 0 writes."""
    if policy.ranks.rank:
        policy.export(RankWeights(policy.specs, []))
    else:
        bits = policy.export(Weights.zeros(policy.specs)).bits
        tensors = {spec.name: as_tensor(bits[spec.name], spec.dtype).view(spec.shape) for spec in policy.specs}
        with atomic_write(output) as folder:
            folder.mkdir()
            save_torch_state_dict(tensors, folder)
            for name, content in policy.files.items():
                (folder / name).parent.mkdir(exist_ok=True)
                (folder / name).write_bytes(content)
    policy.ranks.gather(b"")  # A barrier: no rank may remove the checkpoints before the model is written.
