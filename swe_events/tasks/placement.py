"""Choose the partition of the `tasks` topic for a task with an image, so that few workers have to fetch that image.

This is rendezvous hashing with bounded loads (https://arxiv.org/abs/1608.01350). Each image ranks the partitions in an
order of its own, and a task goes to the first that has not much more than its share of the work.
"""

import math
from collections import Counter
from collections.abc import Collection

import xxhash

_MOST_OVER_THE_MEAN = 1.25


def partition_for(image: str, partitions: int, open_groups: Collection[int]) -> int:
    """`open_groups` has the partition of each group that is released, and not yet trained or dropped."""
    loads = Counter(open_groups)
    most = math.ceil(_MOST_OVER_THE_MEAN * (len(open_groups) + 1) / partitions)
    ranked = sorted(range(partitions), key=lambda number: xxhash.xxh3_64_intdigest(image.encode(), seed=number))
    return next(number for number in ranked if loads[number] < most)
