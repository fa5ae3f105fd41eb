"""Functions of several stages, written in TE and in NumPy at once."""

import math
import random
from dataclasses import dataclass

import numpy as np
import programs
import pytest
import scipy.special
import tvm
from programs import HOPPER, numpy_dtype
from sampling import random_plan
from tvm import te, topi
from tvm.s_tir import Schedule

import tvm_dsm
from tvm_dsm.codegen.stock import stock_schedule
from tvm_dsm.dense.lowering import Call, with_parts
from tvm_dsm.dense.partition import partition
from tvm_dsm.dense.recognition import read_stages
from tvm_dsm.ir.loops import private_copy
from tvm_dsm.meta_schedule_rules.row_family import RowSpace
from tvm_dsm.runtime.target import parse_target
from tvm_dsm.schedule import as_serial
from tvm_dsm.space.choice import apply


@dataclass
class Value:
    tensor: te.Tensor
    array: np.ndarray
    """In float64, rounded wherever the tensor is."""

    @property
    def shape(self):
        return self.array.shape


def wide(value):
    return topi.cast(value.tensor, "float32")


class Function:
    def __init__(self, seed=0, dtype="float16", rows=None):
        """A variable stands for `rows` in the TE, if given."""
        self._rows = {rows: tvm.ir.Var("M", "int32")}
        self.dtype, self.params, self.outputs, self._random = dtype, [], [], np.random.default_rng(seed)

    def input(self, *shape, scale=1.0, mean=0.0, dtype=None):
        array = (mean + scale * self._random.standard_normal(shape)).astype(numpy_dtype(dtype or self.dtype))
        self.params.append(
            Value(
                te.placeholder([self._rows.get(n, n) for n in shape], dtype or self.dtype, f"P{len(self.params)}"),
                array,
            )
        )
        return Value(self.params[-1].tensor, array.astype(np.float64))

    def returning(self, *outputs):
        self.outputs = outputs
        self.mod = programs.module(*(each.tensor for each in (*self.params, *outputs)))
        return self

    def rounded(self, value):
        return Value(
            topi.cast(value.tensor, self.dtype), value.array.astype(numpy_dtype(self.dtype)).astype(np.float64)
        )

    def product(self, x, w, transposed=False):
        """Both may have the same leading axes."""
        k, lead = te.reduce_axis((0, x.shape[-1]), "k"), len(w.shape) - 2

        def element(*at):
            weight = w.tensor(*at[:lead], *((k, at[-1]) if transposed else (at[-1], k)))
            return te.sum(x.tensor(*at[:-1], k).astype("float32") * weight.astype("float32"), k)

        array = x.array @ (w.array if transposed else w.array.swapaxes(-1, -2))
        return Value(te.compute((*x.tensor.shape[:-1], array.shape[-1]), element, name="product"), array)

    def linear(self, x, cols, transposed=False, bias=False, batched=False, dtype=None):
        shape = (*x.shape[:-2] * batched, *((x.shape[-1], cols) if transposed else (cols, x.shape[-1])))
        y = self.product(x, self.input(*shape, scale=x.shape[-1] ** -0.5, dtype=dtype), transposed)
        return self.add(y, self.input(cols)) if bias else y

    def add(self, a, b):
        return Value(topi.add(wide(a), wide(b)), a.array + b.array)

    def times(self, a, b):
        if isinstance(b, float):
            return Value(topi.multiply(wide(a), b), a.array * b)
        return Value(topi.multiply(wide(a), wide(b)), a.array * b.array)

    def activated(self, x, name="silu"):
        in_te, in_numpy = programs.ACTIVATIONS[name]
        return Value(
            te.compute(x.tensor.shape, lambda *at: in_te(x.tensor(*at).astype("float32")), name), in_numpy(x.array)
        )

    def gated(self, x, cols):
        return self.times(self.activated(self.linear(x, cols)), self.linear(x, cols))

    def rms_norm(self, x):
        floats = wide(x)
        scale = topi.rsqrt(topi.sum(floats * floats, -1, True) / x.shape[-1] + 1e-5)
        y = Value(floats * scale, x.array / np.sqrt((x.array**2).mean(-1, keepdims=True) + 1e-5))
        return self.times(y, self.input(x.shape[-1], scale=0.1, mean=1))

    def layer_norm(self, x):
        floats = wide(x)
        centred = Value(floats - topi.sum(floats, -1, True) / x.shape[-1], x.array - x.array.mean(-1, keepdims=True))
        return self.add(self.rms_norm(centred), self.input(x.shape[-1], scale=0.1))

    def softmax(self, x):
        return Value(topi.nn.softmax(wide(x)), scipy.special.softmax(x.array, -1))

    def transposed(self, x, *axes):
        return Value(topi.transpose(x.tensor, axes or None), x.array.transpose(axes or None))

    def reshaped(self, x, *shape):
        return Value(topi.reshape(x.tensor, shape), x.array.reshape(shape))

    def columns(self, x, start, end):
        return Value(
            te.compute((*x.shape[:-1], end - start), lambda *at: x.tensor(*at[:-1], at[-1] + start)),
            x.array[..., start:end],
        )

    def heads(self, x, count):
        return self.transposed(self.reshaped(x, x.shape[0], count, x.shape[1] // count), 1, 0, 2)

    def merged(self, x):
        return self.reshaped(self.transposed(x, 1, 0, 2), x.shape[1], x.shape[0] * x.shape[2])

    @property
    def arrays(self):
        """The inputs, and then outputs that are NaN."""
        outputs = (np.full(each.shape, np.nan, numpy_dtype(str(each.tensor.dtype))) for each in self.outputs)
        return [*(each.array for each in self.params), *outputs]

    def check(self, arrays):
        tolerance = {"float16": 2e-3, "bfloat16": 1.6e-2, "float32": 1e-5}[self.dtype]
        for got, want in zip(arrays[len(self.params) :], self.outputs, strict=True):
            error = np.asarray(got, np.float64).reshape(want.shape) - want.array
            assert np.linalg.norm(error) <= tolerance * np.linalg.norm(want.array)
            assert np.abs(error).max() <= 8 * tolerance * np.abs(want.array).max()

    def check_kernel(self, kernel, device):
        kernel(*(tensors := [tvm.runtime.tensor(each, device) for each in self.arrays]))
        self.check([each.numpy() for each in tensors])

    def check_calls_on_cpu(self, calls):
        """Runs the loops of each scheduled part in turn."""
        arrays = dict(enumerate(self.arrays))
        for call in calls:
            kernel = tvm_dsm.build(as_serial(tvm.IRModule({"main": call.func})), "llvm")
            for number, param in zip(call.arrays, kernel.params, strict=True):
                if number not in arrays:
                    arrays[number] = np.full(
                        param.shape, np.nan if "float" in param.dtype else -7, numpy_dtype(param.dtype)
                    )
            kernel(*(arrays[n].reshape(param.shape) for n, param in zip(call.arrays, kernel.params, strict=True)))
        self.check([arrays[i] for i in range(len(self.params) + len(self.outputs))])

    def random_calls(self, seed, cost=None, **pins):
        """A random partition, with a random legal plan for each part."""
        rng, graph = random.Random(seed), read_stages(self.mod["main"])
        numbers, calls = {buffer: i for i, buffer in enumerate(graph.params)}, []
        for part in partition(graph, cost or (lambda func: rng.random())):
            mod = tvm.IRModule({"main": part.func})
            if part.reason:
                sch = stock_schedule(mod, parse_target(HOPPER))
            elif (own := read_stages(part.func)).contractions:
                sch = random_plan(mod, rng, **pins)[1]
            else:
                space = RowSpace(own.stages[0], {})
                sch = apply(space, rng.choice(space.starts()), Schedule(private_copy(mod)))
            calls.append(Call(sch.mod["main"], [numbers.setdefault(each, len(numbers)) for each in part.arrays]))
        return calls

    def random_schedule(self, seed):
        return with_parts(self.mod, self.random_calls(seed))


def sample(seed):
    """Two to six stages on any earlier values. Those that nothing uses are outputs, and so are some others."""
    rng = random.Random(seed)
    f = Function(seed, rng.choice(["float16", "float16", "bfloat16"]))

    def width():
        return rng.choice([rng.randint(9, 60), 8 * rng.randint(2, 24), 16 * rng.randint(1, 12), 64, 64])

    values = [f.input(rng.choice([1, 5, 16, 40, 64, 130]), width())]
    used = set()

    def take(choices):
        used.add(id(value := rng.choice(choices)))
        return value

    def like(x):
        others = [each for each in values if each.shape == x.shape and each is not x]
        return take(others) if others else f.input(*x.shape)

    def by_heads(x):
        count = next(n for n in (4, 3, 2, 1) if x.shape[1] % n == 0)
        return f.merged(
            f.rounded(f.linear(f.heads(x, count), rng.choice([8, 16, 20]), rng.random() < 0.5, batched=True))
        )

    def as_weights(x):
        y = f.product(f.input(x.shape[0], x.shape[1], scale=x.shape[1] ** -0.5), x)
        return f.product(f.rounded(f.times(y, x.shape[0] ** -0.5)), x, transposed=True)

    stages = [
        lambda x: f.linear(x, width(), rng.random() < 0.3, rng.random() < 0.5),
        lambda x: f.activated(f.linear(x, width()), rng.choice(["relu", "silu", "gelu"])),
        lambda x: f.linear(x, 16 * rng.randint(1, 6)),
        lambda x: f.gated(x, width()),
        lambda x: f.add(f.linear(x, x.shape[1]), like(x)),
        lambda x: f.add(f.linear(x, cols := width()), f.times(f.linear(f.rounded(f.linear(x, 8)), cols), 0.5)),
        lambda x: f.linear(f.activated(x), width(), dtype="float32"),
        lambda x: f.times(f.softmax(x), math.sqrt(x.shape[1])),
        lambda x: f.add(f.activated(x, "leaky"), like(x)),
        *(f.rms_norm, f.rms_norm, f.layer_norm, by_heads, as_weights),
    ]
    for _ in range(rng.randint(2, 6)):
        values.append(f.rounded(rng.choice(stages)(take(values + values[-1:] * 3))))

    def laid_out(x):
        can_split = x.shape[1] % 2 == 0 and id(x) not in used
        return rng.choice([x, x, x, f.transposed(x), f.heads(x, 2) if can_split else x])

    return f.returning(*(laid_out(each) for each in values[1:] if id(each) not in used or rng.random() < 0.2))


# It lets the next launch start at once, and copies only after a millisecond.
WRITE_LATE = """
extern "C" __global__ void write_late(char* to, const char* from, long long count) {
  asm volatile("griddepcontrol.launch_dependents;");
  long long start = clock64();
  while (clock64() - start < 2000000) {}
  for (long long i = threadIdx.x; i < count; i += blockDim.x) to[i] = from[i];
}"""


def check_with_late_operands(f, kernel):
    """Each input in turn is still being written by the launch before, and the scratch holds another call's values."""
    cupy = pytest.importorskip("cupy")
    write_late = cupy.RawKernel(WRITE_LATE, "write_late")
    for late, param in enumerate(f.params):
        tensors = [tvm.runtime.tensor(each, tvm.cuda()) for each in f.arrays]
        right = tvm.runtime.tensor(param.array, tvm.cuda())
        tensors[late].copyfrom(np.full_like(param.array, 0 if param.array.dtype.kind in "iub" else np.nan))
        kernel(*tensors)
        write_late((1,), (1024,), (tensors[late].data_ptr(), right.data_ptr(), param.array.nbytes))
        kernel(*tensors)
        f.check([each.numpy() for each in tensors])
