"""Packs a list of edges as CSR, or as COO in chunks, on its own device and with no wait for it."""

import functools
from typing import Any, NamedTuple

import torch

from ...errors import ArgumentError
from ...ir.arithmetic import ceil_div
from ...runtime.signature import Signature
from ...sparse.codegen.function import Recipe
from ...sparse.formats.packing import ROW_COST
from ...sparse.formats.pattern import MAX_ENTRIES
from ...sparse.formats.plan import SparsePlan
from ...sparse.notation.product import ENTRIES, SparseProduct

_MOST_EDGES = MAX_ENTRIES // 8  # a step's index arrays together are counted in 32 bits


class _Sorted(NamedTuple):
    """By one end of the edges."""

    starts: torch.Tensor
    own: torch.Tensor
    other: torch.Tensor
    positions: torch.Tensor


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
        self._sorted, self._packed = dict[int, _Sorted](), dict[Any, tuple[torch.Tensor, dict[str, int]]]()

    def hidden(self, product: SparseProduct, signature: Signature) -> list[Any]:
        """For a step that reads no value of the matrix, and whose plan is within `space_of`."""
        recipe, axis = _recipe(signature.recipe), product.sparse.indices.index(product.row_indices[0])
        threads = recipe.plan.threads if self.device.type == "cpu" else 1
        if (key := (axis, recipe.plan.format, recipe.plan.rows, threads)) not in self._packed:
            self._packed[key] = self._pack(self._by(axis), recipe.plan, threads)
        index, numbers = self._packed[key]
        values = torch.empty(self.count + 1, dtype=getattr(torch, product.dtype), device=self.device)
        return [*(numbers[name] for name in recipe.numbers), index, values]

    def _by(self, axis: int) -> _Sorted:
        if axis not in self._sorted:
            own, order = self.ends[axis].sort(stable=True)
            nodes = torch.arange(self.shape[axis] + 1, dtype=torch.int32, device=self.device)
            starts = torch.searchsorted(own, nodes, out_int32=True)
            self._sorted[axis] = _Sorted(starts, own, self.ends[1 - axis][order], order.int())
        return self._sorted[axis]

    def _pack(self, edges: _Sorted, plan: SparsePlan, threads: int) -> tuple[torch.Tensor, dict[str, int]]:
        shares, rows = torch.arange(threads + 1, device=self.device), len(edges.starts) - 1
        if plan.format == "coo":
            tiles = ceil_div(self.count, plan.rows)
            ends = (torch.arange(1, 2 * tiles + 1, device=self.device) // 2 * plan.rows).clamp(max=self.count)
            arrays = {"rows": edges.own, "col0": edges.other, "positions": edges.positions, "ranges": ends}
            arrays, numbers = arrays | {"bounds": shares * tiles // threads}, {"tiles": tiles, "values": 0}
        else:
            work = edges.starts + ROW_COST * torch.arange(rows + 1, device=self.device)
            arrays = {"0.starts": edges.starts, "0.col0": edges.other, "0.col1": edges.positions}
            arrays |= {"0.bounds": torch.searchsorted(work, shares * (self.count + ROW_COST * rows) // threads)}
            arrays |= {"entries": edges.starts.diff()}
            numbers = {"0.tiles": rows, "0.values": 0, "0.last": self.count - 1}
        start = 0
        for name, each in arrays.items():
            numbers[name], start = start, start + len(each)
        index = torch.cat([*(each.int() for each in arrays.values()), edges.own.new_zeros(8)])
        # A kernel reads its index before it waits for the launch ahead, which must not be the writer.
        index.new_ones(1)
        return index, numbers | {"axis0": self.shape[0], "axis1": self.shape[1], ENTRIES: self.count}


def space_of(product: SparseProduct, on_gpu: bool) -> dict[str, Any]:
    """The plans that need no count from the device."""
    if product.shows_entries:
        return {"format": "coo"}
    return {"format": "csr", "sort": 0} | ({"bucket": 0} if on_gpu else {})


_recipe = functools.cache(Recipe.from_json)
