"""A run of layers as one function, which launches them all in one call from Python."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import tvm
from tvm import tirx
from tvm.target import Target

from ..codegen.compiler import generate
from ..codegen.emit import Code, new_buffer
from ..codegen.host import PIPELINE, Program
from ..ir.definitions import shape_of, size_of
from ..ir.expressions import bytes_of, cast, dtype_of
from ..ir.loops import Buffer, Expr
from ..ir.reading import SETTLED
from ..runtime.binary import Binary
from ..runtime.kernel import Kernel
from ..runtime.signature import Param, Signature
from ..tuner.building import lower
from .parts import Layer
from .translation import Value

LayerCall = tuple[str, list[tuple[Buffer, Param]]]
"""A layer's symbol, and the array for each of its parameters."""


class Linker:
    """Equal layers are compiled once, for all its runs."""

    def __init__(self, target: Target) -> None:
        self._target, self._built = target, dict[tuple[tirx.PrimFunc, bool], tuple[str, Binary, bool]]()

    def link(
        self, calls: Sequence[tuple[Layer, tirx.PrimFunc]], inputs: Sequence[Value], outputs: Sequence[Value]
    ) -> tuple[Kernel, int]:
        """Each layer comes with its scheduled function, and has fixed sizes.

        The kernel takes the inputs, the outputs, and as further outputs so many arrays of workspace.
        """
        launches, is_first = list[LayerCall](), True
        arrays = {each.buffer: _array(each.buffer.shape, each.dtype) for each in (*inputs, *outputs)}
        given, workspace, parts = list(arrays.values()), _Workspace(), dict[str, Binary]()
        last_uses = {each.buffer: layer for layer, _ in calls for each in (*layer.inputs, *layer.outputs)}
        for layer, scheduled in calls:
            symbol, binary, has_waited = self._compiled(scheduled, is_first)
            parts[symbol], is_first = binary, is_first and not has_waited
            values, signature = [*layer.inputs, *layer.outputs], binary.signature
            for value, param in zip(values, signature.params, strict=True):
                arrays[value.buffer] = arrays[value.buffer] if value.buffer in arrays else workspace.take(param)
            scratch = list(map(workspace.take, signature.scratch))
            pairs = zip(
                [*(arrays[each.buffer] for each in values), *scratch], signature.params + signature.scratch, strict=True
            )
            launches.append((symbol, list(pairs)))
            workspace.release([*scratch, *(arrays[each.buffer] for each in values if last_uses[each.buffer] is layer)])

        updated = {value.buffer for layer, _ in calls for value in layer.updated}
        roles = ["input"] * len(inputs) + ["inout" if each.buffer in updated else "output" for each in outputs]
        params = [_param(*each) for each in zip(given, roles, strict=True)] + [
            _param(e, "output") for e in workspace.arrays
        ]
        signatures = [each.signature for each in parts.values()]
        signature = Signature(tuple(params), (), signatures[0].architecture, max(each.alignment for each in signatures))
        func = _calling(launches, [*given, *workspace.arrays])
        whole = generate(Program(func, PIPELINE, signature), self._target)
        whole = replace(whole, origin=whole.digest())  # its symbols are the digests of its parts
        for part in parts.values():
            whole.module.import_module(part.module)
        return Kernel(whole), len(workspace.arrays)

    def _compiled(self, func: tirx.PrimFunc, is_first: bool) -> tuple[str, Binary, bool]:
        """Until a launch has waited, whatever came before the run may still be writing the weights."""
        if (key := (func, is_first and SETTLED in func.attrs)) not in self._built:
            program = lower(func.without_attr(SETTLED) if is_first else func, self._target)
            symbol = "layer_" + hashlib.sha256(tvm.ir.save_json(program.func).encode()).hexdigest()[:12]
            self._built[key] = symbol, generate(program, self._target, symbol), program.has_waited
        return self._built[key]


class _Workspace:
    """An array is used again as soon as its last reader has been launched, since each kernel waits before it writes."""

    def __init__(self) -> None:
        self.arrays, self._taken = list[Buffer](), set[Buffer]()

    def take(self, param: Param) -> Buffer:
        wanted = _array(param.shape or (), param.dtype)
        free = (each for each in self.arrays if each not in self._taken and _bytes(each) == _bytes(wanted))
        if (found := next(free, None)) is None:
            self.arrays.append(found := wanted)
        self._taken.add(found)
        return found

    def release(self, arrays: Sequence[Buffer]) -> None:
        self._taken.difference_update(arrays)


def _calling(launches: Sequence[LayerCall], arrays: Sequence[Buffer]) -> tirx.PrimFunc:
    """An array that needs no other shape is passed on for its layers to check, as LLVM takes 30 ms for each check.

    A call that a late layer refuses can be made again, since a run never reads what it then overwrites.
    """
    uses = (use for _, pairs in launches for use in pairs)
    reshaped = {array for array, param in uses if (shape_of(array), dtype_of(array)) != (param.shape, param.dtype)}
    code, handles = Code(), {each: tvm.ir.Var("array", "handle") for each in arrays if each not in reshaped}
    for symbol, pairs in launches:
        code.do(tirx.call_packed(symbol, *(handles[x] if x in handles else _tensor(x, param) for x, param in pairs)))
    return tirx.PrimFunc([handles.get(each, each) for each in arrays], code.body())


def _array(shape: Sequence, dtype: str) -> Buffer:
    return new_buffer("array", [cast("int64", int(each)) for each in shape], dtype, data_alignment=16)


def _bytes(array: Buffer) -> int:
    return size_of(array) * bytes_of(dtype_of(array))


def _param(array: Buffer, role: Any) -> Param:
    return Param("array", shape_of(array), dtype_of(array), role)


def _tensor(array: Buffer, param: Param) -> Expr:
    """The array's memory, with the parameter's shape and type."""
    shape = tirx.tvm_stack_make_shape(*(cast("int64", int(each)) for each in param.shape or (1,)))
    return tirx.tvm_stack_make_array(array.data, shape, 0, len(param.shape or ()), tirx.const(0, param.dtype), 0)
