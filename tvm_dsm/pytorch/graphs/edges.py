"""Packs a list of edges as CSR, or as COO in chunks, on its own device and with no wait for it."""

import functools
from typing import Any

import torch

from ...errors import ArgumentError
from ...runtime.signature import Signature
from ...sparse.codegen.function import Recipe
from ...sparse.formats.on_device import DevicePacked, DeviceRows, pack_on_device
from ...sparse.formats.pattern import MAX_ENTRIES
from ...sparse.notation.product import ENTRIES, SparseProduct

_MOST_EDGES = MAX_ENTRIES // 8  # a step's index arrays together are counted in 32 bits


class Edges:
    """Each is an entry of its own, even if it repeats another."""

    def __init__(self, rows: torch.Tensor, cols: torch.Tensor, shape: tuple[int, int]) -> None:
        if max(len(rows), *shape) > _MOST_EDGES:
            raise ArgumentError(f"A graph may have {_MOST_EDGES} nodes, and as many edges.")
        inside = ((rows >= 0) & (rows < shape[0]) & (cols >= 0) & (cols < shape[1])).all()
        if not (inside if rows.is_cpu else not len(rows) or all(shape)):
            raise ArgumentError(f"An edge has an end outside the shape {shape}.")
        torch._assert_async(inside, "An edge has an end outside the graph.")
        self.shape, self.count, self.device = shape, len(rows), rows.device
        self.ends = [each.clamp(0, max(0, extent - 1)).int() for each, extent in zip((rows, cols), shape, strict=True)]
        self._sorted, self._packed = dict[int, DeviceRows](), dict[Any, DevicePacked]()

    def hidden(self, product: SparseProduct, signature: Signature) -> list[Any]:
        """For a step that reads no value of the matrix, and whose plan is within `space_of`."""
        recipe, axis = _recipe(signature.recipe), product.sparse.indices.index(product.row_indices[0])
        if axis not in self._sorted:
            self._sorted[axis] = DeviceRows.of(self.ends[axis], self.ends[1 - axis], self.shape[axis])
        threads = recipe.plan.threads if self.device.type == "cpu" else 1
        if (key := (axis, recipe.plan.format, recipe.plan.rows, threads)) not in self._packed:
            self._packed[key] = pack_on_device(product, recipe.plan, self._sorted[axis])
            # A kernel reads its index before it waits for the launch ahead, which must not be the writer.
            self.ends[0].new_ones(1)
        index = self._packed[key].index
        numbers = self._packed[key].numbers | {"axis0": self.shape[0], "axis1": self.shape[1], ENTRIES: self.count}
        values = torch.empty(self.count + 1, dtype=getattr(torch, product.dtype), device=self.device)
        return [*(numbers[name] for name in recipe.numbers), index, values]


def space_of(product: SparseProduct, on_gpu: bool) -> dict[str, Any]:
    """The plans that need no count from the device."""
    if product.shows_entries:
        return {"format": "coo"}
    return {"format": "csr", "sort": 0} | ({"bucket": 0} if on_gpu else {})


_recipe = functools.cache(Recipe.from_json)
