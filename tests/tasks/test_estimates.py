import itertools
import random
import statistics

import pytest

from swe_events.rl.estimates import mean_difference, mean_rate, paired_p_value, pass_at_k


@pytest.mark.parametrize(("passed", "k"), [(0, 2), (1, 1), (2, 3), (3, 4), (6, 6)])
def test_pass_at_k_is_the_share_of_subsets_that_hold_a_pass(passed, k):
    subsets = itertools.combinations([n < passed for n in range(6)], k)
    assert pass_at_k(6, passed, k) == pytest.approx(statistics.fmean(map(any, subsets)))


@pytest.mark.parametrize(("tasks", "gain"), [(10, 0.02), (40, 0.2)])
def test_intervals_cover_the_truth_and_pairing_narrows_them(tasks, gain):
    rng, covered, widths = random.Random(0), [0, 0], [0, 0]
    for _ in range(300):
        chances = [rng.choice([0, 0.4, 0.8]) for _ in range(tasks)]
        old, new = ([sum(rng.random() < p + g for _ in range(8)) / 8 for p in chances] for g in (0, gain))
        estimates = mean_rate(old), mean_difference([b - a for a, b in zip(old, new, strict=True)])
        for place, (estimate, truth) in enumerate(zip(estimates, (0.4, gain), strict=True)):
            covered[place] += estimate.low <= truth <= estimate.high
            widths[place] += estimate.high - estimate.low
    assert min(covered) >= 0.94 * 300 and widths[1] < widths[0]


def test_paired_test_seldom_finds_a_difference_that_is_not_there_and_agrees_with_its_interval():
    rng, found = random.Random(0), 0
    for _ in range(400):
        rates = [rng.random() for _ in range(30)]
        differences = [sum((rng.random() < rate) - (rng.random() < rate) for _ in range(4)) / 4 for rate in rates]
        interval, is_found = mean_difference(differences), paired_p_value(differences) < 0.05
        assert is_found == (interval.low > 0 or interval.high < 0)
        found += is_found
    assert found <= 20 and paired_p_value([0.25, 0.5, 0] * 10) < 0.001
