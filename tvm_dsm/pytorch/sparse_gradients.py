"""The derivatives of a plain sparse product's operator, of any order and in either mode.

The output of a plain product, summed against a tensor of its own shape, is a number that is linear in each of its
*places*: the dense operands, the matrix's values, and that tensor. Leave one place open, and the rest give a sparse
product of the same pattern: the operator for the last place, and a gradient for any other. So a derivative of one of
these products is again one of them, and there are never more kernels than places.
"""

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from ..runtime.target import parse_target
from ..sparse.kernel import SparseKernel
from ..sparse.logical import module_of
from ..sparse.notation.derivatives import derivative
from ..sparse.workload import Workload
from ..tuner.jobs import Job
from ..tuner.settings import Settings
from .registration import define, register_transforms
from .sparse_values import WithValues, lasting


class Products:
    """The values' place holds None for the matrix's own. A kernel is tuned with `settings` when it first runs."""

    def __init__(self, kernel: SparseKernel, forward: Any, settings: Settings) -> None:
        self.settings, self._workload, self._forward = settings, kernel.workload, forward
        self._architecture, product = kernel._binary.signature.architecture, kernel.workload.product
        self._names = [access.name for access in (*product.dense_operands, product.sparse)]
        self._shapes = [*(param.shape for param in kernel.params[:-1]), (kernel.workload.pattern.nnz,)]
        self._kernels: dict[int, WithValues] = {}
        self._own_values: dict[Any, Any] = {}
        # One operator for all gradients, and from the start: a graph from PyTorch's cache calls it by its name.
        schema = f"(int open, {', '.join(f'Tensor? place{i}' for i in range(len(self._names) + 1))}) -> Tensor"
        self._gradient = define(f"{forward._opname}__gradient", schema, self._run, self._allocate)
        register_transforms(forward, _Derivatives(self, is_gradient=False))
        register_transforms(self._gradient, _Derivatives(self, is_gradient=True))

    def product(self, open: int, places: Sequence[Any]) -> Any:
        return self._forward(*places[:-1]) if open == len(self._names) else self._gradient(open, *places)

    def _allocate(self, open: int, *places: Any) -> Any:
        return places[-1].new_empty(self._shapes[open])

    def _run(self, open: int, *places: Any) -> Any:
        *dense, values, gradient = places
        if open not in self._kernels:
            with torch.cuda.device_of(gradient):
                self._kernels[open] = WithValues(self._tuned(self._names[open]))
        call, out = self._kernels[open], self._allocate(open, *places)
        if self._workload.product.reduction is None:  # an output at each entry: its gradient scales the values
            values = gradient if open == len(dense) else gradient * (self._own(out) if values is None else values)
        named = dict(zip(self._names, dense, strict=False))
        call(values, *(named.get(each.name, gradient) for each in call.kernel.workload.product.dense_operands), out)
        return out

    def _own(self, like: torch.Tensor) -> Any:
        if like.device not in self._own_values:
            self._own_values[like.device] = lasting([self._workload.values], like.device)[0]
        return self._own_values[like.device]

    def _tuned(self, name: str) -> SparseKernel:
        workload, settings = self._workload, replace(self.settings, space=None)
        values = np.ones_like(workload.values) if name == workload.product.sparse.name else workload.values
        mod = module_of(Workload(derivative(workload.product, name), workload.pattern, values))
        target = parse_target(f"cuda -arch={self._architecture}" if self._architecture else "llvm")
        return Job.of(mod, target, settings).tune(settings).build()


@dataclass(frozen=True)
class _Derivatives:
    products: Products
    is_gradient: bool
    """Then the first argument says which place is open. The operator itself lacks only the last."""

    def saved(self, args: Sequence[Any], needed: Sequence[bool]) -> list[Any]:
        """No place is needed for its own gradient."""
        return [None if is_needed and sum(needed) == 1 else arg for arg, is_needed in zip(args, needed, strict=True)]

    def backward(self, saved: Sequence[Any], gradients: Sequence[Any], needed: Sequence[bool]) -> list[Any]:
        open, places = self._places(saved)
        places[open] = gradients[0]
        return [
            self.products.product(place, _with(places, place, None)) if is_needed else None
            for place, is_needed in enumerate(needed, -self.is_gradient)
        ]

    def forward(self, args: Sequence[Any], tangents: Sequence[Any]) -> Any:
        (open, places), terms = self._places(args), []
        for place, tangent in enumerate(tangents, -self.is_gradient):
            if tangent is not None:
                terms.append(self.products.product(open, _with(places, place, tangent)))
        return functools.reduce(operator.add, terms)

    def _places(self, args: Sequence[Any]) -> tuple[int, list[Any]]:
        return (args[0], list(args[1:])) if self.is_gradient else (len(args), [*args, None])


def _with(places: Sequence[Any], place: int, value: Any) -> list[Any]:
    return [*places[:place], value, *places[place + 1 :]]
