"""NaNs, infinities, zeros and tiny numbers give what they do in NumPy."""

import functools
import itertools
import re

import numpy as np
import pytest
import scipy.sparse
import scipy.special
import tvm
from numpy.testing import assert_allclose, assert_array_equal
from programs import HOPPER
from sparse_sampling import Sample, extreme

import tvm_dsm
from tvm_dsm.sparse import compute

each_device = pytest.mark.parametrize("target", ["llvm", pytest.param(HOPPER, marks=pytest.mark.gpu)])

SPECIAL = [np.nan, np.inf, -np.inf, 0.0, 3e-9, 1.0, -2.5, 1e30]
GPU_NAN = np.uint32(0x7FFFFFFF).view(np.float32)
IN_NUMPY = {
    **{name: getattr(np, name) for name in ("abs", "exp", "log", "sqrt", "tanh")},
    "max": np.maximum,
    "min": np.minimum,
    "relu": lambda x: np.maximum(x, 0),
    "sigmoid": scipy.special.expit,
    "silu": lambda x: x * scipy.special.expit(x),
    "gelu": lambda x: x * scipy.special.ndtr(x),
}


def run(kernel, target, *arrays):
    device = tvm.cpu() if target == "llvm" else tvm.cuda()
    return kernel(*(tvm.runtime.tensor(each, device) for each in arrays)).numpy()


@each_device
@pytest.mark.parametrize(
    ("epilogue", "dtype"),
    [
        *((f"{name}(s) * b", "float32") for name in ("tanh", "relu", "silu", "sigmoid", "log")),
        *((text, "float32") for text in ("max(s, b)", "min(s, b)", "s + (b - b)", "s + b - b", "s / (b - b)")),
        *((text, "float32") for text in ("0 * s + b", "s + 0 * b", "s / 0 - b", "0 / s * b", "s / 1e-40 * b")),
        *((text, "float64") for text in ("1e-20 * s / b", "tanh(s) - gelu(b)", "(1 - 1) * s + b / (2 - 2)")),
    ],
)
def test_an_epilogue_on_each_pair_of_special_values(target, epilogue, dtype):
    s, b = np.array(list(itertools.product(SPECIAL, repeat=2)), dtype).T.reshape(2, 2, -1).copy()
    with np.errstate(all="ignore"):
        expected = eval(epilogue, {**IN_NUMPY, "s": s, "b": b})
    words = {"s": "(A[i,k] * S[k,j])", "b": "B[i,j]"}
    text = "C[i,j] = " + re.sub(r"\b[sb]\b", lambda match: words[match[0]], epilogue)
    mod = compute(text, A=scipy.sparse.eye_array(2), S=s, B=b, dtype=dtype)
    got = run(tvm_dsm.tune(mod, target, max_trials=0, space={"format": "csr"}).build(), target, s, b)
    assert_allclose(got, expected, rtol=1e-5 if dtype == "float32" else 1e-12)


@pytest.mark.parametrize(
    ("target", "pins"),
    [
        *(("llvm", {"format": name}) for name in ("csr", "sell", "bcsr")),
        *(
            pytest.param(HOPPER, pins, marks=[pytest.mark.gpu, pytest.mark.digest])
            for pins in ({"format": "sell"}, {"format": "csr", "sharers": 64}, {"cluster": 4, "bucket": 2})
        ),
    ],
)
@pytest.mark.parametrize("op", ["max", "min"])
def test_a_nan_survives_a_reduction(op, target, pins):
    rng = np.random.default_rng(0)
    stored, b = rng.random((20, 900)) < rng.random((20, 1)) ** 4, rng.standard_normal((900, 24), np.float32)
    b[rng.integers(900, size=12), np.arange(12)] = np.nan
    mod = compute(f"C[i,j] = {op}(A[i,k] * B[k,j])", A=scipy.sparse.csr_array(stored), B=b)
    expected = extreme(getattr(np, op), {"max": -np.inf, "min": np.inf}[op], np.stack([b] * 20).astype(float), stored)
    case = Sample(mod, target, [b], expected).with_random_plan(0, **pins)
    case.check(tvm_dsm.build(case.sch, target))


@pytest.mark.parametrize("name", ["sell", "bcsr"])
def test_each_row_of_a_vector_has_its_own_intermediates(name):
    a, (x, z) = np.tri(20), np.random.default_rng(0).random((2, 20))
    mod = compute("y[i] = relu(A[i,k] * (x[k] - z[k]) / z[i])", A=scipy.sparse.csr_array(a), x=x, z=z)
    case = Sample(mod, "llvm", [x, z], np.maximum(a @ (x - z) / z, 0)).with_random_plan(0, format=name)
    case.check(tvm_dsm.build(case.sch, "llvm"))


@each_device
def test_a_nan_survives_a_dense_maximum(target):
    b = np.array([[9, np.nan, 1], [9, 2, 1]])
    mod = compute("y[i] = A[i,k] * max(B[k,h])", A=scipy.sparse.eye_array(2), B=b)
    assert_array_equal(run(tvm_dsm.tune(mod, target, max_trials=0).build(), target, b), [np.nan, 9])


@pytest.mark.parametrize("text", ["C[i,j] = A[i,k] * B[k,j]", "D[i,k] = A[i,k] * B[k,j] * B[i,j]"])
@pytest.mark.parametrize("runs", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_the_gpus_own_nan_survives_tf32(text, runs):
    a, b = scipy.sparse.csr_array(np.tri(32, dtype="float32")), np.ones((32, 32), "float32")
    b[20, 3], b[25, 4] = GPU_NAN, np.uint32(0x7F800001).view(np.float32)
    mod = compute(text, A=a, B=b)
    kernel = tvm_dsm.tune(mod, HOPPER, max_trials=0, allow_tf32=True, space={"tensor_cores": 2}).build()
    assert "tf32" in kernel.source
    if runs:
        with np.errstate(invalid="ignore"):
            assert_array_equal(run(kernel, HOPPER, b), a @ b if text[0] == "C" else (b @ b.T)[a.nonzero()])


def test_a_gpu_without_bfloat16_rounds_no_nan_of_its_own():
    mod = compute("y[i] = A[i,k] * x[k]", A=scipy.sparse.eye_array(2), x=(2,), dtype="bfloat16")
    assert str(0x7FC00000) in tvm_dsm.tune(mod, "cuda -arch=sm_75", max_trials=0).build().source


@pytest.mark.parametrize("name", ["relu", "silu", "gelu"])
def test_nested_functions_take_code_in_proportion(name):
    text, x = f"y[i] = {f'{name}(' * 35}A[i,k] * x[k]{')' * 35}", np.array([-1, np.nan, 7])
    mod = compute(text, A=scipy.sparse.eye_array(3), x=x)
    assert len(mod["main"].script()) < 20_000
    expected = functools.reduce(lambda y, _: IN_NUMPY[name](y), range(35), x)
    assert_allclose(tvm_dsm.tune(mod, "llvm", max_trials=0).build()(x), expected, rtol=1e-12)


@pytest.mark.parametrize(
    ("text", "operands", "meaning"),
    [
        ("D[i,j] = A[i,j] * B[i,k] * B[k,j]", {}, lambda a, b: (a * (b @ b)).ravel()),
        ("C[i,j] = alpha * A[i,k] * B[k,j] + B[i,j] + 1 / (1 / 0)", {"alpha": 0.0}, lambda a, b: b),
    ],
)
def test_it_tunes(text, operands, meaning):
    a, b = np.arange(1.0, 33).reshape(2, 4, 4)
    result = tvm_dsm.tune(compute(text, A=scipy.sparse.csr_array(a), B=b, **operands), "llvm", max_trials=1)
    assert result.measured
    assert_array_equal(result.build()(b), meaning(a, b))
