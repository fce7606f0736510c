"""Auditing an engine: checking that the checksums of its parameters match the weights that it should hold.

The reference is the staged model: a copy of the trainer's published weights on the engine's machine. The engine may
rename, fuse and shard tensors, so that copy is hashed in the engine's own layout.
"""

import hashlib
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import numpy as np

from swe_events.engines.client import RankChecksums, ServerInfo
from swe_events.engines.errors import EngineRefused
from swe_events.engines.interface import StagedModel
from swe_events.engines.sglang.layout import Block, Parameter, RankLayout, is_in_tower
from swe_events.models.hub import read_config
from swe_events.weights.tensors import Bits, TensorSpec, Weights, in_parallel

_SGLANG_HINT = (
    "; start SGLang with a --dtype that holds model.dtype, or name in controller.audit_skip what its kernels repack"
)

# The endings of SGLang's buffers that hold no published tensor. `plugin.py` recomputes those that depend on one.
_CONSTANT = (".root_size", ".v_norm.weight", ".embed_scale", "input_scale")
_STALE_AFTER_RELOAD = (".router.norm.weight",)  # Gemma 4 folds the router's scale in once, at its first forward pass.
_REFRESHED_BY_PLUGIN = (".gemma_weight", *_STALE_AFTER_RELOAD)


class Findings(NamedTuple):
    """What an audit that passed found out about some ranks of an engine."""

    absent: list[str]
    """The published tensors that the text model reads, and that none of these ranks holds."""
    unverified: list[str]
    """The engine's tensors that no rule covers. A patch could leave them stale, so only a reload may update it."""
    needs_plugin: list[str]
    """The engine's tensors that even a reload leaves stale, unless our plugin is installed."""


def audit(
    model: StagedModel, ranks: Sequence[RankChecksums], server_info: ServerInfo, skip: Sequence[str]
) -> tuple[dict[int, dict[str, Parameter]], Findings]:
    """Raise `EngineRefused` unless the ranks hold the model's weights, ignoring names that match a `skip` pattern.

    Returns each rank's parameters, in the layout that the checksums have confirmed. Only the text model is checked, as
    nothing else is trained or sampled from.
    """
    config = read_config(model.folder)
    published = [*model.weights.specs, *model.elsewhere]

    def checked(name: str) -> bool:
        return not any(fnmatchcase(name, pattern) for pattern in skip)

    layouts = {rank.tp_rank: _layout(published, config, rank, server_info) for rank in ranks}
    parameters = [parameter for layout in layouts.values() for parameter in layout.values()]
    held = {block.source.name for parameter in parameters for block in parameter.blocks}
    if lacking := held - model.weights.bits.keys():
        raise EngineRefused(
            f"a rank holds {min(lacking)}, which its node does not; start SGLang with an --ep-size that is a multiple "
            "of the number of machines, or unset node.own_experts_only"
        )
    exact = [
        (rank, name, parameter)
        for rank in ranks
        for name, parameter in layouts[rank.tp_rank].items()
        if parameter.is_exact and checked(name)
    ]
    matches = in_parallel(lambda job: _matches(model.weights, job[2], job[0].by_name[job[1]]), exact, None)
    if wrong := [name for (_, name, _), is_right in zip(exact, matches, strict=True) if not is_right]:
        hint = "" if server_info.is_local else _SGLANG_HINT
        raise EngineRefused(
            f"{len(wrong)} of its tensors differ from version {model.version}, such as {wrong[0]}{hint}"
        )
    others = {name for rank in ranks for name in rank.by_name} - {name for _, name, _ in exact}
    unverified = sorted(name for name in others if checked(name) and not is_in_tower(name))
    return layouts, Findings(
        sorted(filter(checked, {spec.name for spec in published} - held - model.unused)),
        [name for name in unverified if not name.endswith(_CONSTANT + _REFRESHED_BY_PLUGIN)],
        [name for name in unverified if name.endswith(_STALE_AFTER_RELOAD)],
    )


def combine(by_machine: Sequence[Findings], server_info: ServerInfo) -> Findings:
    """The findings for a whole engine. Raises `EngineRefused` if none of its ranks holds some tensor."""
    absent, unverified, needs_plugin = (list(map(set, lists)) for lists in zip(*by_machine, strict=True))
    if missing := set.intersection(*absent):
        hint = "" if server_info.is_local else _SGLANG_HINT
        raise EngineRefused(f"it has no parameter that we know to hold {min(missing)}{hint}")
    return Findings([], sorted(set.union(*unverified)), sorted(set.union(*needs_plugin)))


def _layout(
    published: Sequence[TensorSpec], config: Mapping[str, Any], rank: RankChecksums, server_info: ServerInfo
) -> dict[str, Parameter]:
    """Map each of a rank's parameters to the blocks of published tensors that it is made of."""
    if server_info.is_local:
        return {spec.name: Parameter([Block.whole(spec)]) for spec in published if spec.name in rank.by_name}
    layout = RankLayout(published, config, rank.tp_rank, rank.tp_size, server_info.expert_parallel_size)
    names = (name for name in rank.by_name if not is_in_tower(name))
    return {name: parameter for name in names if (parameter := layout.parameter(name))}


def _matches(weights: Weights, parameter: Parameter, checksum: str) -> bool:
    return any(_sha256(weights, parameter, widen) == checksum for widen in (False, True))


def _sha256(weights: Weights, parameter: Parameter, widen: bool) -> str:
    """The SHA-256 that the engine should report for a parameter.

    With `widen`, the values are first converted to fp32, which is lossless, as an engine may hold them that way.
    """
    checksum = hashlib.sha256()
    width = 0
    for block in parameter.blocks:
        matrix = weights.bits[block.source.name].reshape(-1, block.source_width)
        bits = matrix[block.rows.start : block.rows.stop, block.columns.start : block.columns.stop]
        bits = np.ascontiguousarray(bits.T if block.is_transposed else bits)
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
