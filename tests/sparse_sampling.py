"""Seeded sparse problems, each with its meaning in dense NumPy and a random legal plan."""

import random
from dataclasses import dataclass

import numpy as np
import scipy.sparse
import scipy.special
import tvm
from programs import HOPPER, numpy_dtype
from tvm.s_tir import Schedule

import tvm_dsm
from tvm_dsm.errors import ScheduleError
from tvm_dsm.ir.loops import private_copy
from tvm_dsm.meta_schedule_rules import SparseFormats
from tvm_dsm.runtime.target import parse_target
from tvm_dsm.search.family import Options
from tvm_dsm.space.choice import Choice, apply


def extreme(function, start, terms, stored):
    """Over axis 1, on the stored entries only. An empty row gives 0."""
    return np.where(stored.any(1)[:, None], function(terms, 1, where=stored[..., None], initial=start), 0)


# The text, the indices of A and of the dense operands, and the meaning given A, its pattern S, and those operands.
EXPRESSIONS = [
    ("y[i] = A[i,k] * x[k]", "ik k", lambda a, s, x: a @ x),
    ("y[i] = A[k,i] * x[k]", "ki k", lambda a, s, x: a.T @ x),
    ("r[i] = b[i] - A[i,k] * x[k]", "ik i k", lambda a, s, b, x: b - a @ x),
    ("C[i,j] = A[i,k] * B[k,j]", "ik kj", lambda a, s, b: a @ b),
    ("C[i,j] = A[i,k] * B[k,j]", "ik kj", lambda a, s, b: a @ b),
    ("C[i,j] = B[k,j] * A[k,i]", "ki kj", lambda a, s, b: a.T @ b),
    ("C[j,i] = B[j,k] * A[i,k]", "ik jk", lambda a, s, b: b @ a.T),
    ("C[i,j] = relu(0.5 * A[i,k] * B[k,j] + b[j])", "ik kj j", lambda a, s, x, b: np.maximum(0.5 * a @ x + b, 0)),
    ("C[h,i,j] = A[i,k] * B[h,k,j]", "ik hkj", lambda a, s, b: a @ b),
    ("C[i,h,j] = A[h,i,k] * B[k,h,j]", "hik khj", lambda a, s, b: np.einsum("hik,khj->ihj", a, b)),
    ("C[i,j] = A[i,k,l] * B[k,j] * D[l,j]", "ikl kj lj", lambda a, s, b, d: np.einsum("ikl,kj,lj->ij", a, b, d, optimize=True)),
    ("C[i,l,j] = A[i,l,k] * U[k,j]", "ilk kj", lambda a, s, u: a @ u),
    ("C[i,j] = max(A[i,k] * B[k,j])", "ik kj", lambda a, s, b: extreme(np.max, -np.inf, a[..., None] * b, s)),
    ("C[i,j] = min(A[i,k] + B[k,j])", "ik kj", lambda a, s, b: extreme(np.min, np.inf, a[..., None] + b, s)),
    ("y[i] = sum(sigmoid(A[i,k]) * x[k]) / 3", "ik k", lambda a, s, x: (s * scipy.special.expit(a)) @ x / 3),
    ("y[i] = A[i,k] * B[k,h] * w[h]", "ik kh h", lambda a, s, b, w: a @ b @ w),
    ("t = x[i] * A[i,k] * x[i]", "ik i", lambda a, s, x: x * x @ a.sum(1)),
    ("D[i,k] = A[i,k] * B[i,j] * C[k,j]", "ik ij kj", lambda a, s, b, c: (a * (b @ c.T))[s]),
    ("D[i,k] = A[i,k] * B[i,j] * C[k,j]", "ik ij kj", lambda a, s, b, c: (a * (b @ c.T))[s]),
    ("D[h,i,k] = A[i,k] * tanh(B[h,i,j] * C[h,j,k] / 9)", "ik hij hjk", lambda a, s, b, c: (a * np.tanh(b @ c / 9))[:, s]),
    ("D[i,k] = A[i,k] * gelu(u[i] + v[k])", "ik i k", lambda a, s, u, v: (a * (z := u[:, None] + v) * scipy.special.ndtr(z))[s]),
]  # fmt: skip


def pattern(rng, shape):
    kind = rng.choice(["uniform", "skewed", "blocks"])
    if kind == "blocks":
        coarse = rng.random([-(-n // 4) for n in shape]) < 0.2
        return coarse[np.ix_(*(np.arange(n) // 4 for n in shape))] & (rng.random(shape) < 0.9)
    density = rng.random((shape[0],) + (1,) * (len(shape) - 1)) ** 8 if kind == "skewed" else rng.choice([0.02, 0.3])
    return rng.random(shape) < density


@dataclass
class Sample:
    mod: tvm.IRModule
    target: str
    dense: list
    expected: np.ndarray
    plan: object = None
    sch: Schedule = None

    def check(self, kernel):
        out = kernel.params[-1]
        device = tvm.cpu() if self.target == "llvm" else tvm.cuda()
        arrays = (*self.dense, np.full(out.shape, np.nan, numpy_dtype(out.dtype)))
        got = kernel(*(tvm.runtime.tensor(array, device) for array in arrays)).numpy().astype(np.float64)
        tolerance = {"float64": 1e-12, "float32": 1e-5, "float16": 1e-3, "bfloat16": 8e-3}[out.dtype]
        scale = np.abs(self.expected[np.isfinite(self.expected)]).max(initial=0)
        np.testing.assert_allclose(got, self.expected, rtol=tolerance, atol=tolerance * scale, strict=True)

    def with_random_plan(self, seed, **pins):
        rng = random.Random(seed)
        space = SparseFormats().family(self.mod, parse_target(self.target), Options(pins)).space
        while True:
            sketch = rng.choice([name for name in space.sketches for _ in range(1 + 2 * ("+" in name))])
            for _ in range(100):
                choice = Choice.of(sketch, {name: rng.choice(v) for name, v in space.sketches[sketch].items()})
                try:
                    self.plan = space.plan(choice)
                except ScheduleError:
                    continue
                self.sch = apply(
                    space, choice, Schedule(tvm.IRModule(private_copy(self.mod).functions, self.mod.attrs))
                )
                return self


def module(text, matrix, dtype, arrays):
    names = dict.fromkeys(word[-1] for word in text.partition("=")[2].split("[")[:-1] if word[-1] != "A")
    return tvm_dsm.sparse.compute(text, A=matrix, dtype=dtype, **dict(zip(names, arrays, strict=True)))


def sample(seed, target):
    rng = np.random.default_rng(seed)
    text, indices, meaning = EXPRESSIONS[seed % len(EXPRESSIONS)]
    sparse, *dense = indices.split()
    extents = {
        "i": rng.integers(1, 90),
        "k": rng.integers(1, 700 // len(sparse) ** 2 * 3),
        "l": rng.integers(1, 9),
        "h": 3,
    }
    extents["j"] = rng.choice([1, 7, 24, 64, 100, 256, 264])
    dtype = rng.choice(["float32", "float32", "float16", "float16", "float64", "bfloat16"])

    def normal(axes):
        return rng.standard_normal([extents[axis] for axis in axes]).astype(numpy_dtype(dtype))

    stored = pattern(rng, [extents[axis] for axis in sparse])
    a, arrays = normal(sparse).astype(np.float64) * stored, list(map(normal, dense))
    matrix = scipy.sparse.coo_array((a[stored], stored.nonzero()), shape=a.shape)
    mod = module(text, matrix, dtype, arrays)
    expected = np.asarray(meaning(a, stored, *(array.astype(np.float64) for array in arrays)))
    return Sample(mod, target, arrays, expected).with_random_plan(seed)


def dense_sample(seed):
    """For the dense format. Every third has infinities and a NaN, which only the stored entries may meet."""
    rng = np.random.default_rng(seed)
    text, indices, meaning = EXPRESSIONS[(3, 5, 7, 11)[seed % 4]]
    sparse, *dense = indices.split()
    extents = {
        "i": rng.integers(1, 300),
        "k": rng.choice([5, 64, 700, 3001]),
        "l": 2,
        "j": rng.choice([8, 72, 256, 520]),
    }
    dtype = rng.choice(["float16", "bfloat16"])
    a, *arrays = (
        rng.standard_normal([extents[n] for n in axes]).astype(numpy_dtype(dtype)) for axes in (sparse, *dense)
    )
    stored = rng.random(a.shape) < 0.3
    matrix = scipy.sparse.coo_array((a[stored].astype(float), stored.nonzero()), shape=a.shape)
    expected = meaning(a.astype(float) * stored, stored, *(array.astype(float) for array in arrays))
    if seed % 3 == 0 and "relu" not in text:
        arrays[0][0, :3], arrays[0][-1, 5], arrays[0][2, -1] = np.inf, np.nan, -np.inf
        rows = matrix.T if sparse == "ki" else matrix.reshape(-1, extents["k"])
        expected = (rows @ arrays[0].astype(float)).reshape(expected.shape)
    mod = module(text, matrix, dtype, arrays)
    return Sample(mod, HOPPER, arrays, expected).with_random_plan(seed, format="dense")
