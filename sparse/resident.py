"""Kernels whose values, or whose whole matrix, came from a GPU's arrays and have stayed there."""

import functools
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import scipy.sparse
import tvm

from tvm_dsm.runtime import driver, lifetimes
from tvm_dsm.runtime.arrays import library_of
from tvm_dsm.runtime.binary import Binary
from tvm_dsm.runtime.kernel import Kernel

from .formats.layouts import is_sparse


@dataclass(frozen=True, eq=False)
class Structure:
    """All of a kernel but its values, on one GPU."""

    binary: Binary
    gpu: int
    dtype: str
    entries: int
    hidden: Sequence[Any]
    """The arguments before the caller's."""
    routes: dict[int, Any]
    """For each of those that holds values: the entry of each slot, or -1 for padding."""
    on_host: Callable[[], Any]
    """Makes the kernel with this pattern, and any values."""
    origin: Any
    """A kernel with the same plan."""


def gpu_holding(values: Any, dtype: str, entries: int) -> int | None:
    """Its index, if they are a PyTorch or CuPy vector there with just this type and length."""
    if is_sparse(values) or not hasattr(values, "__setitem__") or not (library := library_of(values)):
        return None
    layout = library.layout(values)
    kind, _, index = layout.device.partition(":")
    return int(index) if (kind, layout.dtype, layout.shape) == ("cuda", dtype, (entries,)) else None


def sorted_entries(matrix: Any, dtype: str) -> tuple[list[Any], Any] | None:
    """Copies of the coordinates, and the values, of a sound PyTorch matrix in sorted CSR order with no repeats."""
    torch = sys.modules["torch"]
    is_plain = matrix.layout in (torch.sparse_csr, torch.sparse_coo) and (matrix.ndim, matrix.dense_dim()) == (2, 0)
    if not is_plain or matrix.dtype != getattr(torch, dtype) or not min(*matrix.shape, matrix._nnz()) > 0:
        return None
    if max(*matrix.shape, matrix._nnz()) >> 27:  # a step's index arrays together are counted in 32 bits
        return None
    if matrix.layout == torch.sparse_coo:
        (rows, cols), values, is_sound = matrix._indices(), matrix._values(), True
    else:
        starts, cols, values = matrix.crow_indices().long(), matrix.col_indices().long(), matrix.values()
        rows = torch.searchsorted(starts, torch.arange(len(cols), device=cols.device), right=True) - 1
        is_sound = (starts[0] == 0) & (starts[-1] == len(cols)) & (starts.diff() >= 0).all()
        is_sound &= len(starts) == matrix.shape[0] + 1 and values.shape == cols.shape
    inside = (rows >= 0) & (rows < matrix.shape[0]) & (cols >= 0) & (cols < matrix.shape[1])
    is_sound = is_sound & inside.all() & ((rows * matrix.shape[1] + cols).diff() > 0).all()
    return ([rows.int(), cols.int()], values.detach()) if is_sound else None


def lasting_copy(array: Any, gpu: int, dtype: str) -> tvm.runtime.Tensor:
    """In memory of our own, since a library would use its own again while a launch on another stream still reads it."""
    with driver.launching(), driver.allocating():
        copy = tvm.runtime.empty((len(array),), dtype, tvm.cuda(gpu))
    lifetimes.used_gpus.add(gpu)
    library_of(array).adopted(copy)[...] = array  # type: ignore[union-attr]
    return copy


class ResidentKernel(Kernel):
    """Whatever needs the matrix on the host copies it there first, once."""

    def __init__(self, structure: Structure, values: Any) -> None:
        library, gpu, dtype = library_of(values), structure.gpu, structure.dtype
        assert library
        padded, hidden = library.empty_like(values, (structure.entries + 1,), dtype), list(structure.hidden)
        library.copy_back(padded[:-1], library.dense_copy(values))
        padded[-1] = 0
        for place, route in structure.routes.items():
            hidden[place] = lasting_copy(padded[library.adopted(route)], gpu, dtype)
        with driver.launching():  # a kernel reads its matrix before it waits for anything
            tvm.cuda(gpu).sync(library.stream(gpu))
        super().__init__(structure.binary, hidden)
        self._structure, self._values = structure, padded[:-1]

    @functools.cached_property
    def on_host(self) -> Any:
        kernel, library = self._structure.on_host(), library_of(self._values)
        return kernel.with_values(library.to_numpy(self._values))  # type: ignore[union-attr]

    @property
    def pattern(self) -> scipy.sparse.sparray:
        return self.on_host.pattern

    def with_values(self, values: Any) -> Kernel:
        own = self._structure
        is_here = gpu_holding(values, own.dtype, own.entries) == own.gpu
        return ResidentKernel(own, values) if is_here else own.on_host().with_values(values)

    def with_matrix(self, matrix: Any) -> Kernel:
        return self._structure.origin.with_matrix(matrix)

    def export(self, path: str | os.PathLike[str], *, standalone: bool = False) -> None:
        self.on_host.export(path, standalone=standalone)

    def __reduce__(self) -> tuple[Any, ...]:
        return self.on_host.__reduce__()

    def _bound(self, device: tvm.runtime.Device) -> functools.partial[Any]:
        return super()._bound(device) if device.index == self._structure.gpu else self.on_host._bound(device)
