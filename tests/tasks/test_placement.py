import random
from collections import Counter, deque

from swe_events.tasks.placement import partition_for


def placed(images, partitions=16, window=64):
    """Each task's partition, while `window` groups are open at a time."""
    open_groups = deque(maxlen=window - 1)
    for image in images:
        open_groups.append(partition_for(image, partitions, open_groups))
        assert max(Counter(open_groups).values()) <= 1.25 * window / partitions
        yield image, open_groups[-1]


def test_most_tasks_go_where_their_image_already_is():
    images = random.Random(0).choices([f"image-{number}" for number in range(200)], k=4000)
    in_turn = {(image, number % 16) for number, image in enumerate(images)}
    assert len(set(placed(images))) < len(in_turn) / 3


def test_tasks_that_share_one_image_are_still_spread():
    assert len(set(placed(["image"] * 500))) >= 13
