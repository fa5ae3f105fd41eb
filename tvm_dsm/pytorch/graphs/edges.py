"""Packs a list of edges as CSR, or as COO in chunks, on its own device and with no wait for it."""

from typing import Any

import torch

from ...errors import ArgumentError
from ...sparse.codegen.function import Recipe
from ...sparse.formats.on_device import DevicePacked, DeviceRows, pack_on_device
from ...sparse.formats.pattern import MAX_ENTRIES
from ...sparse.notation.product import ENTRIES, SparseProduct

ROWS, COLS = AXES = "axis0", "axis1"
_MOST_EDGES = MAX_ENTRIES // 8  # a step's index arrays together are counted in 32 bits


class Edges:
    """Each is an entry of its own, even if it repeats another."""

    def __init__(self, rows: torch.Tensor, cols: torch.Tensor, shape: tuple[int, int]) -> None:
        if max(len(rows), *shape) > _MOST_EDGES:
            raise ArgumentError(f"A graph may have {_MOST_EDGES} nodes, and as many edges.")
        self.shape, self.count, self.device = shape, len(rows), rows.device
        clamped = [each.clamp(0, max(0, extent - 1)) for each, extent in zip((rows, cols), shape, strict=True)]
        inside = ((clamped[0] == rows) & (clamped[1] == cols)).all()
        if (self.count and not all(shape)) or (rows.is_cpu and not inside):
            raise ArgumentError(f"An edge has an end outside the shape {shape}.")
        torch._assert_async(inside, "An edge has an end outside the graph.")
        self.ends, self.sizes = [each.int() for each in clamped], {ROWS: shape[0], COLS: shape[1], ENTRIES: self.count}
        self._sorted, self._packed = dict[int, DeviceRows](), dict[Any, DevicePacked]()

    def hidden(self, product: SparseProduct, recipe: Recipe) -> list[Any]:
        """The numbers and the index of a step whose plan is within `space_of`."""
        axis, threads = product.sparse.indices.index(product.row_indices[0]), recipe.plan.threads * self.ends[0].is_cpu
        if axis not in self._sorted:
            self._sorted[axis] = DeviceRows.of(self.ends[axis], self.ends[1 - axis], self.shape[axis])
        if (key := (axis, recipe.plan.format, recipe.plan.rows, threads)) not in self._packed:
            self._packed[key] = pack_on_device(product, recipe.plan, self._sorted[axis])
            # A kernel reads its index before it waits for the launch ahead, which must not be the writer.
            self.ends[0].new_ones(1)
        numbers = self._packed[key].numbers | self.sizes
        return [*(numbers[name] for name in recipe.numbers), self._packed[key].index]


def space_of(product: SparseProduct, on_gpu: bool) -> dict[str, Any]:
    """The plans that need no count from the device."""
    if product.shows_entries:
        return {"format": "coo"}
    return {"format": "csr", "sort": 0} | ({"bucket": 0} if on_gpu else {})
