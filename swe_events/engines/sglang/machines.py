"""One machine's part in updating an SGLang engine, which may span several. Each has a node, and some of the ranks.

The node of the first machine drives the engine. It asks the others, its followers, to do their part.
"""

import shutil
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Protocol

from swe_events.engines.client import RankChecksums, ServerInfo
from swe_events.engines.interface import StagedModel
from swe_events.engines.sglang.audit import Findings, audit
from swe_events.engines.sglang.layout import Parameter
from swe_events.engines.sglang.rank_patches import RankPatcher
from swe_events.weights.patch import Patches


class Follower(Protocol):
    """Another machine of the engine. Methods raise `EngineUnavailable` unless its node has staged `version`."""

    async def folder(self, version: int) -> Path:
        """Its model folder."""

    async def audit_ranks(self, version: int, ranks: list[RankChecksums], server_info: ServerInfo) -> Findings:
        """`OwnRanks.audit` on that machine."""

    async def write_rank_patches(self, base: int, version: int) -> list[Path] | None:
        """`OwnRanks.write_patches` on that machine, or None if it no longer has the patches from `base` on."""


class OwnRanks:
    """An engine's ranks on this machine. Its methods block."""

    def __init__(self, skip: Sequence[str]) -> None:
        """`skip` has the patterns of parameters that audits leave out."""
        self._skip = skip
        self._layouts: Mapping[int, Mapping[str, Parameter]] = {}
        self._patcher: RankPatcher | None = None
        self._folder: Path | None = None

    def audit(self, model: StagedModel, ranks: Sequence[RankChecksums], server_info: ServerInfo) -> Findings:
        """Raise `EngineRefused` unless the ranks hold the model's weights, and remember how they hold them."""
        layouts, findings = audit(model, ranks, server_info, self._skip)
        if layouts != self._layouts:
            self._layouts = layouts
            self._patcher = None
        return findings

    def write_patches(self, patches: Patches) -> list[Path]:
        """Convert patches for the ranks of the last audit, in their order. This removes those of the last call."""
        ranks = sorted(self._layouts)
        self._patcher = self._patcher or RankPatcher([self._layouts[rank] for rank in ranks])
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)
        self._folder = patches.paths[0].parent / uuid.uuid4().hex
        self._folder.mkdir()
        paths = [self._folder / f"rank-{rank}.patch" for rank in ranks]
        self._patcher.write(patches.paths, paths)
        return paths
