"""Sequences that share a prefix share its nodes, so each distinct prefix is computed once."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

ROOT = -1


class NewNodes(NamedTuple):
    tokens: list[int]
    positions: list[int]
    visible: NDArray[np.bool_]
    """[new nodes, all nodes]. A node sees itself and its ancestors."""


class PrefixTree:
    def __init__(self) -> None:
        self._nodes: dict[tuple[int, int, bytes | None], int] = {}
        self._untaken: list[tuple[int, int]] = []
        self._frontier: dict[int, NDArray[np.bool_]] = {ROOT: np.zeros(0, np.bool_)}

    def __len__(self) -> int:
        return len(self._nodes)

    def extend(self, parent: int, tokens: Sequence[int], routes: Sequence[bytes] = ()) -> list[int]:
        """The node of each token. `parent` is the root, or no older than the last `take_new`.

        Equal tokens that took different routes through the experts are computed apart.
        """
        path = []
        for token, route in zip_longest(tokens, routes):
            if (parent, token, route) not in self._nodes:
                self._untaken.append((parent, token))
            parent = self._nodes.setdefault((parent, token, route), len(self._nodes))
            path.append(parent)
        return path

    def count_new(self, tokens: Sequence[int], routes: Sequence[bytes] = ()) -> int:
        """How many nodes this sequence would add."""
        node = ROOT
        for shared, (token, route) in enumerate(zip_longest(tokens, routes)):
            if (node, token, route) not in self._nodes:
                return len(tokens) - shared
            node = self._nodes[node, token, route]
        return 0

    def take_new(self) -> NewNodes:
        """The nodes added since the last call, parents first."""
        first = len(self) - len(self._untaken)
        visible = np.zeros((len(self._untaken), len(self)), np.bool_)
        for row, (parent, _) in enumerate(self._untaken):
            inherited = visible[parent - first] if parent >= first else self._frontier[parent]
            visible[row, : len(inherited)] = inherited
            visible[row, first + row] = True
        new = NewNodes([token for _, token in self._untaken], (visible.sum(1) - 1).tolist(), visible)
        self._untaken, self._frontier = [], dict(enumerate(visible, first))
        return new
