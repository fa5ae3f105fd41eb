"""What the parts of a kernel occupy."""

import functools
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from ...ir.arithmetic import round_up
from ...runtime.device import current_gpu
from ..cta import TILE_ALIGNMENT

MMA_ROWS = 64  # a warpgroup always multiplies this many; with a shorter tile it ignores the rest
PANEL_COLS = 64  # of a TMA store
LOADER_WARPS = 4


class Needs(NamedTuple):
    """What one part of a kernel declares. The footprint, the traffic and the cost come from their sum."""

    shared: int = 0
    """Bytes of a CTA, beside its pipelines' stages."""
    registers: int = 0
    warps: int = 0
    exchanges: int = 0
    """How often a CTA waits for its peers."""
    sent: int = 0
    """The bytes that a CTA sends them."""
    l2: int = 0
    """From here on, the bytes of the whole launch. These pass between L2 and the SMs, where a multicast counts once."""
    dsm: int = 0
    landed: int = 0
    """In shared memory."""

    @staticmethod
    def total(*parts: "Needs") -> "Needs":
        return Needs(*map(sum, zip(*parts, strict=True)))


class Lending(NamedTuple):
    """The registers of a thread, once the other warps have given theirs to two warpgroups of consumers."""

    consumers: int
    others: int


LENDINGS = {12: Lending(232, 40), 16: Lending(200, 56)}
"""By the warps of a CTA, which has all of an SM's registers."""


@dataclass(frozen=True)
class PipelineSize:
    steps: int
    stage_bytes: int
    stages: int
    bytes: int
    """More than its stages need, if a larger inbox takes it over."""


@dataclass(frozen=True)
class Footprint:
    """What one kernel occupies."""

    row_clusters: int
    col_clusters: int
    ctas: int
    warps: int
    rings: tuple[PipelineSize, ...]
    inbox_in_ring: bool
    """Whether the reduce-scatter's inbox reuses the first ring, once that has drained."""
    shared_bytes: int
    registers: int
    needs: Needs
    lending: Lending | None = None

    @functools.cached_property
    def per_sm(self) -> int:
        """How many such CTAs fit on one SM."""
        by_shared = current_gpu().shared_per_sm // (self.shared_bytes + current_gpu().shared_reserved_per_cta)
        by_registers = current_gpu().registers_per_partition // (32 * round_up(self.registers, 8)) * 4 // self.warps
        return max(1, min(by_shared, by_registers, 64 // self.warps))


def tile_bytes(rows: int, depth: int) -> int:
    return round_up(2 * rows * depth, TILE_ALIGNMENT)


class Release(IntEnum):
    """When a kernel lets the next launch start its prologue."""

    AT_START = 0
    AFTER_WAIT = 1
    AFTER_LOADS = 2
