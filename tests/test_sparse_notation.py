import numpy as np
import pytest
import scipy.sparse
import tvm

import tvm_dsm
from tvm_dsm.errors import ExpressionError
from tvm_dsm.sparse import compute

A = scipy.sparse.csr_array(np.array([[1.0, 2, 0], [0, 0, 3]]))


@pytest.mark.parametrize(
    ("text", "operands", "message", "points_at"),
    [
        ("y[i] = A[i,k] * x[k", {"x": (3,)}, "Expected ], but found the end", ""),
        ("y[i] = A[i,k] x[k]", {"x": (3,)}, r"Expected \+, -, \* or /", "x[k]"),
        ("y[i] += A[i,k]", {}, "Expected =", "+= A[i,k]"),
        ("y[i] = A[i,0]", {}, "Expected an index", "0]"),
        ("y[i] = A[i,k] * z[k]", {}, "z is not given", "z[k]"),
        ("y[i] = A[i,k] * x[k]", {"x": (4,)}, "k runs over 4 in x, but 3 in A", "x[k]"),
        ("y[i] = A[i,k] * x[k]", {"x": (3, 1)}, "x has 2 axes, but 1", "x[k]"),
        ("y[i] = y[i] + A[i,k]", {}, "y is not given", "y[i] + A[i,k]"),
        ("y[i,j] = A[i,k]", {}, "j is on the left only", "y[i,j] = A[i,k]"),
        ("y[i] = cosh(A[i,k])", {}, "Unknown function cosh", "cosh(A[i,k])"),
        ("y[i] = __import__('os')", {}, "Unknown function", "__import__('os')"),
        ("y[i] = A[i,k] + x[k]", {"x": (3,)}, "where A stores nothing", "A[i,k] + x[k]"),
        ("D[i,k] = A[i,k] + 1", {}, "would be dense", "A[i,k] + 1"),
        ("D[k,i] = A[i,k]", {}, "index it by i,k", "D[k,i] = A[i,k]"),
        ("y[i] = max(x[i]) * A[i,k]", {"x": (2,)}, "no index to reduce", "max(x[i]) * A[i,k]"),
        ("y[i] = relu(A[i,k] * x[k]) * (A[i,k] * x[k])", {"x": (3,)}, "cross brackets", "* (A[i,k] * x[k])"),
        ("y[i] = (A[i,k] * x[k]) * (A[i,k] * x[k])", {"x": (3,)}, "cross brackets", "* (A[i,k] * x[k])"),
        ("y[i] = relu(A[i,k] * x[k]) * A[i,k]", {"x": (3,)}, "cross relu", "relu(A[i,k] * x[k]) * A[i,k]"),
        ("y[i] = tanh(A[i,k] * x[k]) * x[k]", {"x": (3,)}, "cross tanh of A", "tanh(A[i,k] * x[k]) * x[k]"),
        ("y[i] = max(A[i,k] * x[k], -A[i,k])", {"x": (3,)}, "cross max of A", "max(A[i,k] * x[k], -A[i,k])"),
        ("y[i] = A[i,k] * x[k] / A[i,k]", {"x": (3,)}, "cross a division by A", "/ A[i,k]"),
        ("t = abs(A[i,k]) * x[i]", {"x": (2,)}, "different places", "A[i,k]) * x[i]"),
    ],
)
def test_a_mistake_is_pointed_at(text, operands, message, points_at):
    with pytest.raises(ExpressionError, match=message) as caught:
        compute(text, A=A, **operands)
    _, shown, caret = str(caught.value).split("\n")
    assert shown[caret.index("^") :] == points_at


@pytest.mark.parametrize(
    ("text", "operands", "message"),
    [
        ("y[i] = x[i]", {"x": (2,)}, "here none is"),
        ("y[i] = A[i,k]", {"A": A, "x": (3,)}, "x is given"),
        ("y[i] = A[i,k] * x[k]", {"A": A, "x": "3"}, "must be a shape"),
        ("y[i] = A[i,k]", {"A": A, "dtype": "int8"}, "dtype must be"),
        ("y[i,j] = A[i,k] * B[k,j]", {"A": A, "B": (3, 2**40)}, r"2\*\*31"),
        ("y[i] = 1e40 * A[i,k]", {"A": A, "dtype": "float32"}, "too large for float32"),
        ("y[i] = A[i,k] + 1e999", {"A": A}, "too large for float64"),
        ("y[i] = s * A[i,k]", {"A": A, "s": 10**400}, "a finite number"),
        ("y[i] = " + "(" * 100 + "A[i,k]" + ")" * 100, {"A": A}, "nests more"),
        ("y[i] = A[i,k]" + " + 1" * 500, {"A": A}, "at most 500 characters"),
    ],
)
def test_bad_operands_and_sizes_are_refused(text, operands, message):
    with pytest.raises(ExpressionError, match=message):
        compute(text, **operands)


@pytest.mark.parametrize(("own", "dtype"), [("float64", "float64"), ("float32", "float32"), ("int8", "float32")])
def test_the_type_defaults_to_the_matrixs_own(own, dtype):
    assert tvm_dsm.build(compute("y[i] = A[i,k]", A=A.astype(own)), "llvm").params[0].dtype == dtype


def test_scalars_and_the_order_of_operands():
    mod = compute("résultat[i] = beta * b[i] - alpha * A[i,k] * x[k]", A=A, x=(3,), b=(2,), alpha=2, beta=())
    kernel = tvm_dsm.build(mod, "llvm")
    assert [param.name for param in kernel.params] == ["beta", "b", "x", "résultat"]
    assert kernel(np.array(10.0), np.array([1.0, 2]), np.ones(3)).tolist() == [4, 14]


def test_the_logical_function_is_the_dense_product_under_any_format():
    mod = compute("C[i,j] = relu(A[i,k] * B[k,j] - 4)", A=A, B=(3, 5))
    scheduled = tvm_dsm.tune(mod, "llvm", max_trials=0, space={"format": "bcsr"}).schedule.mod
    b, out = np.arange(15.0).reshape(3, 5), tvm.runtime.empty((2, 5), "float64")
    tvm.tirx.build(scheduled["main"], "llvm")(tvm.runtime.tensor(A.toarray()), tvm.runtime.tensor(b), out)
    np.testing.assert_array_equal(out.numpy(), np.maximum(A @ b - 4, 0))
