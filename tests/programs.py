"""Chains in the many ways that users write them, each with its meaning in plain NumPy."""

from collections.abc import Callable
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import scipy.special
import tvm
from tvm import te, topi

import tvm_dsm
from tvm_dsm.ir.loops import entry
from tvm_dsm.schedule import as_serial

HOPPER = "cuda -arch=sm_90a"

ACTIVATIONS = {
    "relu": (lambda x: te.max(x, 0.0), lambda x: np.maximum(x, 0)),
    "silu": (lambda x: x * te.sigmoid(x), lambda x: x * scipy.special.expit(x)),
    "gelu": (lambda x: 0.5 * x * (1 + te.erf(x * 0.5**0.5)), lambda x: 0.5 * x * (1 + scipy.special.erf(x * 0.5**0.5))),
    "gelu_tanh": (
        lambda x: 0.5 * x * (1 + te.tanh(0.79788456 * (x + 0.044715 * te.power(x, 2.0) * x))),
        lambda x: 0.5 * x * (1 + np.tanh(0.79788456 * (x + 0.044715 * x**3))),
    ),
    "leaky": (lambda x: te.if_then_else(x > 0, x, 0.1 * x), lambda x: np.where(x > 0, x, 0.1 * x)),
    # Not a number at zero, which is what a tile holds beyond the last column.
    "softsign": (lambda x: x * x / (te.abs(x) + x * x), lambda x: x * x / (np.abs(x) + x * x)),
}


def numpy_dtype(dtype):
    return np.dtype(getattr(ml_dtypes, dtype, dtype))


@dataclass
class Program:
    mod: tvm.IRModule
    meaning: Callable
    dtype: str

    def inputs(self, seed=0):
        rng = np.random.default_rng(seed)
        arrays = []
        for param in list(entry(self.mod).params)[:-1]:
            shape = [int(extent) for extent in param.shape]
            scale = max(shape) ** -0.5 if param.name.startswith("W") else 1
            arrays.append((rng.standard_normal(shape) * scale).astype(numpy_dtype(str(param.dtype))))
        return arrays

    def reference(self, arrays):
        return self.meaning(*(array.astype(np.float64) for array in arrays))

    def check(self, got, arrays):
        want = self.reference(arrays)
        got = np.asarray(got).astype(np.float64)
        assert got.shape == want.shape
        tolerance = {"float16": 1e-3, "bfloat16": 8e-3, "float32": 1e-5}[self.dtype]
        assert np.linalg.norm(got - want) <= tolerance * np.linalg.norm(want)
        assert np.abs(got - want).max() <= 4 * tolerance * np.abs(want).max()


def module(*tensors):
    return tvm.IRModule({"main": te.create_prim_func(list(tensors))})


def product(x, w, name, transposed=False):
    k = te.reduce_axis((0, x.shape[-1]), "k")

    def element(*at):
        weight = w[k, at[-1]] if transposed else w[at[-1], k]
        return te.sum(x(*at[:-1], k).astype("float32") * weight.astype("float32"), k)

    return te.compute((*x.shape[:-1], w.shape[int(transposed)]), element, name=name)


def chain(
    m, n, k, out=None, *, gate=None, activation="relu", dtype="float16", transposed=False, bias=False,
    residual=False, out_dtype=None,
):  # fmt: skip
    """`m` may be a tuple of batch axes. Without `out` it is a single GEMM. `gate` is "apart" or "packed"."""
    batch = m if isinstance(m, tuple) else (m,)
    in_te, in_numpy = ACTIVATIONS[activation]
    params = {"X": te.placeholder((*batch, k), dtype, "X")}

    def weights(name, rows, cols):
        params[name] = te.placeholder((cols, rows) if transposed else (rows, cols), dtype, name)
        return params[name]

    def added(value, name, shape):
        params[name] = te.placeholder(shape, dtype, name)
        return topi.add(value, topi.cast(params[name], "float32"))

    width = 2 * n if gate == "packed" else n
    first = product(params["X"], weights("W1", width, k), "first", transposed)
    first = added(first, "B1", (width,)) if bias else first
    up = product(params["X"], weights("Wu", n, k), "up", transposed) if gate == "apart" else None

    def activate(*at):
        factor = up(*at) if gate == "apart" else first(*at[:-1], at[-1] + n) if gate else 1.0
        return in_te(first(*at)) * factor

    y = te.compute((*batch, n), activate, name="hidden")
    if out:
        y = product(topi.cast(y, dtype), weights("W2", out, n), "down", transposed)
        y = added(y, "B2", (out,)) if bias else y
    y = added(y, "R", tuple(y.shape)) if residual else y
    y = y if out_dtype == "float32" else topi.cast(y, dtype)

    def meaning(*arrays):
        a = dict(zip(params, arrays, strict=True))
        w = {name: array if transposed else array.T for name, array in a.items()}
        first = a["X"] @ w["W1"] + a.get("B1", 0)
        y = in_numpy(first[..., :n]) * (a["X"] @ w["Wu"] if gate == "apart" else first[..., n:] if gate else 1)
        if out:
            y = y.astype(numpy_dtype(dtype)).astype(np.float64) @ w["W2"] + a.get("B2", 0)
        return y + a.get("R", 0)

    return Program(module(*params.values(), y), meaning, dtype)


def softmax(rows, cols):
    x = te.placeholder((rows, cols), "float32", "X")
    k, j = te.reduce_axis((0, cols), "k"), te.reduce_axis((0, cols), "j")
    peak = te.compute((rows,), lambda i: te.max(x[i, k], k), name="peak")
    exp = te.compute(x.shape, lambda i, c: te.exp(x[i, c] - peak[i]), name="exp")
    total = te.compute((rows,), lambda i: te.sum(exp[i, j], j), name="total")
    y = te.compute(x.shape, lambda i, c: exp[i, c] / total[i], name="Y")
    return Program(module(x, y), lambda x: scipy.special.softmax(x, axis=1), "float32")


def run(kernel, arrays, device):
    """The kernel's output, which starts as NaN."""
    out = kernel.params[-1]
    tensors = [tvm.runtime.tensor(a, device) for a in (*arrays, np.full(out.shape, np.nan, numpy_dtype(out.dtype)))]
    return kernel(*tensors).numpy()


def check_on_gpu(program, kernel):
    arrays = program.inputs()
    program.check(run(kernel, arrays, tvm.cuda()), arrays)


def check_on_cpu(program, sch):
    arrays = program.inputs()
    program.check(run(tvm_dsm.build(as_serial(sch.mod), "llvm"), arrays, tvm.cpu()), arrays)
