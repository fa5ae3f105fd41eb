"""A sparse kernel on values that PyTorch holds, and its gradients, which are sparse products of the same pattern."""

import functools
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ..errors import ArgumentError
from ..runtime.kernel import Kernel
from ..runtime.target import parse_target
from ..sparse.derivatives import derivative
from ..sparse.kernel import SparseKernel
from ..sparse.logical import module_of
from ..sparse.workload import Workload
from ..tuner.jobs import Job
from ..tuner.settings import Settings

_on_device: weakref.WeakKeyDictionary[SparseKernel, dict[Any, tuple[Kernel, Any]]] = weakref.WeakKeyDictionary()


def with_device_values(kernel: Any, values: Any, args: list[Any]) -> None:
    """Calls the kernel with these values in place of its own. They never leave their device."""
    kernel.workload.require_order("values=")
    dtype, entries = getattr(torch, kernel.workload.product.dtype), kernel.workload.pattern.nnz
    if values.shape != (entries,) or values.dtype != dtype or values.device != args[-1].device:
        raise ArgumentError(
            f"values must be {entries} of {dtype} on {args[-1].device}, not {tuple(values.shape)} of {values.dtype} "
            f"on {values.device}."
        )
    known = _on_device.setdefault(kernel, {})
    if values.device not in known:
        arrays = [torch.from_numpy(each).to(values.device) for each in kernel.routes()]
        known[values.device] = kernel.taking_slots(), arrays
    taking_slots, (sources, *repeats) = known[values.device]
    values = values.detach()
    if repeats:  # a segment's sum has a fixed order, which index_add's has not on a GPU
        column = values.index_select(0, repeats[0]).double()[:, None]
        values = torch.segment_reduce(column, "sum", offsets=repeats[1], unsafe=True)[:, 0].to(dtype)
    slots = torch.nn.functional.pad(values, (0, 1)).index_select(0, sources)
    if values.is_cuda:
        # The kernel reads its matrix before it waits for the launch ahead, so that must not be the one that wrote it.
        values.new_ones(1)
    taking_slots(slots, *args)


class Gradients:
    def __init__(self, kernel: SparseKernel, settings: Settings, as_operator: Callable[[Kernel], Any]) -> None:
        self._workload, self._as_operator = kernel.workload, as_operator
        self._settings = replace(settings, space=None)
        architecture = kernel._binary.signature.architecture
        self._target = parse_target(f"cuda -arch={architecture}" if architecture else "llvm")
        self._operator = functools.cache(self._tuned)
        self._own_values: dict[Any, Any] = {}

    def remember(self, ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.save_for_backward(*inputs)

    def backward(self, ctx: Any, gradient: Any) -> tuple[Any, ...]:
        product = self._workload.product
        *dense, values = ctx.saved_tensors
        names = [access.name for access in product.dense_operands]
        arrays, found = dict(zip(names, dense, strict=True)), []
        for name, is_needed in zip([*names, product.sparse.name], ctx.needs_input_grad, strict=False):
            found.append(self._one(name, gradient, arrays, values) if is_needed else None)
        return tuple(found)

    def _one(self, name: str, gradient: Any, arrays: dict[str, Any], values: Any) -> Any:
        product = self._workload.product
        operator, operands = self._operator(name)
        args = [arrays.get(each, gradient) for each in operands]
        if product.reduction is not None:
            return operator(*args, None if name == product.sparse.name else values)
        # An output at each entry: its gradient takes the place of the matrix's values.
        if name == product.sparse.name:
            return operator(*args, gradient)
        if values is None:
            values = self._own_values.get(gradient.device)
        if values is None:
            values = torch.from_numpy(self._workload.values.astype(np.float64)).to(gradient)
            if type(values) is torch.Tensor:  # not while it is being traced
                self._own_values[gradient.device] = values
        return operator(*args, gradient * values)

    def _tuned(self, name: str) -> tuple[Any, list[str]]:
        workload, sparse = self._workload, self._workload.product.sparse.name
        product = derivative(workload.product, name)
        values = np.ones_like(workload.values) if name == sparse else workload.values
        mod = module_of(Workload(product, workload.pattern, values))
        kernel = Job.of(mod, self._target, self._settings).tune(self._settings).build()
        return self._as_operator(kernel), [access.name for access in product.dense_operands]
