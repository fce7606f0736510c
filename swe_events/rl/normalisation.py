"""How a batch's advantages are scaled, and how its token losses are averaged.

Both are worked out for the whole batch before it is divided, so ranks and micro-batches cannot change them. Each list
has one entry for each episode.
"""

import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence

from swe_events.events.training import ObjectiveSettings

_STD_FLOOR = 1e-4
"""Added to a standard deviation before dividing by it, as TRL does."""


def scaled_advantages(advantages: Sequence[float], groups: Sequence[int], settings: ObjectiveSettings) -> list[float]:
    """Divide the advantages by their sample standard deviation in the group or the batch, or by nothing."""
    if settings.advantage_scale == "none":
        return list(advantages)
    scopes = groups if settings.advantage_scale == "group" else [0] * len(groups)
    by_scope = defaultdict(list)
    for index in _counted_episodes(advantages, groups, settings):
        by_scope[scopes[index]].append(advantages[index])
    stds = {scope: statistics.stdev(values) + _STD_FLOOR for scope, values in by_scope.items() if len(values) > 1}
    return [advantage / stds.get(scope, 1) for advantage, scope in zip(advantages, scopes, strict=True)]


def loss_weights(
    advantages: Sequence[float], groups: Sequence[int], lengths: Sequence[int], settings: ObjectiveSettings
) -> list[float]:
    """What each episode's token losses are multiplied by, so that their mean over the batch is `settings.loss_mean`.

    `lengths` are the numbers of sampled tokens.
    """
    counted = _counted_episodes(advantages, groups, settings)
    group_tokens = Counter[int]()
    for index in counted:
        group_tokens[groups[index]] += lengths[index]
    match settings.loss_mean:
        case "token":
            divisors = [group_tokens.total()] * len(lengths)
        case "episode":
            divisors = [len(counted) * length for length in lengths]
        case "prompt":
            divisors = [len(group_tokens) * group_tokens[group] for group in groups]
        case "constant":
            divisors = [len(counted) * settings.constant_length] * len(lengths)
    batch_tokens = sum(lengths)
    return [batch_tokens / divisor if divisor else 0 for divisor in divisors]


def _counted_episodes(advantages: Sequence[float], groups: Sequence[int], settings: ObjectiveSettings) -> list[int]:
    """The indices of the episodes that means are taken over. ScaleRL leaves out the groups that have no gradient."""
    with_signal = {group for group, advantage in zip(groups, advantages, strict=True) if advantage}
    return [index for index, group in enumerate(groups) if settings.counts_equal_groups or group in with_signal]
