"""Where one rank of SGLang keeps each published element.

SGLang fuses q, k and v, gate and up, and a layer's experts, and splits them over its tensor-parallel ranks. An audit
hashes the host copy through this layout, so a wrong rule is found at an engine's first load, before any patch uses it.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from swe_events.weights.tensors import TensorSpec

_VOCABULARY_MULTIPLE = 64
_SPLIT_BY_ROWS = re.compile(r"\.(q_proj|q_b_proj|kv_b_proj)\.(weight|bias)$")
_SPLIT_BY_COLUMNS = re.compile(r"\.(o_proj|down_proj)\.weight$")


class Block(NamedTuple):
    """A rectangle of a published tensor, seen as a matrix of its last dimension's rows. A vector is one column."""

    source: TensorSpec
    rows: range
    columns: range

    @classmethod
    def whole(cls, source: TensorSpec) -> "Block":
        width = source.shape[-1] if len(source.shape) > 1 else 1
        return cls(source, range(math.prod(source.shape) // width), range(width))

    @property
    def size(self) -> int:
        return len(self.rows) * len(self.columns)

    @property
    def source_width(self) -> int:
        return len(Block.whole(self.source).columns)

    def row_part(self, part: int, parts: int) -> "Block":
        return self._replace(rows=_part(self.rows, part, parts))

    def column_part(self, part: int, parts: int) -> "Block":
        return self._replace(columns=_part(self.columns, part, parts))


class Parameter(NamedTuple):
    """Blocks end to end, then zeros."""

    blocks: list[Block]
    padding: int = 0


@dataclass(frozen=True)
class RankLayout:
    published: Mapping[str, TensorSpec]
    key_value_heads: int
    rank: int = 0
    ranks: int = 1
    expert_groups: int = 1
    """With expert parallelism, groups of ranks that each hold some of the experts."""

    def parameter(self, name: str) -> Parameter | None:
        """None for one that does not come from published weights, such as a rotary cache."""
        try:
            if name.endswith(("embed_tokens.weight", "lm_head.weight")):
                return self._vocabulary(self._block(name, "model.embed_tokens.weight"))
            return Parameter(self._blocks(name))
        except KeyError:
            return None

    def _block(self, *names: str) -> Block:
        return Block.whole(self.published[next((name for name in names if name in self.published), names[0])])

    def _blocks(self, name: str) -> list[Block]:
        if name in self.published:
            block = self._block(name)
            if _SPLIT_BY_COLUMNS.search(name):
                return [block.column_part(self.rank, self.ranks)]
            return [block.row_part(self.rank, self.ranks) if _SPLIT_BY_ROWS.search(name) else block]
        if name.endswith((".experts.w13_weight", ".experts.w2_weight")):
            return self._experts(name.rpartition(".experts.")[0], is_output=name.endswith("w2_weight"))
        if ".qkv_proj." in name:
            query, *pair = (self._block(name.replace("qkv_proj", f"{each}_proj")) for each in "qkv")
            parts = min(self.ranks, self.key_value_heads)  # With more ranks than heads, neighbours share one.
            shared = [each.row_part(self.rank * parts // self.ranks, parts) for each in pair]
            return [query.row_part(self.rank, self.ranks), *shared]
        if ".gate_up_proj." in name:
            halves = (self._block(name.replace("gate_up", each)) for each in ("gate", "up"))
            return [half.row_part(self.rank, self.ranks) for half in halves]
        if (fused := "fused_qkv_a_proj_with_mqa") in name:
            return [self._block(name.replace(fused, each)) for each in ("q_a_proj", "kv_a_proj_with_mqa")]
        return [self._block(name.replace(".gate.weight", ".router.layer.weight"))]

    def _vocabulary(self, table: Block) -> Parameter:
        rows = -(-len(table.rows) // _VOCABULARY_MULTIPLE) * _VOCABULARY_MULTIPLE // self.ranks
        own = table._replace(rows=table.rows[self.rank * rows : (self.rank + 1) * rows])
        return Parameter([own], (rows - len(own.rows)) * len(own.columns))

    def _experts(self, prefix: str, *, is_output: bool) -> list[Block]:
        experts, parts = self._expert_matrices(prefix), self.ranks // self.expert_groups
        group, part = divmod(self.rank, parts)
        own = [experts[number] for number in _part(range(len(experts)), group, self.expert_groups)]
        if is_output:
            return [down.column_part(part, parts) for *_, down in own]
        return [half.row_part(part, parts) for *halves, _ in own for half in halves]

    def _expert_matrices(self, prefix: str) -> list[list[Block]]:
        """Each expert's gate, up and down."""
        if f"{prefix}.input_linear.weight" in self.published:  # Granite's files have them stacked.
            inputs, outputs = (self._block(f"{prefix}.{each}_linear.weight") for each in ("input", "output"))
            count = inputs.source.shape[0]
            return [
                [*(inputs.row_part(2 * number + half, 2 * count) for half in (0, 1)), outputs.row_part(number, count)]
                for number in range(count)
            ]
        names = (("gate_proj", "w1"), ("up_proj", "w3"), ("down_proj", "w2"))
        return [
            [self._block(*(f"{prefix}.experts.{number}.{each}.weight" for each in either)) for either in names]
            for number in range(self.published[f"{prefix}.gate.weight"].shape[0])
        ]


def _part(whole: range, part: int, parts: int) -> range:
    return whole[part * len(whole) // parts : (part + 1) * len(whole) // parts]
