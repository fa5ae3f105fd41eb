"""Compares a large output with its right value on the GPU, where copying it back would outlast the trial."""

import numpy as np
import tvm
from tvm import tirx

from ...codegen.compiler import generate
from ...codegen.cta import Cta
from ...codegen.emit import Code, new_buffer
from ...codegen.host import PIPELINE, Program
from ...ir.expressions import cast
from ...runtime.signature import Signature
from ...runtime.target import gpu_architecture, parse_target
from .reference import Expected

DTYPES = ("float16", "float32")
_CTAS, _THREADS = 128, 512


class GpuDifference:
    def __init__(self, expected: Expected, got: tvm.runtime.Tensor) -> None:
        target = parse_target({"kind": "cuda", "arch": "sm_" + got.device.compute_version.replace(".", "")})
        program = _program(str(got.dtype), gpu_architecture(target))
        self._function = generate(program, target).module["main"]
        self._got = got._create_view((got.numel(),))
        self._right = tvm.runtime.tensor(expected.flat, got.device)
        self._squares = tvm.runtime.empty((_CTAS * _THREADS,), "float32", got.device)

    def squares(self) -> float:
        self._function(self._got, self._right, self._squares)
        return float(self._squares.numpy().sum(dtype=np.float64))


def _program(dtype: str, architecture: str | None) -> Program:
    size, host, cta = tvm.ir.Var("size", "int64"), Code(), Cta({"all": _CTAS}, {}, _THREADS)
    got, right = new_buffer("got", [size], dtype), new_buffer("right", [size], "float32")
    squares, total = new_buffer("squares", [_CTAS * _THREADS], "float32"), cta.registers("total", 1)
    me = cta.in_grid["all"] * _THREADS + cta.thread
    cta.store(total, 0, 0)
    with cta.loop_of(tirx.ForKind.SERIAL, "step", size // (_CTAS * _THREADS) + 1) as step:
        i = cta.let("i", cast("int64", step) * (_CTAS * _THREADS) + cast("int64", me))
        with cta.when(i < size), cta.when(tirx.Not(tirx.isnan(right[i]))):
            difference = cta.let("difference", cast("float32", got[i]) - right[i])
            cta.store(total, 0, total[0] + difference * difference)
    cta.store(squares, me, total[0])
    host.add(cta.finish(1))
    func = tirx.PrimFunc([got, right, squares], host.body()).with_attr("global_symbol", "main")
    return Program(func, PIPELINE, Signature((), (), architecture, 16), "squared error")
