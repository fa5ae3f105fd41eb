"""Complex numbers, and several sparse operands."""

import pickle
import random

import numpy as np
import pytest
import scipy.sparse
import tvm
from programs import HOPPER, numpy_dtype

import tvm_dsm
from tvm_dsm.errors import ArgumentError, ExpressionError, ResourceError
from tvm_dsm.sparse import compute

TOLERANCES = {"float32": 1e-5, "float64": 1e-12, "complex64": 1e-5, "complex128": 1e-12}
TARGETS = ["llvm", pytest.param(HOPPER, marks=pytest.mark.gpu)]
SEVERAL = {
    "C[i,j] = A[i,k] * A[k,j]": "[A @ A]",
    "C[i,j] = conj(B[k,i]) * A[k,l] * B[l,j]": "[B.conj().T @ A @ B]",
    "let S[i,j] = A[i,k] * B[k,j]; C[i,j] = B[k,i] * S[k,j] / s": "[B.T @ A @ B / s]",
    "C[i,j] = s * A[i,j] - x[i] * B[j,i] + A[i,j] * B[i,j]": "[s * A - x[:, None] * B.T + A * B]",
    "C[i,j] = (A[i,k] + B[i,k]) * x[k] * B[k,j]; d[i] = C[i,j]": "[C := (A + B) * x @ B, C.sum(1)]",
    "Y[i,j] = A[i,k] * B[k,l] * X[l,j] + A[i,k] * x[k] - X[i,j]": "[A @ B @ X + (A @ x)[:, None] - X]",
    "x[i] = (A[i,k] - B[k,i]) * x[k] + s * x[i]; t = A[i,j] * B[j,i]": "[(A - B.T) @ x + s * x, (A * B.T).sum()]",
    "let u[i] = B[i,k] * x[k]; let t = u[i] * u[i]; y[i] = A[i,k] * u[k] / t": "[A @ (u := B @ x) / (u @ u)]",
}
ONE = {
    "y[i] = A[i,k] * x[k]": "[A @ x]",
    "Y[i,j] = conj(A[k,i]) * X[k,j] / s": "[A.conj().T @ X / s]",
    "x[i] = s * A[i,k] * x[k] - x[i]; t = conj(x[i]) * x[i]": "[y := s * A @ x - x, y.conj() @ y]",
    "C[i,k] = A[i,k] * X[i,j] * conj(X[k,j])": "[A * (X @ X.conj().T)]",
    "y[i] = max(abs(A[i,k] * x[k])) - x[i] / x[i] / x[i]": "[abs(A * x).max(1) - 1 / x]",
}
CASES = [*((text, dtype) for text in SEVERAL for dtype in ("float", "complex")), *((x, "complex") for x in ONE)]


def numbers(rng, shape, dtype):
    real, imag = rng.standard_normal((2, *shape))
    return np.array(real + 1j * imag if "complex" in dtype else real, dtype)


def matrix(rng, n, dtype):
    """In no order, with repeats and empty rows."""
    return scipy.sparse.coo_array((numbers(rng, [3 * n], dtype), (n * rng.random((2, 3 * n)) ** 2).astype(int)), (n, n))


def called(kernel, target, arrays):
    """TVM has no complex tensors, so a GPU's are given as pairs."""
    values = [np.array(arrays[x.name]) if x.role != "output" else np.zeros(x.shape, x.dtype) for x in kernel.params]
    if target == "llvm":
        kernel(*values)
    else:
        pairs = [x[..., None].view(x.real.dtype) if x.dtype.kind == "c" else x for x in values]
        tvm_dsm.Kernel.__call__(kernel, *(tensors := [tvm.runtime.tensor(each, tvm.cuda()) for each in pairs]))
        values = [own.numpy().view(x.dtype).reshape(x.shape) for own, x in zip(tensors, values, strict=True)]
    return {param.name: each for param, each in zip(kernel.params, values, strict=True) if param.role != "input"}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("text", "kind"), CASES)
def test_the_results_are_scipys_also_for_other_values(text, kind, target):
    seed = CASES.index((text, kind))
    rng, pick = np.random.default_rng(seed), random.Random(seed).choice
    dtype, n = pick([each for each in TOLERANCES if kind in each]), pick([7, 33, 90])
    arrays = {"x": numbers(rng, [n], dtype), "X": numbers(rng, [n, pick([3, 16])], dtype), "s": numbers(rng, [], dtype)}
    sparse = {name: matrix(rng, n, dtype) for name in "AB" if f"{name}[" in text}
    dense = {name: x for name, x in arrays.items() if f"{name}[" in text or (name == "s" and " s" in text)}
    dense |= {"s": arrays["s"].item()} if "s" in dense and seed % 2 else {}
    kernel = tvm_dsm.tune(compute(text, entry_order="csr", **sparse, **dense), target, max_trials=0).build()
    for _ in range(2):
        wide = {name: x.astype(complex) for name, x in (arrays | {k: x.toarray() for k, x in sparse.items()}).items()}
        for (name, got), want in zip(
            called(kernel, target, arrays).items(), eval((SEVERAL | ONE)[text], wide), strict=True
        ):
            if name == "C":
                got = scipy.sparse.csr_array((got, kernel.pattern.indices, kernel.pattern.indptr), (n, n)).toarray()
            assert np.linalg.norm(got - want) <= TOLERANCES[dtype] * np.linalg.norm(want)
        sparse["A"].data = numbers(rng, [3 * n], dtype)
        kernel = kernel.with_values(A=sparse["A"])


def test_a_galerkin_product_is_tuned_exported_and_given_values_by_name(tmp_path):
    a, p = (
        scipy.sparse.eye_array(40, k=1) + 2 * scipy.sparse.eye_array(40),
        scipy.sparse.kron(np.eye(20), [[1], [3]], "csr"),
    )
    result = tvm_dsm.tune(compute("C[i,j] = P[k,i] * A[k,l] * P[l,j]", A=(a := a.tocsr()), P=p), "llvm", max_trials=4)
    assert result.measured and len(result.tasks) == 2
    result.build().export(tmp_path / "k.so")
    kernel, want = pickle.loads(pickle.dumps(tvm_dsm.load(tmp_path / "k.so"))), (p.T @ a @ p).tocsr().sorted_indices()
    np.testing.assert_array_equal(kernel.pattern.indices, want.indices)
    np.testing.assert_allclose(kernel(), want.data)
    np.testing.assert_allclose(kernel.with_values(A=-a.data, P=2 * p)(), -4 * want.data)
    for wrong in (lambda: kernel.with_values(a), lambda: kernel.with_values(B=a)):
        with pytest.raises(ArgumentError, match="by the names"):
            wrong()
    with pytest.raises(ArgumentError, match="real values"):
        kernel.with_values(A=1j * a)


@pytest.mark.parametrize("target", ["llvm", pytest.param(HOPPER, marks=pytest.mark.gpu)])
def test_a_block_with_pruned_weights_takes_values_in_the_given_order(target, tmp_path):
    up, down = (scipy.sparse.random_array(s, density=0.3, rng=0, format="csc") for s in ((256, 64), (64, 256)))
    text, x = (
        "let H[n,j] = relu(U[n,k] * X[k,j] - 5); Y[o,j] = D[o,n] * H[n,j]",
        np.random.default_rng(0).random((64, 32)),
    )
    mod = compute(text, U=up, D=down, X=x.shape, dtype="float16", entry_order="given")
    assert "wgmma" in tvm_dsm.tune(mod, HOPPER, max_trials=0, space={"format": "dense"}).build().source
    tvm_dsm.tune(mod, target, max_trials=0).build().export(tmp_path / "k.so")
    kernel = tvm_dsm.load(tmp_path / "k.so").with_values(U=2 * up.data)
    got = kernel(tvm.runtime.tensor(x.astype("float16"), tvm.cpu() if target == "llvm" else tvm.cuda())).numpy()
    np.testing.assert_allclose(got, down @ np.maximum(2 * up @ x - 5, 0), rtol=5e-3)


CHAINS = [
    (
        "let H[n,j] = relu(U[n,k] * X[k,j] + b[n]); Y[o,j] = D[o,n] * H[n,j]",
        lambda u, d, x, b: d @ (u @ x + b[:, None]).clip(0),
    ),
    (
        "let H[n,j] = b[n] * U[n,k] * X[k,j]; Y[o,t] = X[o,t] + D[o,n] * abs(H[n,t])",
        lambda u, d, x, b: x + d @ abs(b[:, None] * (u @ x)),
    ),
    (
        "let G[k,j] = X[k,j] - 1; let H[n,j] = D[k,n] * G[k,j] + b[n]; Y[k,j] = U[n,k] * H[n,j]",
        lambda u, d, x, b: u.T @ (d.T @ (x - 1) + b[:, None]),
    ),
]


def pruned_block(seed):
    rng, (text, meaning) = np.random.default_rng(seed), CHAINS[seed % len(CHAINS)]
    dtype, tokens = ["float32", "float16", "float64", "bfloat16"][seed % 4], rng.choice([1, 7, 40, 136, 300])
    width, hidden = rng.integers(1, 90), rng.integers(1, 700)
    shapes = (hidden, width), (width, hidden), (width, tokens), (hidden,)
    u, d, x, b = (rng.standard_normal(each).astype(numpy_dtype(dtype)) for each in shapes)
    u, d = (scipy.sparse.csr_array(each.astype(float) * (rng.random(each.shape) < 0.1)) for each in (u, d))
    mod = compute(text, U=u, D=d, X=x.shape, b=b.shape, dtype=dtype)
    return mod, {"X": x, "b": b}, lambda scale: meaning(scale * u, d, x.astype(float), b.astype(float)), u


@pytest.mark.parametrize(
    ("target", "seed"),
    [*(("llvm", n) for n in range(6)), *(pytest.param(HOPPER, n, marks=pytest.mark.gpu) for n in range(24))],
)
def test_a_pruned_block_may_keep_its_hidden_layer_on_chip(target, seed, tmp_path):
    mod, arrays, expected, u = pruned_block(seed)
    result = tvm_dsm.tune(mod, target, max_trials=0, space={"placement": "shared"})
    assert "the hidden layer on chip" in str(result)
    result.build().export(tmp_path / "k.so")
    kernel, device = tvm_dsm.load(tmp_path / "k.so"), tvm.cpu() if target == "llvm" else tvm.cuda()
    for own, scale in ((kernel, 1), (kernel.with_values(U=-2 * u), -2)):
        got = own(**{name: tvm.runtime.tensor(each, device) for name, each in arrays.items()}).numpy()
        tolerance = (TOLERANCES | {"float16": 2e-3, "bfloat16": 1.6e-2})[got.dtype.name]
        assert np.linalg.norm(got - expected(scale)) <= tolerance * np.linalg.norm(expected(scale))


def test_a_hidden_layer_stays_on_chip_only_where_that_was_timed_as_faster(monkeypatch):
    monkeypatch.setattr("tvm_dsm.tuner.composites._LARGE_HIDDEN", 0)
    mod, arrays, expected, _ = pruned_block(0)
    assert "on chip" not in str(tvm_dsm.tune(mod, "llvm", max_trials=0))
    result = tvm_dsm.tune(mod, "llvm", max_trials=5)
    apart, fused = (tvm_dsm.tune(mod, "llvm", cache="only", space={"placement": x}) for x in ("global", "shared"))
    assert tvm_dsm.tune(mod, "llvm", max_trials=0).time_us == pytest.approx(result.time_us)
    assert (result.trials, result.time_us) == (5, pytest.approx(min(apart.time_us, fused.time_us)))
    np.testing.assert_allclose(result.build()(**arrays), expected(1), atol=1e-4)
    assert "dsm_spmm_spmm" in tvm_dsm.tune(mod, HOPPER, max_trials=0, space={"placement": "shared"}).build().source


@pytest.mark.parametrize(
    "last", ["Y[o,j] = D[o,n] * H[j,n]", "Y[o,j] = D[o,n] * H[n,j]; Z[n,j] = 2 * H[n,j]", "X[o,j] = D[o,n] * H[n,j]"]
)
def test_a_hidden_layer_that_is_needed_beyond_its_strip_is_not_held(last):
    a = scipy.sparse.eye_array(8)
    mod = compute(f"let H[n,j] = U[n,k] * X[k,j]; {last}", U=a, D=a, X=(8, 8))
    with pytest.raises(tvm_dsm.errors.OptionError, match="placement"):
        tvm_dsm.tune(mod, "llvm", max_trials=0, space={"placement": "shared"})


@pytest.mark.parametrize("text", ["y[i] = A[i,k] * x[k]", "y[i] = A[i,k] * A[k,l] * x[l]"])
def test_complex_values_may_be_in_the_given_order(text):
    a, x = 1j * scipy.sparse.random_array((9, 9), density=0.3, rng=0, format="csc"), np.arange(9) + 0j
    kernel = tvm_dsm.tune(compute(text, A=a, x=x.shape, entry_order="given"), "llvm", max_trials=0).build()
    np.testing.assert_allclose(kernel(x), a @ (a @ x if "l" in text else x))


def test_a_product_may_have_no_entries_but_not_too_many():
    a = scipy.sparse.coo_array(([1.0], ([0], [1])), (3, 3))
    assert tvm_dsm.tune(compute("C[i,j] = A[i,k] * A[k,j]", A=a), "llvm", max_trials=0).build()().shape == (0,)
    with pytest.raises(ResourceError, match="10,000,000,000 products"):
        compute("C[i,j] = A[i,k] * A[j,k]", A=scipy.sparse.csr_array(np.ones((100_000, 1))))


def test_complex_arrays_of_any_layout_and_numbers():
    torch, rng = pytest.importorskip("torch"), np.random.default_rng(0)
    a, x = matrix(rng, 9, "complex64"), numbers(rng, [5, 9], "complex64").T
    mod = compute("Y[i,j] = A[i,k] * X[k,j] / s", A=a, X=(9, "width"), s=())
    kernel = tvm_dsm.tune(mod, "llvm", max_trials=0).build()
    assert [(each.shape, each.dtype) for each in kernel.params[1:]] == [((), "complex64"), ((9, "width"), "complex64")]
    np.testing.assert_allclose(kernel(x, 1e30j) * 1e30j, a @ x, atol=1e-5)
    np.testing.assert_allclose(kernel(torch.tensor(x[:, :2]).conj(), 2), a @ x[:, :2].conj() / 2, atol=1e-5)
    with pytest.raises(ArgumentError, match="must be complex64, not float32"):
        kernel(x.real, 1)


@pytest.mark.parametrize(
    ("text", "operands", "message"),
    [
        ("y[i] = relu(A[i,k] * x[k])", {"x": (3,), "dtype": "complex64"}, "relu takes no complex"),
        ("y[i] = s * A[i,k]", {"s": 1j, "dtype": "float32"}, "an operand is complex"),
        ("y[i] = A[i,k]" + " * x[k]" * 20, {"x": (3,), "dtype": "complex64"}, "too many complex products"),
        ("C[i,j] = A[i,j] / A[j,i]", {}, "divide by its zeros"),
        ("C[i,j] = abs(A[i,k] * A[k,j])", {}, "statement of its own"),
        ("y[i] = A[i,k] * A[k,l] * X[l,j]", {"X": (3, 2)}, "a dense sum needs"),
        ("C[i,j] = A[i,k] * A[k,j]; D[i,j] = C[j,i] + A[i,j]", {}, "Only one output may be sparse"),
        ("A[i,j] = A[i,k] * A[k,j]", {}, "A is taken"),
        ("C[i,j] = A[i,j] + A[j,i]", {"x": (3,)}, "x is given"),
        ("C[i,j] = " + " * ".join(["(A[i,j] + A[j,i])"] * 20), {}, "over 32 terms"),
    ],
)
def test_a_mistake_is_named(text, operands, message):
    with pytest.raises(ExpressionError, match=message):
        compute(text, A=scipy.sparse.eye_array(3), **operands)


@pytest.mark.parametrize("name", ["csr", "sell"])
def test_a_kernel_that_needs_only_a_pattern_fetches_no_values(name):
    a = matrix(np.random.default_rng(0), 90, "float64")
    mods = compute("C[i,j] = A[i,k] * A[k,j]", A=a), compute("y[i] = A[i,k] * x[k]", A=a, x=(90,))
    square, plain = (tvm_dsm.tune(each, HOPPER, max_trials=0, space={"format": name}).build().source for each in mods)
    assert "prefetch_global_L1((&(values" in plain
    assert "prefetch_global_L1((&(index" in square and "values" not in square
