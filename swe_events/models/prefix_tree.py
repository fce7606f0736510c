"""Prefix trees of token runs, and their division into chunks that the model computes one at a time. Imports no torch.

A tree holds each prefix that sequences share once. Its chunks come in depth-first order, so a chunk reads the keys and
values of earlier chunks only along one path from the root, and only that path has to stay in memory.
This is the walk of AReaL-DTA (https://arxiv.org/abs/2602.00482).
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from swe_events.events.routing import ExpertIds

Indices = NDArray[np.int64]
Floats = NDArray[np.float64]
Weights = Callable[[Floats], Floats]


class TokenSequence(NamedTuple):
    """Tokens to run the model on, and for a mixture of experts, the experts that the engine chose for them."""

    tokens: Indices
    experts: ExpertIds | None = None
    """[rows, layers, k]"""
    exact: Indices | None = None
    """The positions that must keep their own experts. The others may take those of a sequence with the same prefix."""
    rows: Indices | None = None
    """Each position's row in `experts`, which sequences may share. By default, the position itself."""

    def experts_at(self, positions: Indices | slice) -> ExpertIds:
        assert self.experts is not None
        return self.experts[positions if self.rows is None else self.rows[positions]]


@dataclass(eq=False)
class Branch:
    """The end of a sequence, from the first token that it does not share with a longer sequence."""

    sequence: int
    start: int
    stop: int
    """`start` and `stop` are positions in the sequence. The tokens before `start` belong to the ancestors."""
    parent: "Branch | None"
    children: dict[tuple[int, int], list["Branch"]] = field(default_factory=dict)
    """By their `start` and first token. Children that agree in both differ in that token's experts."""


class PrefixTree:
    """The sequences, with every shared prefix held once. It has at most one branch for each sequence.

    Branches start only at multiples of `alignment`, and repeat the shared tokens since the last one.
    """

    def __init__(self, sequences: Sequence[TokenSequence], alignment: int = 1) -> None:
        self.sequences = sequences
        self.alignment = alignment
        self.root = Branch(-1, 0, 0, None)
        self.branches: list[Branch] = []
        """Parents come before their children. The root, which has no tokens, is left out."""
        # Longest first, so that a conversation's whole context is one branch, and what was rewritten hangs off it.
        by_length = sorted(range(len(sequences)), key=lambda number: -len(sequences[number].tokens))
        self.last_branches = {number: self._insert(number) for number in by_length}
        """The branch that holds each sequence's last token."""

    def __len__(self) -> int:
        """The number of tokens, counting a shared prefix once."""
        return sum(branch.stop - branch.start for branch in self.branches)

    def attended_pairs(self) -> int:
        """How many pairs of a query and a key attention computes in each layer."""
        return sum((branch.stop - branch.start) * (branch.start + branch.stop + 1) // 2 for branch in self.branches)

    def prefix_hashes(self) -> NDArray[np.uint64]:
        """For each token, a hash of the prefix that ends with it. Equal prefixes have equal hashes in any tree."""
        depth = max((branch.stop for branch in self.branches), default=0)
        factors = np.random.PCG64(0).random_raw(depth)
        hashes = [np.zeros(0, np.uint64)]
        for branch in self.branches:
            tokens = self.sequences[branch.sequence].tokens[: branch.stop].astype(np.uint64)
            hashes.append(((tokens + 1) * factors[: branch.stop]).cumsum()[branch.start :].copy())
        return np.concatenate(hashes)

    def _insert(self, number: int) -> Branch:
        sequence = self.sequences[number]
        branch = self.root
        position = 0
        while position < len(sequence.tokens):
            candidates = branch.children.setdefault((position, int(sequence.tokens[position])), [])
            for child in candidates:
                shared = _shared_until(sequence, self.sequences[child.sequence], position)
                if shared < len(sequence.tokens):
                    shared -= shared % self.alignment
                if shared > position:
                    branch = child
                    position = shared
                    break
            else:
                self.branches.append(Branch(number, position, len(sequence.tokens), branch))
                candidates.append(self.branches[-1])
                return self.branches[-1]
        return branch


def _shared_until(sequence: TokenSequence, longer: TokenSequence, start: int) -> int:
    """The first position from `start` on at which `sequence` cannot use the computation of `longer`."""
    stop = len(sequence.tokens)
    different = np.flatnonzero(sequence.tokens[start:] != longer.tokens[start:stop])
    if len(different):
        stop = start + int(different[0])
    if sequence.experts is None or longer.experts is None or sequence.exact is None:
        return stop
    exact = sequence.exact[(start <= sequence.exact) & (sequence.exact < stop)]
    # Sorted, because kernels list the same experts in any order.
    is_rerouted = (np.sort(sequence.experts_at(exact)) != np.sort(longer.experts_at(exact))).any(axis=(1, 2))
    return int(exact[is_rerouted].min(initial=stop))


class TokenRun(NamedTuple):
    """Positions `start` to `stop` of a sequence, which are consecutive rows of one chunk."""

    sequence: int
    start: int
    stop: int
    chunk: int
    first_row: int

    @property
    def rows(self) -> slice:
        return slice(self.first_row, self.first_row + self.stop - self.start)


class Block(NamedTuple):
    """A rectangle of the attention matrix in which every query sees every key, so that it needs no mask."""

    rows: slice
    """The queries, as rows of the chunk that has this block."""
    source: int
    """The number of the chunk that holds the keys."""
    keys: slice
    is_causal: bool
    """Whether it is a run's attention to itself. Then a query sees only the keys up to its own."""


@dataclass
class TreeChunk:
    """The tokens of one forward pass: a part of a long branch, or whole subtrees."""

    number: int
    last_reader: int
    """The last chunk that attends to this one's keys. This one's backward pass comes after that one's."""
    size: int = 0
    runs: list[TokenRun] = field(default_factory=list)
    ancestor_blocks: list[Block] = field(default_factory=list)

    @property
    def parent(self) -> int | None:
        """For a chunk of one run, the chunk that holds the token before it."""
        return self.ancestor_blocks[-1].source if self.ancestor_blocks else None

    def blocks(self) -> list[Block]:
        """The blocks that cover the chunk's attention: first each run's to itself, then those to its ancestors."""
        return [Block(run.rows, self.number, run.rows, is_causal=True) for run in self.runs] + self.ancestor_blocks

    def positions(self) -> Indices:
        """Each row's position in its sequence."""
        return np.concatenate([np.arange(run.start, run.stop) for run in self.runs])


class ChunkedTree:
    """A prefix tree in chunks of at most `max_tokens` tokens, in depth-first order.

    `weights` says, for each position, how many tokens one there counts as (at least 1). Weights that rise with the
    cost of attention give chunks of equal arithmetic.
    """

    def __init__(self, tree: PrefixTree, max_tokens: int, weights: Weights = np.ones_like) -> None:
        self.chunks: list[TreeChunk] = []
        self._tree = tree
        self._runs: dict[Branch, list[TokenRun]] = {tree.root: []}
        self._last_blocks: dict[tuple[int, int, int], int] = {}
        """The index of the newest chunk's last block with these keys: their chunk, first row and end row."""
        self._fill(max_tokens, weights)

    def _fill(self, max_tokens: int, weights: Weights) -> None:
        """Divide the tree into chunks."""
        tree = self._tree
        depth = max((branch.stop for branch in tree.branches), default=0)
        weight_before = np.append(0, weights(np.arange(depth, dtype=float)).cumsum())
        subtree_weights = _subtree_weights(tree, weight_before)
        room = 0
        for branch in _depth_first(tree):
            if subtree_weights[branch] > max_tokens:
                # These chunks stay in memory while the branch's children are computed, so nothing else goes in them.
                for start, stop in _parts(branch, weight_before, max_tokens):
                    self._start_chunk()
                    self._add_run(branch, start, stop)
                room = 0
                continue
            if subtree_weights[branch] > room:
                self._start_chunk()
                room = max_tokens
            self._add_run(branch, branch.start, branch.stop)
            room -= weight_before[branch.stop] - weight_before[branch.start]

    def tokens(self, chunk: TreeChunk) -> Indices:
        """Each row's token."""
        return np.concatenate([self._tree.sequences[run.sequence].tokens[run.start : run.stop] for run in chunk.runs])

    def experts(self, chunk: TreeChunk) -> NDArray[np.int16] | None:
        """Each row's experts, [rows, layers, k]. None for a dense model."""
        parts = []
        for run in chunk.runs:
            sequence = self._tree.sequences[run.sequence]
            if sequence.experts is None:
                return None
            parts.append(sequence.experts_at(slice(run.start, run.stop)).astype(np.int16))
        return np.concatenate(parts)

    def locate(self, sequence: int, positions: Indices) -> tuple[Indices, Indices]:
        """The chunk and the row that compute each of these positions of a sequence."""
        runs = self._path(self._tree.last_branches[sequence], len(self._tree.sequences[sequence].tokens))
        starts, chunks, first_rows = np.array([(run.start, run.chunk, run.first_row) for run in runs]).T
        found = np.searchsorted(starts, positions, side="right") - 1
        return chunks[found], first_rows[found] + positions - starts[found]

    def _start_chunk(self) -> None:
        self.chunks.append(TreeChunk(number=len(self.chunks), last_reader=len(self.chunks)))
        self._last_blocks = {}

    def _add_run(self, branch: Branch, start: int, stop: int) -> None:
        """Put these positions of a branch in the newest chunk, with the blocks by which they attend."""
        chunk = self.chunks[-1]
        run = TokenRun(branch.sequence, start, stop, chunk.number, chunk.size)
        for earlier in self._path(branch, start):
            self.chunks[earlier.chunk].last_reader = chunk.number
            self._add_block(chunk.ancestor_blocks, Block(run.rows, earlier.chunk, earlier.rows, is_causal=False))
        self._runs.setdefault(branch, []).append(run)
        chunk.runs.append(run)
        chunk.size = run.rows.stop

    def _add_block(self, blocks: list[Block], block: Block) -> None:
        """Add a block, or extend the one just above it that has the same keys, which saves a call of the kernel."""
        keys = (block.source, block.keys.start, block.keys.stop)
        above = self._last_blocks.get(keys)
        if above is not None and blocks[above].rows.stop == block.rows.start:
            blocks[above] = block._replace(rows=slice(blocks[above].rows.start, block.rows.stop))
        else:
            self._last_blocks[keys] = len(blocks)
            blocks.append(block)

    def _path(self, branch: Branch, stop: int) -> list[TokenRun]:
        """The runs that hold the positions before `stop` on the way from the root to this branch, in order."""
        path = []
        while branch.parent:
            for run in reversed(self._runs.get(branch, ())):
                if run.start < stop:
                    path.append(run._replace(stop=min(run.stop, stop)))
            stop = branch.start
            branch = branch.parent
        return path[::-1]


class ChunkedRuns(ChunkedTree):
    """A prefix tree in chunks of one run each, which starts where its parent ends, as a model's own cache needs.

    Chunks are cut at multiples of the tree's alignment, even if `max_tokens` is less.
    """

    def _fill(self, max_tokens: int, weights: Weights) -> None:
        size = max(self._tree.alignment, max_tokens - max_tokens % self._tree.alignment)
        for branch in _depth_first(self._tree):
            forks = sorted({branch.start, branch.stop, *(position for position, _ in branch.children)})
            for first, last in pairwise(forks):
                for start in range(first, last, size):
                    self._start_chunk()
                    self._add_run(branch, start, min(start + size, last))


def _subtree_weights(tree: PrefixTree, weight_before: Floats) -> dict[Branch | None, float]:
    """The weight of each branch with its descendants. `weight_before` is the weight of a path up to each position."""
    totals: dict[Branch | None, float] = dict.fromkeys([tree.root, *tree.branches], 0)
    for branch in reversed(tree.branches):
        totals[branch] += weight_before[branch.stop] - weight_before[branch.start]
        totals[branch.parent] += totals[branch]
    return totals


def _depth_first(tree: PrefixTree) -> Iterator[Branch]:
    """Each branch, followed by its subtrees from the deepest up, so that the branch's end can be freed first."""
    pending = [tree.root]
    while pending:
        branch = pending.pop()
        if branch is not tree.root:
            yield branch
        children = [child for children in branch.children.values() for child in children]
        pending += sorted(children, key=lambda child: (child.start, child.stop))


def _parts(branch: Branch, weight_before: Floats, max_weight: int) -> Iterator[tuple[int, int]]:
    """Split a branch's positions into ranges that weigh at most `max_weight`, and have at least one token."""
    start = branch.start
    while start < branch.stop:
        stop = int(weight_before.searchsorted(weight_before[start] + max_weight, side="right")) - 1
        stop = min(max(stop, start + 1), branch.stop)
        yield start, stop
        start = stop
