"""Auditing an engine: checking that the checksums of its parameters match the weights that it should hold.

The reference is the staged model: a copy of the trainer's published weights on the engine's machine. The engine may
rename, fuse and shard tensors, so that copy is hashed in the engine's own layout.
"""

import hashlib
from collections.abc import Sequence
from fnmatch import fnmatchcase

import numpy as np

from swe_events.engines.client import RankChecksums, ServerInfo
from swe_events.engines.errors import EngineRefused
from swe_events.engines.interface import StagedModel
from swe_events.engines.sglang.layout import Block, Parameter, RankLayout
from swe_events.models.hub import read_config
from swe_events.models.packed_format import packed_tensors
from swe_events.weights.tensors import Bits, TensorSpec, Weights

_SGLANG_HINT = (
    "; start SGLang with a --dtype that holds model.dtype, or name in controller.audit_skip what its kernels repack"
)


def audit(
    model: StagedModel, ranks: Sequence[RankChecksums], server_info: ServerInfo, skip: Sequence[str]
) -> dict[int, dict[str, Parameter]]:
    """Raise `EngineRefused` unless the engine holds the model's weights, ignoring names that match a `skip` pattern.

    Returns each tensor-parallel rank's parameter layout, which the matching checksums have confirmed.
    """
    # On SGLang, skip NVFP4 (4-bit) tensors: its kernels rearrange their bytes, so the checksums would never match.
    repacked = {} if server_info.is_local else packed_tensors(model.weights.bits)
    published = {spec.name: spec for spec in model.weights.specs if spec.name not in repacked}
    layouts = [_layout(model, published, rank, server_info) for rank in ranks]
    hint = "" if server_info.is_local else _SGLANG_HINT

    def checked(name: str) -> bool:
        return not any(fnmatchcase(name, pattern) for pattern in skip)

    held = {block.source.name for layout in layouts for parameter in layout.values() for block in parameter.blocks}
    missing = [name for name in published if name not in held and name not in model.unused and checked(name)]
    if missing:
        raise EngineRefused(f"it has no parameter that we know to hold {missing[0]}{hint}")
    for rank, layout in zip(ranks, layouts, strict=True):
        wrong = [
            name
            for name, parameter in layout.items()
            if checked(name)
            and not any(_sha256(model.weights, parameter, widen) == rank.by_name[name] for widen in (False, True))
        ]
        if wrong:
            raise EngineRefused(
                f"{len(wrong)} of its tensors differ from version {model.version}, such as {wrong[0]}{hint}"
            )
    return {rank.tp_rank: layout for rank, layout in zip(ranks, layouts, strict=True)}


def _layout(
    model: StagedModel, published: dict[str, TensorSpec], rank: RankChecksums, server_info: ServerInfo
) -> dict[str, Parameter]:
    """Map each of a rank's parameters to the blocks of published tensors that it is made of."""
    if server_info.is_local:
        return {name: Parameter([Block.whole(spec)]) for name, spec in published.items() if name in rank.by_name}
    config = read_config(model.folder)
    heads = config.get("num_key_value_heads") or config.get("num_attention_heads", 1)
    layout = RankLayout(published, heads, rank.tp_rank, rank.tp_size, server_info.expert_parallel_size)
    return {name: parameter for name in rank.by_name if (parameter := layout.parameter(name))}


def _sha256(weights: Weights, parameter: Parameter, widen: bool) -> str:
    """The SHA-256 that the engine should report for a parameter.

    With `widen`, the values are first converted to fp32, which is lossless, as an engine may hold them that way.
    """
    checksum = hashlib.sha256()
    width = 0
    for block in parameter.blocks:
        matrix = weights.bits[block.source.name].reshape(-1, block.source_width)
        bits = np.ascontiguousarray(
            matrix[block.rows.start : block.rows.stop, block.columns.start : block.columns.stop]
        )
        if widen:
            bits = _as_fp32(bits, block.source.dtype)
        checksum.update(bits.reshape(-1).data)
        width = bits.itemsize
    checksum.update(bytes(parameter.padding * width))
    return checksum.hexdigest()


def _as_fp32(bits: Bits, dtype: str) -> Bits:
    if dtype == "F16":
        return bits.view(np.float16).astype(np.float32).view(np.uint32)
    return bits.astype(np.uint32) << np.uint32(16) if dtype == "BF16" else bits
