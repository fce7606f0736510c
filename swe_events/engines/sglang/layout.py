"""Maps published tensors (those in the model's Hugging Face files) to the parameters that one rank of SGLang holds.

SGLang fuses q, k and v, gate and up, and a layer's experts, and splits them over its tensor-parallel ranks.
`audit.py` hashes the published tensors in this layout and compares them with the engine's own checksums, so a wrong
rule is found at an engine's first load, before any in-place weight update relies on it.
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
    """A rectangle of a published tensor, viewed as a matrix as wide as its last dimension. A vector is one column."""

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
        """Part number `part` of the block, when its rows are split evenly into `parts`."""
        return self._replace(rows=_part(self.rows, part, parts))

    def column_part(self, part: int, parts: int) -> "Block":
        """Part number `part` of the block, when its columns are split evenly into `parts`."""
        return self._replace(columns=_part(self.columns, part, parts))


class Parameter(NamedTuple):
    """The contents of one SGLang parameter on one rank: its blocks concatenated, then `padding` zeros."""

    blocks: list[Block]
    padding: int = 0


@dataclass(frozen=True)
class RankLayout:
    """SGLang's fusing and sharding rules, for one tensor-parallel rank out of `ranks`."""

    published: Mapping[str, TensorSpec]
    key_value_heads: int
    rank: int = 0
    ranks: int = 1
    expert_groups: int = 1
    """The expert-parallel size: the number of groups of ranks that the experts are divided among."""

    def parameter(self, name: str) -> Parameter | None:
        """What this rank holds of the SGLang parameter `name`. None if no published tensor maps to that name."""
        try:
            if name.endswith(("embed_tokens.weight", "lm_head.weight")):
                return self._vocabulary(self._block(name, "model.embed_tokens.weight"))
            return Parameter(self._blocks(name))
        except KeyError:
            return None

    def _block(self, *names: str) -> Block:
        """A block that covers the first of `names` found in `published`. Raises `KeyError` if none is found."""
        found = next((name for name in names if name in self.published), names[0])
        return Block.whole(self.published[found])

    def _blocks(self, name: str) -> list[Block]:
        """Apply SGLang's rules: list, in order, the blocks of published tensors that form this rank's parameter.

        A tensor that keeps its name is split over the ranks by columns or by rows, or is held whole. A fused parameter
        (experts, `qkv_proj`, `gate_up_proj`) joins this rank's part of each tensor that went into it.
        """
        if name in self.published:
            block = self._block(name)
            if _SPLIT_BY_COLUMNS.search(name):
                return [block.column_part(self.rank, self.ranks)]
            return [block.row_part(self.rank, self.ranks) if _SPLIT_BY_ROWS.search(name) else block]
        if name.endswith((".experts.w13_weight", ".experts.w2_weight")):
            return self._experts(name.rpartition(".experts.")[0], is_output=name.endswith("w2_weight"))
        if ".qkv_proj." in name:
            query, *key_value = (self._block(name.replace("qkv_proj", f"{letter}_proj")) for letter in "qkv")
            # With more ranks than key-value heads, adjacent ranks hold copies of the same head.
            parts = min(self.ranks, self.key_value_heads)
            shared = [block.row_part(self.rank * parts // self.ranks, parts) for block in key_value]
            return [query.row_part(self.rank, self.ranks), *shared]
        if ".gate_up_proj." in name:
            halves = (self._block(name.replace("gate_up", projection)) for projection in ("gate", "up"))
            return [half.row_part(self.rank, self.ranks) for half in halves]
        fused = "fused_qkv_a_proj_with_mqa"
        if fused in name:  # Multi-head latent attention: every rank holds both projections whole.
            return [self._block(name.replace(fused, projection)) for projection in ("q_a_proj", "kv_a_proj_with_mqa")]
        # SGLang calls an MoE router `gate`, where Granite's files call it `router.layer`.
        return [self._block(name.replace(".gate.weight", ".router.layer.weight"))]

    def _vocabulary(self, table: Block) -> Parameter:
        """This rank's rows of the embedding or LM head, which SGLang pads to a multiple of 64 rows before splitting."""
        padded_rows = -(-len(table.rows) // _VOCABULARY_MULTIPLE) * _VOCABULARY_MULTIPLE
        rows = padded_rows // self.ranks
        own = table._replace(rows=table.rows[self.rank * rows : (self.rank + 1) * rows])
        return Parameter([own], (rows - len(own.rows)) * len(own.columns))

    def _experts(self, prefix: str, *, is_output: bool) -> list[Block]:
        """This rank's blocks of a layer's experts: the down projections if `is_output`, or else gate and up."""
        experts = self._expert_matrices(prefix)
        parts = self.ranks // self.expert_groups
        group, part = divmod(self.rank, parts)
        own = [experts[number] for number in _part(range(len(experts)), group, self.expert_groups)]
        if is_output:
            return [down.column_part(part, parts) for *_, down in own]
        return [half.row_part(part, parts) for *halves, _ in own for half in halves]

    def _expert_matrices(self, prefix: str) -> list[list[Block]]:
        """Each expert's gate, up and down projections."""
        if f"{prefix}.input_linear.weight" in self.published:  # Granite stacks all experts in two tensors.
            inputs = self._block(f"{prefix}.input_linear.weight")
            outputs = self._block(f"{prefix}.output_linear.weight")
            count = inputs.source.shape[0]
            return [
                [
                    inputs.row_part(2 * number, 2 * count),
                    inputs.row_part(2 * number + 1, 2 * count),
                    outputs.row_part(number, count),
                ]
                for number in range(count)
            ]
        is_numbered = f"{prefix}.experts.0.w1.weight" in self.published
        names = ("w1", "w3", "w2") if is_numbered else ("gate_proj", "up_proj", "down_proj")
        count = self.published[f"{prefix}.gate.weight"].shape[0]
        return [[self._block(f"{prefix}.experts.{number}.{name}.weight") for name in names] for number in range(count)]


def _part(whole: range, part: int, parts: int) -> range:
    """Part number `part` of the range, when it is split evenly into `parts`."""
    return whole[part * len(whole) // parts : (part + 1) * len(whole) // parts]
