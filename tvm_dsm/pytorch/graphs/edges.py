"""Packs a list of edges as CSR, or as COO in chunks, on its own device and with no wait for it."""

import functools
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from ...errors import ArgumentError, DeviceError
from ...runtime import driver
from ...runtime.target import HOPPER
from ...sparse.codegen.function import Recipe
from ...sparse.formats.on_device import DeviceRows, pack_on_device
from ...sparse.formats.pattern import MAX_ENTRIES
from ...sparse.gpu.sorting import MOST_SORTED, edge_sorter, layout
from ...sparse.notation.product import ENTRIES, SparseProduct

ROWS, COLS = AXES = "axis0", "axis1"
_MOST_EDGES = MAX_ENTRIES // 8  # a step's index arrays together are counted in 32 bits
_SORTED_TYPES = {torch.int32: "int32", torch.int64: "int64"}

Packing = tuple[dict[str, int], torch.Tensor]
"""A kernel's numbers by name, and its index."""


def edges_of(rows: torch.Tensor, cols: torch.Tensor, shape: tuple[int, int]) -> "Edges":
    count = rows.shape[0]
    if max(count, *shape) > _MOST_EDGES:
        raise ArgumentError(f"A graph may have {_MOST_EDGES} nodes, and as many edges.")
    if count and not all(shape):
        raise ArgumentError(f"An edge has an end outside the shape {shape}.")
    is_small = rows.is_cuda and count and max(count, *shape) <= MOST_SORTED
    # Under torch.func a tensor is a wrapper, which only PyTorch's own operators take.
    is_plain = rows.dtype == cols.dtype in _SORTED_TYPES and not torch._C._are_functorch_transforms_active()
    return (_FewEdges if is_small and is_plain else Edges)(rows, cols, shape)


class Edges:
    """Each is an entry of its own, even if it repeats another."""

    def __init__(self, rows: torch.Tensor, cols: torch.Tensor, shape: tuple[int, int]) -> None:
        self.shape, self.count, self.device = shape, rows.shape[0], rows.device
        self.sizes = {ROWS: shape[0], COLS: shape[1], ENTRIES: self.count}
        self._sorted, self._packed = dict[int, DeviceRows](), dict[Any, Packing]()
        self._values: dict[torch.dtype, torch.Tensor] = {}
        self._take(rows, cols)

    def hidden(self, product: SparseProduct, recipe: Recipe) -> list[Any]:
        """The numbers and the index of a step whose plan is within `space_of`."""
        plan, axis = recipe.plan, product.sparse.indices.index(product.row_indices[0])
        if (key := (axis, plan.format, plan.rows, plan.threads * (self.device.type == "cpu"))) not in self._packed:
            numbers, index = self._pack(product, recipe, axis)
            self._packed[key] = numbers | self.sizes, index
        numbers, index = self._packed[key]
        return [*map(numbers.__getitem__, recipe.numbers), index]

    def values(self, dtype: torch.dtype) -> torch.Tensor:
        """Each step takes the matrix's, and none reads them."""
        if dtype not in self._values:
            self._values[dtype] = torch.empty(self.count + 1, dtype=dtype, device=self.device)
        return self._values[dtype]

    def sorted_by(self, axis: int) -> DeviceRows:
        if axis not in self._sorted:
            self._sorted[axis] = DeviceRows.of(self.ends[axis], self.ends[1 - axis], self.shape[axis])
        return self._sorted[axis]

    def _take(self, rows: torch.Tensor, cols: torch.Tensor) -> None:
        clamped = [each.clamp(0, max(0, extent - 1)) for each, extent in zip((rows, cols), self.shape, strict=True)]
        inside = ((clamped[0] == rows) & (clamped[1] == cols)).all()
        if rows.is_cpu and not inside:
            raise ArgumentError(f"An edge has an end outside the shape {self.shape}.")
        torch._assert_async(inside, "An edge has an end outside the graph.")
        self.ends = [each.int() for each in clamped]

    def _pack(self, product: SparseProduct, recipe: Recipe, axis: int) -> Packing:
        packed = pack_on_device(product, recipe.plan, self.sorted_by(axis))
        # A kernel reads its index before it waits for the launch ahead, which must not be the writer.
        packed.index.new_ones(1)
        return packed.numbers, packed.index


class _FewEdges(Edges):
    """One call sorts them both ways, and leaves them as CSR."""

    def sorted_by(self, axis: int) -> DeviceRows:
        at, sizes = self._axes[axis], (self.shape[axis] + 1, *[self.count] * 3)
        return DeviceRows(*(self._index[start : start + size] for start, size in zip(at, sizes, strict=False)))

    def _take(self, rows: torch.Tensor, cols: torch.Tensor) -> None:
        self._axes, size = layout(self.shape, self.count)
        self._index = rows.new_zeros(size, dtype=torch.int32)
        with on_device(self.device):
            _sorter(rows.dtype, self.device)(*self.shape, rows.contiguous(), cols.contiguous(), self._index)

    def _pack(self, product: SparseProduct, recipe: Recipe, axis: int) -> Packing:
        if not product.reduction:
            return super()._pack(product, recipe, axis)
        at, counts = self._axes[axis], {"0.tiles": self.shape[axis], "0.last": self.count - 1, "0.values": 0}
        arrays = {"entries": at.lengths, "0.starts": at.starts, "0.col0": at.other, "0.col1": at.positions}
        return arrays | counts, self._index


@functools.cache
def _sorter(dtype: torch.dtype, device: torch.device) -> Any:
    return edge_sorter(_SORTED_TYPES[dtype], architecture_of(device))


def space_of(product: SparseProduct, on_gpu: bool) -> dict[str, Any]:
    """The plans that need no count from the device."""
    if product.shows_entries:
        return {"format": "coo"}
    return {"format": "csr", "sort": 0} | ({"bucket": 0} if on_gpu else {})


def on_device(device: torch.device) -> AbstractContextManager[Any]:
    is_elsewhere = device.type == "cuda" and device.index != torch.cuda.current_device()
    return torch.cuda.device(device) if is_elsewhere else nullcontext()


def architecture_of(device: torch.device) -> str:
    version = driver.compute_version(device.index) if device.type == "cuda" else None
    if not version or version < (8, 0):
        raise DeviceError(f"Sparse kernels run on a CPU, or on a GPU from sm_80 on, and not on {device}.")
    return HOPPER if version == (9, 0) else f"sm_{version[0]}{version[1]}"
