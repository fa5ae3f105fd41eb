"""How an operand tile lies in shared memory, for TMA to write and for wgmma to read."""

import math
from dataclasses import dataclass

from ...ir.loops import Expr
from .resources import tile_bytes

_DESCRIPTOR_SWIZZLES = {64: 1, 32: 2, 16: 3}


@dataclass(frozen=True)
class Tile:
    """`parts` stacked pieces of `rows` x `depth`, cut along the contiguous axis into swizzled panels."""

    rows: int
    depth: int
    parts: int = 1
    transposed: bool = False

    @property
    def width(self) -> int:
        """The elements in one line of a panel: a swizzle spans 32, 64 or 128 bytes."""
        return math.gcd(self.rows if self.transposed else self.depth, 64)

    @property
    def bytes(self) -> int:
        return tile_bytes(self.parts * self.rows, self.depth)

    @property
    def loaded_bytes(self) -> int:
        return 2 * self.parts * self.rows * self.depth

    @property
    def box(self) -> tuple[int, int]:
        return self.width, self.depth if self.transposed else self.rows

    @property
    def _panel_bytes(self) -> int:
        return 2 * self.width * (self.depth if self.transposed else self.parts * self.rows)

    def boxes(self, part: int, row: Expr, term: Expr) -> list[tuple[int, tuple[Expr, Expr]]]:
        """For each TMA copy of a part: where it lands in the tile, and its coordinates, innermost first."""
        if self.transposed:
            panels = self.rows // self.width
            return [((part * panels + i) * self._panel_bytes, (row + i * self.width, term)) for i in range(panels)]
        return [
            (i * self._panel_bytes + part * self.rows * 2 * self.width, (term + i * self.width, row))
            for i in range(self.depth // self.width)
        ]

    def offset(self, term: int, row: Expr = 0) -> Expr:
        """Where wgmma starts for the 16 terms from `term`. It applies the swizzle itself."""
        if self.transposed:
            return term * 2 * self.width
        return term // self.width * self._panel_bytes + row * 2 * self.width + term % self.width * 2

    def swizzled(self, row: Expr, term: Expr) -> Expr:
        """Where one element of an untransposed tile is."""
        piece = (term % self.width // 8) ^ (row * self.width // 64 % (self.width // 8))
        return term // self.width * self._panel_bytes + row * 2 * self.width + piece * 16 + term % 8 * 2

    def unswizzled(self, row: Expr, term: Expr) -> Expr:
        """Where an element of a transposed tile would be with no swizzle, which keeps it within its line."""
        return row // self.width * self._panel_bytes + term * 2 * self.width + row % self.width * 2

    @property
    def descriptor_bits(self) -> tuple[int, int]:
        """The two words of a wgmma descriptor, less the address. Strides count 16 bytes."""
        between_panels = self._panel_bytes // 16 if self.transposed else 1
        between_eight_lines = self.width
        return between_panels << 16, between_eight_lines | _DESCRIPTOR_SWIZZLES[self.width] << 30
