"""Dividing a batch among ranks, and ordering their passes."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from swe_events.rl.objective import minus_mean
from swe_events.trainer.metrics import EpisodeSummary, StepStats, step_metrics
from swe_events.trainer.packing import pack, token_tree
from swe_events.trainer.partition import GroupWork, balance, decode_episodes, encode_episodes, measure_groups, select
from swe_events.trainer.pass_order import ChunkNeeds, order_passes
from swe_events.trainer.work import WorkModel
from tests.builders import STEP_SETTINGS, group_events
from tests.harness import join
from tests.long_episodes import linear_context, make_episode, random_batch, words

WORK = WorkModel(per_token=1, per_pair=1 / 128)
"""Attention is about four fifths of it, as for Qwen3-30B-A3B at 64 times these lengths."""


def work(episodes):
    return WORK.of_tree(token_tree(episodes))


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("alike_in_a_group", [False, True])
def test_slowest_of_four_ranks_has_at_most_five_percent_more_work_than_the_mean(seed, alike_in_a_group):
    rng = np.random.default_rng(seed)
    batch = []
    for group in range(8):
        prompt = words(rng, 128)
        lengths = rng.integers(512, 2048, 1 if alike_in_a_group else 8)
        for index, length in enumerate(np.resize(lengths, 8)):
            batch.append(make_episode(group, index, [linear_context(rng, prompt, length)], reward=index))
    groups = measure_groups(dict(enumerate(batch)), WORK, token_tree)
    owners = balance(groups, 4)
    assert sorted(owners) == list(range(64)) and owners == balance(groups[::-1], 4)
    loads = [work([batch[index] for index in owners if owners[index] == rank]) for rank in range(4)]
    assert max(loads) <= 1.05 * np.mean(loads)
    assert sum(loads) <= 1.02 * work(batch)


def test_parts_hold_each_episode_once_with_its_advantage_and_survive_the_wire():
    batch = join([event for group in range(5) for event in group_events(group, (1, 0), experts=[[[1, 2]]] * 3)])
    advantages = select(
        [EpisodeSummary.of(each) for each in batch], minus_mean, None, STEP_SETTINGS.objective, score_all=False
    ).advantages
    owners = balance([GroupWork(0, {n: 1, n + 1: 1}, 0, 0) for n in range(0, 10, 2)], 3)
    parts = [decode_episodes(encode_episodes({n: batch[n] for n in owners if owners[n] == rank})) for rank in range(3)]
    assert sorted(map(len, parts)) == [3, 3, 4]
    received = {each.trajectory.id: (each.trajectory, advantages[n]) for part in parts for n, each in part.items()}
    assert received == {each.trajectory.id: (each.trajectory, each.trajectory.reward - 0.5) for each in batch}


@given(st.integers(0, 1000), st.integers(0, 1000))
def test_prefix_hashes_of_two_trees_count_the_tokens_of_their_union(first, second):
    batches = [random_batch(first), random_batch(second)]
    hashes = np.concatenate([token_tree(batch).prefix_hashes() for batch in batches])
    assert len(np.unique(hashes)) == len(token_tree(batches[0] + batches[1]))


@given(st.integers(0, 1000))
def test_metrics_from_summaries_are_those_of_all_tokens(seed):
    batch = random_batch(seed)
    metrics = step_metrics([EpisodeSummary.of(each) for each in batch], STEP_SETTINGS, {0: 0}, StepStats(), 0, 0)
    sizes = np.concatenate([each.keep_sets.sizes for each in batch])
    log_probs = [value for each in batch for segment in each.trajectory.segments for value in segment.log_probs]
    assert (metrics.sampled_tokens, metrics.max_keep_set) == (len(sizes), sizes.max())
    assert (metrics.mean_keep_set, metrics.median_keep_set) == (sizes.mean(), np.median(sizes))
    assert metrics.entropy == pytest.approx(-np.mean(log_probs))


@given(st.lists(st.integers(0, 1000), min_size=1, max_size=4), st.integers(1, 50))
def test_order_runs_each_pass_once_after_those_it_needs_and_within_the_memory_of_one_rank(seeds, max_tokens):
    batches = [random_batch(seed) if seed % 7 else [] for seed in seeds]
    trees = [pack(batch, [1] * len(batch), max_tokens, lambda positions: 1 + positions / 8).tree for batch in batches]
    needs = [[ChunkNeeds(chunk.size, chunk.last_reader) for chunk in tree.chunks] for tree in trees]
    most_alone = max(peak_tokens(tree.chunks, order_passes([own]), 0) for tree, own in zip(trees, needs, strict=True))
    for rank, tree in enumerate(trees):
        assert all(0 < chunk.size <= max_tokens for chunk in tree.chunks)
        assert peak_tokens(tree.chunks, order_passes(needs), rank) <= most_alone
    assert all(None not in each.chunks for each in order_passes(needs[:1] * 3))


def peak_tokens(chunks, order, rank):
    """Follow a rank through the order, checking that every pass can run."""
    held, done, fillers, peak = set(), [], 0, 0
    for is_forward, numbers in order:
        number = numbers[rank]
        if number is None:
            fillers += 1 if is_forward else -1
            assert fillers >= 0
        elif is_forward:
            held.add(number)
            assert {block.source for block in chunks[number].blocks()} <= held
            peak = max(peak, sum(chunks[each].size for each in held))
        else:
            held.remove(number)
            done.append(number)
            assert all(each.number in done for each in chunks for block in each.blocks() if block.source == number)
    assert sorted(done) == list(range(len(chunks)))
    return peak


def test_rank_with_short_contexts_keeps_up_with_one_that_has_long_ones():
    def contexts(count, length):
        return [ChunkNeeds(10, number // length * length + length - 1) for number in range(count * length)]

    assert len(order_passes([contexts(2, 12), contexts(8, 3)])) == 2 * 24
