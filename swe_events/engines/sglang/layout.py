"""Maps published tensors (those in the model's Hugging Face files) to the parameters that one rank of SGLang holds.

SGLang renames tensors, fuses q, k and v, gate and up, and a layer's experts, and splits them over its tensor-parallel
ranks. `audit.py` hashes the published tensors in this layout and compares them with the engine's own checksums, so a
wrong rule is found at an engine's first load, before any in-place weight update relies on it.
"""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from swe_events.weights.tensors import TensorSpec

_VOCABULARY_MULTIPLE = 64

# Applied in order, these give a tensor the same name in the files and in SGLang.
_RENAMES = (
    (r"^((model|language_model|backbone)\.)+", ""),
    (r"^embeddings\.", "embed_tokens."),
    (r"\.(self_attn|moe)\.", "."),
    (r"\.router\.layer\.", ".gate."),
    (r"\.router\.per_expert_scale$", ".per_expert_scale"),
)
_TOWERS = re.compile(r"(visual|(vision|audio)_tower|embed_(vision|audio)|(mm|multi_modal)_projector)\.")
_SPLIT_BY_ROWS = re.compile(
    r"\.(q_proj|q_b_proj|kv_b_proj|up_proj|in_proj_qkvz|in_proj_ba)\.(weight\w*|bias)$"
    r"|\.(sinks|A_log|dt_bias|D|(mixer|mamba)\.norm\.weight)$"
)
_SPLIT_BY_COLUMNS = re.compile(r"\.(o_proj|out_proj|down_proj|output_linear)\.weight\w*$")

# The modules that each fused one joins: first those that are split over the ranks by rows, then those held whole.
_FUSED: dict[str, tuple[tuple[str, ...], tuple[str, ...]]] = {
    "gate_up_proj": (("gate_proj", "up_proj"), ()),
    "fused_qkv_a_proj_with_mqa": ((), ("q_a_proj", "kv_a_proj_with_mqa")),
    "wk_weights_proj": ((), ("wk", "weights_proj")),
    "in_proj_ba": (("in_proj_b", "in_proj_a"), ()),
    "fused_qkvbfg_a_proj": (("q_proj", "k_proj", "v_proj", "b_proj"), ("f_a_proj", "g_a_proj")),
    "fused_fg_b_proj": (("f_b_proj", "g_b_proj"), ()),
    "qkv_conv1d": (("q_conv1d", "k_conv1d", "v_conv1d"), ()),
}
# What the files may call the parts of each expert parameter: if they stack a layer's experts, and if they do not.
_EXPERT_NAMES: dict[str, tuple[tuple[str, ...], tuple[str, ...]]] = {
    "w13_weight": (("experts.gate_up_proj", "input_linear.weight"), ("gate_proj", "up_proj", "w1", "w3")),
    "w2_weight": (("experts.down_proj", "output_linear.weight"), ("down_proj", "w2")),
    "w13_weight_bias": (("experts.gate_up_proj_bias",), ()),
    "w2_weight_bias": (("experts.down_proj_bias",), ()),
}


def _short_name(name: str) -> str:
    """A tensor's name without the parts in which the published files and SGLang differ."""
    for pattern, replacement in _RENAMES:
        name = re.sub(pattern, replacement, name)
    return name


def is_in_tower(name: str) -> bool:
    """Whether an SGLang parameter belongs to a vision or audio encoder, which a request of token ids never reaches."""
    return _TOWERS.match(_short_name(name)) is not None


class Block(NamedTuple):
    """A rectangle of a published tensor, viewed as a matrix as wide as its last dimension. A vector is one column."""

    source: TensorSpec
    rows: range
    columns: range
    is_transposed: bool = False
    """Whether SGLang holds the rectangle column by column."""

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
        """Part number `part` of the block, when its rows are split evenly into `parts`. A global scale is not split."""
        return self if self.size == 1 else self._replace(rows=_part(self.rows, part, parts))

    def column_part(self, part: int, parts: int) -> "Block":
        """Part number `part` of the block, when its columns are split evenly into `parts`."""
        return self if self.size == 1 else self._replace(columns=_part(self.columns, part, parts))

    def sections(self, sizes: Sequence[int]) -> list["Block"]:
        """The block cut into consecutive sections, with these numbers of rows."""
        ends = accumulate(sizes)
        return [self._replace(rows=self.rows[end - size : end]) for size, end in zip(sizes, ends, strict=True)]


class Parameter(NamedTuple):
    """The contents of one SGLang parameter on one rank: its blocks concatenated, then `padding` zeros."""

    blocks: list[Block]
    padding: int = 0
    is_exact: bool = True
    """False if the parameter comes from these blocks but is no copy of them, so that it cannot be hashed or patched."""


class RankLayout:
    """SGLang's fusing and sharding rules, for one tensor-parallel rank out of `ranks`.

    `expert_groups` is the expert-parallel size: the number of groups of ranks that the experts are divided among.
    """

    def __init__(
        self,
        published: Iterable[TensorSpec],
        config: Mapping[str, Any],
        rank: int = 0,
        ranks: int = 1,
        expert_groups: int = 1,
    ) -> None:
        self._published = {_short_name(spec.name): spec for spec in published}
        self._config = config
        self._rank = rank
        self._ranks = ranks
        self._expert_groups = expert_groups

    def parameter(self, name: str) -> Parameter | None:
        """What this rank holds of the SGLang parameter `name`. None if no rule makes it of published tensors."""
        name = _short_name(name)
        try:
            if name in ("embed_tokens.weight", "lm_head.weight"):
                return self._vocabulary(name)
            if name.endswith(".A"):  # Mamba: -exp(A_log), whose last bits depend on the device.
                return Parameter([self._block(f"{name}_log")], is_exact=False)
            if ".qkv_proj." in name and name not in self._published:
                return self._attention(name)
            if ".experts.w" in name:
                return self._experts(*name.split(".experts."))
            return Parameter(self._unfused(name) if name in self._published else self._fused(name))
        except KeyError:
            return None

    def _block(self, name: str) -> Block:
        """The whole of a published tensor. Raises `KeyError` if there is none of this short name."""
        return Block.whole(self._published[name])

    def _own_rows(self, block: Block, heads: int | None = None) -> Block:
        """This rank's share of a block's rows. With more ranks than `heads`, adjacent ranks hold the same head."""
        parts = min(self._ranks, heads or self._ranks)
        return block.row_part(self._rank * parts // self._ranks, parts)

    def _unfused(self, name: str) -> list[Block]:
        """This rank's part of a tensor that keeps its name."""
        block = self._block(name)
        layer, module, _ = _split(name)
        if module in ("conv1d", "in_proj"):
            return self._recurrent_inputs(block, layer, has_gate=module == "in_proj")
        if module == "input_linear":  # Granite's shared expert has gate and up in one tensor.
            return [self._own_rows(block.row_part(half, 2)) for half in range(2)]
        if module in ("q_norm", "k_norm") and self._config.get("model_type") == "minimax_m2":
            return [self._own_rows(block, self._config["num_key_value_heads"] if module == "k_norm" else None)]
        if _SPLIT_BY_COLUMNS.search(name):
            return [block.column_part(self._rank, self._ranks)]
        return [self._own_rows(block) if _SPLIT_BY_ROWS.search(name) else block]

    def _fused(self, name: str) -> list[Block]:
        """This rank's part of each tensor that went into a fused parameter."""
        layer, module, kind = _split(name)
        if module == "in_proj_qkvz":
            inputs = self._recurrent_inputs(self._block(f"{layer}.in_proj_qkv.{kind}"), layer, has_gate=False)
            return [*inputs, self._own_rows(self._block(f"{layer}.in_proj_z.{kind}"))]
        split, whole = ([self._block(f"{layer}.{part}.{kind}") for part in parts] for parts in _FUSED[module])
        return [*map(self._own_rows, split), *whole]

    def _attention(self, name: str) -> Parameter:
        """This rank's heads of the query, key and value projections."""
        query, key, value = (name.replace("qkv_proj", f"{letter}_proj") for letter in "qkv")
        own_queries = self._own_rows(self._block(query))
        if key not in self._published:  # The layer reads an earlier one's KV, and SGLang leaves the other rows unset.
            return Parameter([own_queries], is_exact=False)
        heads = self._config.get("num_key_value_heads") or self._config.get("num_attention_heads")
        if value not in self._published:  # Gemma 4's global layers use their keys as values.
            value = key
            heads = self._config.get("num_global_key_value_heads") or heads
        return Parameter([own_queries, *(self._own_rows(self._block(each), heads) for each in (key, value))])

    def _recurrent_inputs(self, block: Block, layer: str, *, has_gate: bool) -> list[Block]:
        """This rank's heads in each section of a Mamba or gated delta-rule layer's convolution or input projection."""
        values = self._published[f"{layer}.out_proj.weight"].shape[-1]
        keys = (self._published[f"{layer}.conv1d.weight"].shape[0] - values) // 2
        if f"{layer}.D" not in self._published:
            return [self._own_rows(section) for section in block.sections([keys, keys, values])]
        # Mamba's sections are gate, x, B, C and time step. All of a group's heads share its B and C.
        groups = self._config.get("n_groups") or self._config.get("mamba_n_groups")
        sections = [(values, None), (keys, groups), (keys, groups)]
        if has_gate:
            sections = [(values, None), *sections, (self._published[f"{layer}.D"].shape[0], None)]
        sizes, heads = zip(*sections, strict=True)
        return list(map(self._own_rows, block.sections(sizes), heads))

    def _vocabulary(self, name: str) -> Parameter:
        """This rank's rows of the embedding or LM head, which SGLang pads to a multiple of 64 rows before splitting."""
        table = self._block(name if name in self._published else "embed_tokens.weight")
        if name == "embed_tokens.weight" and self._config.get("model_type", "").startswith(("gemma3", "gemma4")):
            return Parameter([table])  # These keep torch's own embedding, which is neither padded nor split.
        padded_rows = -(-len(table.rows) // _VOCABULARY_MULTIPLE) * _VOCABULARY_MULTIPLE
        rows = padded_rows // self._ranks
        own = table._replace(rows=table.rows[self._rank * rows : (self._rank + 1) * rows])
        return Parameter([own], (rows - len(own.rows)) * len(own.columns))

    def _experts(self, layer: str, parameter: str) -> Parameter:
        """This rank's share of a layer's experts: `w13_weight` (gate and up), `w2_weight` (down), or their biases."""
        parts = self._ranks // self._expert_groups
        group, part = divmod(self._rank, parts)
        # The codes and scales of quantised experts have a suffix, which the published names have too.
        parameter, suffix = re.sub(r"^(w\d+_weight(?:_bias)?)", r"\1 ", parameter).partition(" ")[::2]
        experts = self._expert_blocks(layer, parameter, suffix)
        own = [block for number in _part(range(len(experts)), group, self._expert_groups) for block in experts[number]]
        if parameter == "w2_weight_bias":  # The ranks' outputs are summed, so only the first of them adds it.
            no_rows = own[0]._replace(rows=range(0))
            return Parameter([no_rows], sum(block.size for block in own)) if part else Parameter(own)
        # Each expert's hidden units are split: the rows of gate and up and the columns of down, unless transposed.
        by_columns = parameter == "w13_weight_bias" or (parameter == "w2_weight") != own[0].is_transposed
        return Parameter([(block.column_part if by_columns else block.row_part)(part, parts) for block in own])

    def _expert_blocks(self, layer: str, parameter: str, suffix: str) -> list[list[Block]]:
        """For each expert, its blocks in the parameter, whether the files stack the experts or keep them apart."""
        stacked, apart = _EXPERT_NAMES[parameter]
        for name in stacked:
            if f"{layer}.{name}{suffix}" in self._published:
                stack = self._block(f"{layer}.{name}{suffix}")
                count = stack.source.shape[0]
                experts = [stack.row_part(number, count) for number in range(count)]
                if self._config.get("model_type") == "gpt_oss":  # [in, out], with gate and up interleaved.
                    return [[expert._replace(is_transposed=len(stack.source.shape) == 3)] for expert in experts]
                halves = 2 if parameter == "w13_weight" else 1
                return [[expert.row_part(half, halves) for half in range(halves)] for expert in experts]
        names = [
            f"{name}.weight{suffix}" for name in apart if f"{layer}.experts.0.{name}.weight{suffix}" in self._published
        ]
        if not names:
            raise KeyError(parameter)
        count = self._published[f"{layer}.gate.weight"].shape[0]
        return [[self._block(f"{layer}.experts.{number}.{name}") for name in names] for number in range(count)]


def _split(name: str) -> tuple[str, str, str]:
    """A name's layer, module and last part, such as `layers.0.mlp`, `up_proj` and `weight`."""
    path, _, kind = name.rpartition(".")
    layer, _, module = path.rpartition(".")
    return layer, module, kind


def _part(whole: range, part: int, parts: int) -> range:
    """Part number `part` of the range, when it is split evenly into `parts`."""
    return whole[part * len(whole) // parts : (part + 1) * len(whole) // parts]
