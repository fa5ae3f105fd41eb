"""The derivatives of any sparse program's operator. A gradient is a program too, and so has gradients in turn."""

import functools
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from ..errors import ExpressionError
from ..runtime.target import parse_target
from ..sparse.kernel import MatrixKernel
from ..sparse.logical import module_of
from ..sparse.notation.gradients import Path, derived, gradient_program, with_values_as_operand
from ..sparse.notation.program import Program
from ..sparse.workload import Workload
from ..tuner.programs import ProgramUnit
from ..tuner.settings import Settings
from .registration import define, register_transforms, returned
from .sparse_values import check_values, lasting

_MOST_TENSORS = 63  # with the key, all the arguments that PyTorch lets an operator have


class Programs:
    """Of an operator, whose last argument is the matrix's values or None. Each is tuned when it first runs."""

    def __init__(self, kernel: MatrixKernel, allocate: Callable[[Sequence[Any]], list[Any]]) -> None:
        """Raises ExpressionError if it has no gradient."""
        self.settings, self._kernel, self._allocate, workload = Settings.of({}), kernel, allocate, kernel.workload
        own = workload.product if isinstance(workload.product, Program) else Program.of(workload.product)
        is_given = own.entry_order in ("given", "apart") and not workload.sums_repeats
        own = replace(own, entry_order="apart" if is_given else "csr")
        self._pattern = workload.pattern.canonical if workload.sums_repeats else workload.pattern
        self._programs, self._kernels = (own, with_values_as_operand(own)), functools.cache(self._tuned)
        self._places = functools.cache(lambda device: lasting([workload.pattern.places().astype(np.int64)], device)[0])
        gradient_program(self._programs[1], self._programs[1].named("input"))

    def register(self, forward: Any) -> None:
        def run(key: str, *inputs: Any) -> list[Any]:
            has_values, path = json.loads(key)
            return self._run(has_values, tuple(map(tuple, path)), _present(inputs))

        # One operator for all gradients, and from the start: a graph from PyTorch's cache calls it by its name.
        schema = f"(str key, {', '.join(f'Tensor? arg{i}=None' for i in range(_MOST_TENSORS))}) -> Tensor[]"
        self._gradient = define(f"{forward._opname}__gradient", schema, run, _allocate_gradients)
        register_transforms(forward, self)
        register_transforms(self._gradient, _OfGradient(self))

    def with_values(self, values: Any, *inputs: Any) -> list[Any]:
        check_values(self._kernel.workload, values, inputs[0].device if inputs else values.device)
        return self._run(True, (), [*inputs, self._summed(values)])

    def saved(self, args: Sequence[Any], needed: Sequence[bool]) -> list[Any]:
        return list(args)

    def backward(self, saved: Sequence[Any], gradients: Sequence[Any], needed: Sequence[bool]) -> list[Any]:
        given = [self._allocate(saved)[i].zero_() if each is None else each for i, each in enumerate(gradients)]
        found = self.gradients(saved[-1] is not None, [], _present(self._taken(saved)), given, needed)
        if needed[-1] and self._kernel.workload.sums_repeats:
            found[-1] = found[-1][self._places(found[-1].device)]
        return found

    def forward(self, args: Sequence[Any], tangents: Sequence[Any]) -> Any:
        inputs, results = _present(self._taken(args)), self._allocate(args)
        return self.tangents(args[-1] is not None, [], inputs, results, self._taken(tangents))

    def gradients(self, has_values: bool, path: Any, inputs: Any, given: Any, needed: Sequence[bool]) -> list[Any]:
        wanted = [i for i, is_needed in enumerate(needed) if is_needed]
        found = iter(self._derivative(has_values, [*path, wanted], [*inputs, *given]))
        return [next(found) if is_needed else None for is_needed in needed]

    def tangents(self, has_values: bool, path: Any, inputs: Any, results: Any, tangents: Sequence[Any]) -> Any:
        """A gradient is linear in what it is given, so its own gradient for that is the tangent."""
        moving = [i for i, each in enumerate(tangents) if each is not None]
        zeros, places = [each.zero_() for each in results], list(range(len(inputs), len(inputs) + len(results)))
        return returned(self._derivative(has_values, [*path, moving, places], [*inputs, *zeros, *_present(tangents)]))

    def _derivative(self, has_values: bool, path: Any, tensors: Sequence[Any]) -> list[Any]:
        if len(tensors) > _MOST_TENSORS:
            raise ExpressionError(f"This derivative takes {len(tensors)} arrays, and the limit is {_MOST_TENSORS}.")
        return self._gradient(json.dumps([has_values, path]), *tensors)

    def _taken(self, args: Sequence[Any]) -> list[Any]:
        return [*args[:-1], None if args[-1] is None else self._summed(args[-1])]

    def _summed(self, values: Any) -> Any:
        if not self._kernel.workload.sums_repeats:
            return values
        total = values.new_zeros(self._pattern.nnz, dtype=torch.float64)
        return total.index_put((self._places(values.device),), values.double(), accumulate=True).to(values.dtype)

    def _run(self, has_values: bool, path: Path, inputs: Sequence[Any]) -> list[Any]:
        with torch.cuda.device_of(inputs[0]), torch.no_grad():
            made = self._kernels(has_values, path)(*(each.detach() for each in inputs))
        return list(made) if isinstance(made, tuple) else [made]

    def _tuned(self, has_values: bool, path: Path) -> Any:
        workload, architecture = self._kernel.workload, self._kernel._binary.signature.architecture
        mod = module_of(Workload(derived(self._programs[has_values], path), self._pattern, workload.stored))
        target = parse_target(f"cuda -arch={architecture}" if architecture else "llvm")
        settings = replace(self.settings, space=None)
        return ProgramUnit.of(mod, target, settings).tune(settings).build()


@dataclass(frozen=True)
class _OfGradient:
    programs: Programs

    def saved(self, args: Sequence[Any], needed: Sequence[bool]) -> list[Any]:
        return list(args)

    def backward(self, saved: Sequence[Any], gradients: Sequence[Any], needed: Sequence[bool]) -> list[Any]:
        (has_values, path), spare = json.loads(saved[0]), _allocate_gradients(*saved)
        given = [spare[i].zero_() if each is None else each for i, each in enumerate(gradients)]
        return [None, *self.programs.gradients(has_values, path, _present(saved[1:]), given, needed[1:])]

    def forward(self, args: Sequence[Any], tangents: Sequence[Any]) -> Any:
        has_values, path = json.loads(args[0])
        return self.programs.tangents(has_values, path, _present(args[1:]), _allocate_gradients(*args), tangents[1:])


def _allocate_gradients(key: str, *inputs: Any) -> list[Any]:
    return [inputs[i].new_empty(inputs[i].shape) for i in json.loads(key)[1][-1]]


def _present(tensors: Sequence[Any]) -> list[Any]:
    return [each for each in tensors if each is not None]
