"""The kernel of a composite, which holds its parts' packed patterns and the sparse operands' values."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Complex
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse

from tvm_dsm.errors import ArgumentError
from tvm_dsm.ir.expressions import numpy_dtype
from tvm_dsm.runtime.arguments import in_order, sized
from tvm_dsm.runtime.arrays import library_of
from tvm_dsm.runtime.binary import Binary, export, exported_arrays
from tvm_dsm.runtime.kernel import Kernel
from tvm_dsm.runtime.signature import Param

from .composite import Operands
from .formats.arrays import values_at
from .kernel import with_other_values
from .notation.complex_parts import REAL_TYPES
from .workload import as_scipy

RECIPE = "composite"


class CompositeKernel(Kernel):
    def __init__(self, built: Binary, operands: Operands, hidden: Sequence[Any], slots: Mapping[int, str]) -> None:
        """The function takes `hidden`, then the operands' values, and then the signature's parameters.

        At the places in `slots`, `hidden` has the sources of a format's values, which are the named operand's.
        """
        self._operands, self._hidden, self._slots, bound = operands, hidden, slots, operands.bound()
        filled = [values_at(x, bound[slots[i]]) if i in slots else x for i, x in enumerate(hidden)]
        super().__init__(built, [*filled, *bound.values()])

    @property
    def params(self) -> tuple[Param, ...]:
        own, dtype = self._binary.signature.params, self._operands.dtype
        return tuple(replace(x, shape=(x.shape or ())[:-1], dtype=dtype) for x in own) if dtype in REAL_TYPES else own

    @property
    def pattern(self) -> scipy.sparse.sparray:
        """That of the sparse output, with ones for values, or else a copy of the only sparse operand."""
        (first, *others), result = self._operands.workloads.values(), self._operands.result
        if others and not result:
            raise ArgumentError("The kernel has several sparse operands and no sparse output, and so no one pattern.")
        return as_scipy(result, np.ones(result.nnz, first.values.dtype)) if result else first.to_scipy()

    def with_values(self, values: Any = None, /, **named: Any) -> "CompositeKernel":
        """Other values for the sparse operands that are named, or for the only one."""
        workloads = dict(self._operands.workloads)
        given = named if values is None else {**dict.fromkeys(workloads, values), **named}
        if not given.keys() <= workloads.keys() or (values is not None and len(workloads) + len(named) > 1):
            raise ArgumentError(f"Give the values by the names of the sparse operands: {', '.join(workloads)}.")
        workloads |= {name: with_other_values(workloads[name], each) for name, each in given.items()}
        return CompositeKernel(self._binary, replace(self._operands, workloads=workloads), self._hidden, self._slots)

    def with_matrix(self, matrix: Any) -> None:
        raise ArgumentError(
            "A kernel of complex or of several sparse operands serves only their patterns. Tune another."
        )

    def __call__(self, /, *args: Any, **named: Any) -> Any:
        params, dtype = self.params, self._operands.dtype
        if dtype not in REAL_TYPES and (args or named):
            return super().__call__(*args, **named)
        values = in_order(params, args, named)
        like = next((x for x in values if library_of(x) and not isinstance(x, Complex)), None)
        if like is None and not self._is_for_gpu and params[-1].role == "output":
            like = values[-1] = np.empty(sized(params[-1], {}), numpy_dtype(dtype))
        if dtype not in REAL_TYPES or like is None:
            return super().__call__(*values)
        made = super().__call__(*(_as_pairs(param, x, like) for param, x in zip(params, values, strict=True)))
        given = [x for param, x in zip(params, values, strict=True) if param.role != "input"]
        pairs = zip(given, made if given[1:] else [made], strict=True)
        results = [library_of(like).as_complex(own) if x is None else x for x, own in pairs]  # type: ignore[union-attr]
        return tuple(results) if given[1:] else results[0]

    def __reduce__(self) -> tuple[Any, ...]:
        return CompositeKernel, (self._binary, self._operands, self._hidden, self._slots)

    def _export(self, path: Path) -> None:
        about, arrays = self._operands.stored()
        numbers = [None if isinstance(each, np.ndarray) else int(each) for each in self._hidden]
        text = np.frombuffer(json.dumps([about, len(arrays), numbers, [*self._slots.items()]]).encode(), np.uint8)
        arrays += [each.view(np.uint8) for each in self._hidden if isinstance(each, np.ndarray)]
        export(self._binary, path, {"about": text} | {f"array{i}": each for i, each in enumerate(arrays)})

    @staticmethod
    def of_export(built: Binary, path: Path) -> "CompositeKernel":
        about, count, numbers, slots = json.loads(exported_arrays(path, ["about"])[0].tobytes())
        arrays = exported_arrays(path, [f"array{i}" for i in range(count + numbers.count(None))])
        operands = Operands.of_stored(about, arrays[:count])
        real = numpy_dtype(REAL_TYPES.get(operands.dtype, operands.dtype))
        places = [i for i, each in enumerate(numbers) if each is None]  # each step has an index, and then its values
        for n, (place, array) in enumerate(zip(places, arrays[count:], strict=True)):
            numbers[place] = array.view(real if n % 2 and place not in dict(slots) else np.int32)
        return CompositeKernel(built, operands, numbers, dict(slots))


def _as_pairs(param: Param, value: Any, like: Any) -> Any:
    if isinstance(value, Complex) and param.role == "input":
        pair = library_of(like).empty_like(like, (2,), REAL_TYPES[param.dtype])  # type: ignore[union-attr]
        pair[0], pair[1] = float(value.real), float(value.imag)
        return pair
    if not (library := library_of(value)) or isinstance(value, Complex):
        return value
    if (dtype := library.layout(value).dtype) != param.dtype:
        raise ArgumentError(f"{param.name} must be {param.dtype}, not {dtype}.")
    return library.as_pairs(value, is_written=param.role != "input")
