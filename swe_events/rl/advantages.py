"""How much better each episode did than the others of its group."""

import statistics
from collections import defaultdict
from collections.abc import Sequence


def group_advantages(rewards: Sequence[float], groups: Sequence[int]) -> list[float]:
    """Each reward minus its group's mean. Groups may be interleaved and of any size."""
    by_group = defaultdict(list)
    for reward, group in zip(rewards, groups, strict=True):
        by_group[group].append(reward)
    # This mean is exact, so equal rewards give exactly zero. Adam would blow a rounding error up to a full step.
    means = {group: statistics.mean(members) for group, members in by_group.items()}
    return [reward - means[group] for reward, group in zip(rewards, groups, strict=True)]
