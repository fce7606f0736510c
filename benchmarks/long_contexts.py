"""The trainer on long episodes: its time against stock `transformers`, its memory, and its balance over ranks."""

import argparse
import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from swe_events.events import ExpertChoices
from swe_events.models.prefix_tree import ChunkedTree, PrefixTree, TokenSequence
from swe_events.models.process import prepare_process
from swe_events.trainer.episode import Episode
from swe_events.trainer.packing import token_tree
from swe_events.trainer.partition import balance, mean_position_of, measure_groups
from swe_events.trainer.pass_order import ChunkNeeds, order_passes
from swe_events.trainer.work import WorkModel
from tests.builders import STEP_SETTINGS
from tests.learning import ALONE, load_learner
from tests.long_episodes import linear_context, make_episode, rewritten_contexts, stock_backward, words
from tests.tiny import make_model

SETTINGS = STEP_SETTINGS.model_copy(update={"micro_batch_tokens": 8192})
FLIPPED_SHARE = 0.05
LARGE_MODEL = WorkModel(per_token=2.7e9, per_pair=2 * 48 * 32 * 128)
"""Qwen3-30B-A3B."""


def timed(function, *arguments):
    """CPU seconds, which other work on the machine disturbs less than wall time, and the function's result."""
    started = time.process_time()
    result = function(*arguments)
    return time.process_time() - started, result


def linear_batch(length: int) -> list[Episode]:
    return [make_episode(0, 0, [linear_context(np.random.default_rng(0), [1, 2], length)])]


def learner_on(model: Path, recompute: bool):
    """A learner that gives every episode the advantage 1."""
    learner = load_learner(model, ALONE, f"trainer.activation_checkpointing={str(recompute).lower()}")
    learner.objective = type(learner.objective)(advantage=lambda rewards: [1.0] * len(rewards))
    return learner


def stock_on(model: Path, recompute: bool):
    stock = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).train()
    if recompute:
        stock.activation_checkpointing_enable()
    return stock


def print_linear(model: Path, lengths: list[int]) -> None:
    print("| Tokens | Recomputation | Ours | Stock | Ratio |\n|--:|---|--:|--:|--:|")
    for recompute in (False, True):
        learner = learner_on(model, recompute)
        stock = stock_on(model, recompute)
        for length in lengths:
            batch = linear_batch(length)
            pairs = [
                (timed(learner.step, batch, SETTINGS, {0: 0})[0], timed(stock_backward, stock, batch, [1])[0])
                for _ in range(max(1, 16384 // length))
            ]
            ours, theirs = np.min(pairs, axis=0)
            print(f"| {length:,} | {recompute} | {ours:.3g} s | {theirs:.3g} s | {ours / theirs:.2f} |", flush=True)


def peak_of_one_step(model: Path, length: int, recompute: bool, micro_batch: int) -> tuple[float, float, float]:
    """In a new process: the step's seconds, and the process's peak GB before and after it."""
    prepare_process(1)
    learner = learner_on(model, recompute)
    batch = linear_batch(length)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    seconds, _ = timed(learner.step, batch, SETTINGS.model_copy(update={"micro_batch_tokens": micro_batch}), {0: 0})
    return seconds, before, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def print_memory(model: Path, lengths: list[int], recompute: bool, micro_batch: int) -> None:
    print("| Tokens | Time | Peak memory | Of which the step |\n|--:|--:|--:|--:|")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for length in lengths:
            seconds, before, after = pool.submit(peak_of_one_step, model, length, recompute, micro_batch).result()
            print(f"| {length:,} | {seconds:.0f} s | {after:.2f} GB | {after - before:.2f} GB |", flush=True)


def with_flipped_experts(rng: np.random.Generator, episode: Episode) -> Episode:
    """Experts that follow from each token, except at a random share of the positions of each segment."""
    inputs = np.concatenate([segment.token_ids[:-1] for segment in episode.trajectory.segments])
    first = inputs[:, None] + np.arange(2) + (rng.random((len(inputs), 2)) < FLIPPED_SHARE)
    experts = (first[..., None] + np.array([0, 3])) % 8
    return Episode(episode.trajectory, episode.keep_sets, ExpertChoices(experts.astype(np.uint8)))


def print_trees(model: Path, episodes: int, scale: int) -> None:
    """A group of 50-turn episodes whose harness drops old reasoning. The lengths are real ones divided by `scale`."""
    rng = np.random.default_rng(0)
    prompt = words(rng, 8000 // scale)
    turn = [tokens // scale for tokens in (300, 100, 700)]
    plain = [make_episode(0, index, rewritten_contexts(rng, prompt, 50, *turn)) for index in range(episodes)]
    batch = [with_flipped_experts(rng, episode) for episode in plain]
    learner = learner_on(model, recompute=False)
    ours, (metrics, _) = min((timed(learner.step, batch, SETTINGS, {0: 0}) for _ in range(3)), key=lambda run: run[0])
    theirs, _ = timed(stock_backward, stock_on(model, recompute=False), batch, [1] * episodes)
    segments = [segment.token_ids[:-1] for episode in batch for segment in episode.trajectory.segments]
    apart = sum(learner.policy.work.of_tree(PrefixTree([TokenSequence(np.array(tokens))])) for tokens in segments)
    ideal = apart / learner.policy.work.of_tree(token_tree(batch))
    print(f"Tokens: {sum(map(len, segments)):,} in segments, {metrics.unique_tokens:,} unique, ", end="")
    print(f"{metrics.computed_tokens:,} computed. {ours:.3g} s against {theirs:.3g} s: {theirs / ours:.1f}x, ", end="")
    print(f"{theirs / ours / ideal:.0%} of the {ideal:.1f}x by which the arithmetic shrinks")


def print_balance(groups: int, ranks: int) -> None:
    """Groups of 8 episodes of 32k to 128k tokens. This counts arithmetic, and runs no model."""
    rng = np.random.default_rng(0)
    batch = []
    for group in range(groups):
        prompt = words(rng, 8192)
        for index, length in enumerate(rng.integers(32768, 131072, 8)):
            batch.append(make_episode(group, index, [linear_context(rng, prompt, length)], reward=index))
    works = measure_groups(dict(enumerate(batch)), LARGE_MODEL, token_tree)
    owners = balance(works, ranks)
    parts = [[each for index, each in enumerate(batch) if owners[index] == rank] for rank in range(ranks)]
    weights = partial(LARGE_MODEL.token_weights, usual_position=mean_position_of(works))
    chunks = [ChunkedTree(token_tree(part), 8192, weights).chunks for part in parts]
    costs = [[LARGE_MODEL.token_weights(chunk.positions(), 0).sum() for chunk in own] for own in chunks]
    loads = [sum(own) for own in costs]
    order = order_passes([[ChunkNeeds(chunk.size, chunk.last_reader) for chunk in own] for own in chunks])
    in_step = 0.0
    for is_forward, numbers in order:
        slowest = max(0 if number is None else own[number] for own, number in zip(costs, numbers, strict=True))
        in_step += slowest * (1 / 3 if is_forward else 2 / 3)
    print(f"The slowest of {ranks} ranks has {max(loads) / np.mean(loads):.3f} times the mean work. ", end="")
    print(f"Waiting for the slowest in every pass, they take {in_step / np.mean(loads):.2f} times the mean")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["linear", "memory", "trees", "balance"])
    parser.add_argument("--lengths", type=int, nargs="+", default=[2048, 8192, 32768])
    parser.add_argument("--recompute", action="store_true", help="for `memory`")
    parser.add_argument("--family", default="llama", help="for `linear` and `memory`")
    parser.add_argument("--micro-batch", type=int, default=SETTINGS.micro_batch_tokens, help="for `memory`")
    parser.add_argument("--episodes", type=int, default=2, help="for `trees`")
    parser.add_argument("--scale", type=int, default=8, help="for `trees`")
    parser.add_argument("--groups", type=int, default=8, help="for `balance`")
    given = parser.parse_args()
    prepare_process(1)
    with tempfile.TemporaryDirectory() as folder:
        family = "qwen3_moe" if given.part == "trees" else given.family
        tiny = make_model(Path(folder), warm_up_steps=0, family=family, max_position_embeddings=1 << 17)
        match given.part:
            case "linear":
                print_linear(tiny, given.lengths)
            case "memory":
                print_memory(tiny, given.lengths, given.recompute, given.micro_batch)
            case "trees":
                print_trees(tiny, given.episodes, given.scale)
            case "balance":
                print_balance(given.groups, 4)
