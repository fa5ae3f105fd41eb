"""A sparse kernel on values that PyTorch holds."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import tvm

from ..errors import ArgumentError
from ..runtime import driver
from ..runtime.arrays import upload
from ..sparse.kernel import SparseKernel
from ..sparse.workload import Workload


class WithValues:
    """Calls the kernel with these values in place of its own, unless they are None. They never leave their device."""

    def __init__(self, kernel: SparseKernel) -> None:
        self.kernel, self._taking_slots = kernel, kernel.taking_slots()
        self._routes: dict[Any, list[Any]] = {}

    def __call__(self, values: Any, *args: Any) -> None:
        if values is None:
            self.kernel(*args)
            return
        workload, device = self.kernel.workload, args[-1].device
        check_values(workload, values, device)
        if device not in self._routes:
            self._routes[device] = lasting(self.kernel.routes(), device)
        (sources, *repeats), values = self._routes[device], values.detach()
        if repeats:  # a segment's sum has a fixed order, which index_add's has not on a GPU
            column = values.index_select(0, repeats[0]).double()[:, None]
            values = torch.segment_reduce(column, "sum", offsets=repeats[1], unsafe=True)[:, 0].to(values.dtype)
        slots = torch.nn.functional.pad(values, (0, 1)).index_select(0, sources)
        if values.is_cuda:
            # The kernel reads its matrix before it waits for the launch ahead, which must not be its writer.
            values.new_ones(1)
        self._taking_slots(slots, *args)


def check_values(workload: Workload, values: Any, device: Any) -> None:
    workload.require_order("values=")
    dtype, entries = getattr(torch, workload.product.dtype), workload.pattern.nnz
    if values.shape != (entries,) or values.dtype != dtype or values.device != device:
        raise ArgumentError(
            f"values must be {entries} of {dtype} on {device}, not {tuple(values.shape)} of {values.dtype} "
            f"on {values.device}."
        )


def lasting(arrays: Sequence[np.ndarray], device: Any) -> list[Any]:
    """As tensors that PyTorch has not allocated: the first call may be in a CUDA graph's pool, which keeps nothing."""
    if device.type != "cuda":
        return [torch.from_dlpack(each) for each in upload(arrays, tvm.cpu())]
    with driver.launching(), driver.allocating():
        return [torch.from_dlpack(each) for each in upload(arrays, tvm.cuda(device.index))]
