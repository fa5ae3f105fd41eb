"""The sizes of a chain: all that planning needs to know of it."""

from dataclasses import dataclass

from ..ir.operands import TMA_ALIGNMENT


@dataclass(frozen=True)
class GemmSize:
    rows: int
    cols: int
    depth: int
    branches: int = 1
    """2 when gate and up weights multiply the same input."""
    transposed: bool = False
    """Whether the weights reach the tensor cores as [depth, cols]."""
    repacked_bytes: int = 0
    """Operands that are first copied to a layout that TMA can address."""
    out_bytes: int = 2
    seam: int = 0
    """A tile's columns divide this, so that none spans two matrices of a stack."""
    image_bytes: int = 0
    """The array that the input's patches are taken from, if it has them."""
    gathered: bool = False
    """Whether the kernel's own threads gather those patches into its ring."""

    @property
    def weight_bytes(self) -> int:
        return 2 * self.branches * self.cols * self.depth

    @property
    def tma_can_store(self) -> bool:
        return self.out_bytes == 2 and self.cols % TMA_ALIGNMENT == 0

    @property
    def col_unit(self) -> int:
        """A tile's columns are a multiple of this: wgmma's 8, or the narrowest swizzled row."""
        return 16 if self.transposed else 8


ChainSize = tuple[GemmSize, ...]
