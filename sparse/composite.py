"""What one real program over one pattern cannot do: complex numbers, and several sparse operands.

A composite is a sequence of parts, each such a program or a dense function. The sparse operands' values are dense
arrays, which the kernel binds. Only a part that has one real operand to itself holds that one's in its own format.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import tvm

from tvm_dsm.ir.expressions import numpy_dtype
from tvm_dsm.runtime.signature import Param

from .formats.pattern import Pattern
from .notation.complex_parts import PARTS, REAL_TYPES, planes
from .notation.program import Program
from .workload import Workload, converted

_PARTS, _ABOUT, _ARRAYS = "sparse.parts", "sparse.about", "sparse.arrays"


class Part(NamedTuple):
    mod: tvm.IRModule
    arrays: Sequence[str]
    """The composite's array for each parameter."""
    operand: str = ""
    """The sparse operand whose values its matrix has, if any."""


@dataclass(frozen=True, eq=False)
class Operands:
    """The sparse ones. Each workload's program has no statements."""

    workloads: Mapping[str, Workload]
    result: Pattern | None

    @property
    def dtype(self) -> str:
        return next(iter(self.workloads.values())).product.dtype

    def bound(self) -> dict[str, np.ndarray]:
        """The real arrays that the parts read them from, in sorted order unless each repeat is an entry."""
        stored = {
            name: converted(x.pattern.summed(x.values), self.dtype) if x.product.sums_repeats else x.values
            for name, x in self.workloads.items()
        }
        if self.dtype not in REAL_TYPES:
            return stored
        pairs = (
            (own, getattr(x, part)) for name, x in stored.items() for own, part in zip(planes(name), PARTS, strict=True)
        )
        return {name: np.ascontiguousarray(plane) for name, plane in pairs}

    def stored(self) -> tuple[Any, list[np.ndarray]]:
        """As data for JSON, and arrays."""
        about, arrays = [each.product.to_json() for each in self.workloads.values()], []
        for each in self.workloads.values():
            arrays += [np.array(each.pattern.coords), each.values.view(np.uint8)]
        return [about, self.result and self.result.shape], arrays + (
            [np.array(self.result.coords)] if self.result else []
        )

    @staticmethod
    def of_stored(about: Any, arrays: Sequence[np.ndarray]) -> "Operands":
        programs, shape = list(map(Program.from_json, about[0])), about[1]
        workloads = {
            x.sparse_name: Workload(x, Pattern(x.sparse_shape, tuple(coords)), values.view(numpy_dtype(x.dtype)))
            for x, coords, values in zip(programs, arrays[::2], arrays[1::2], strict=False)
        }
        return Operands(workloads, shape and Pattern(tuple(shape), tuple(arrays[-1])))


@dataclass(frozen=True, eq=False)
class Composite:
    operands: Operands
    params: Sequence[Param]
    """The caller's. A complex array is a real one with a last axis of two."""
    intermediates: Sequence[Param]
    parts: Sequence[Part]

    def to_module(self) -> tvm.IRModule:
        about, arrays = self.operands.stored()
        lists = [[asdict(each) for each in own] for own in (self.params, self.intermediates)]
        attrs = {_PARTS: [each.mod for each in self.parts], _ARRAYS: list(map(tvm.runtime.tensor, arrays))}
        named = {
            f"part{i}_{var.name_hint}": x for i, part in enumerate(self.parts) for var, x in part.mod.functions.items()
        }
        functions = {name: each.with_attr("global_symbol", name) for name, each in named.items()}
        return tvm.IRModule(functions, attrs=attrs | {_ABOUT: json.dumps([about, *lists, [x[1:] for x in self.parts]])})

    @staticmethod
    def of_module(mod: tvm.IRModule) -> "Composite":
        about, *lists, arrays = json.loads(str(mod.attrs[_ABOUT]))
        params, intermediates = ([replace(Param(**x), shape=tuple(x["shape"])) for x in own] for own in lists)
        operands = Operands.of_stored(about, [each.numpy() for each in mod.attrs[_ARRAYS]])
        return Composite(
            operands, params, intermediates, [Part(x, *own) for x, own in zip(mod.attrs[_PARTS], arrays, strict=True)]
        )


def is_composite(mod: Any) -> bool:
    return isinstance(mod, tvm.IRModule) and _PARTS in mod.attrs
