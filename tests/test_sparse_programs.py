"""Programs of several statements, and their gradients."""

import pickle
import re
from concurrent.futures import Future
from contextlib import nullcontext

import numpy as np
import pytest
import scipy.sparse
import scipy.special
import tvm
from programs import HOPPER
from sparse_sampling import Sample

import tvm_dsm
from tvm_dsm.errors import ArgumentError, ExpressionError
from tvm_dsm.ir.expressions import numpy_dtype
from tvm_dsm.sparse import compute
from tvm_dsm.sparse.logical import module_of, workload_of
from tvm_dsm.sparse.notation.gradients import gradient_program, with_values_as_operand
from tvm_dsm.sparse.reference import reference
from tvm_dsm.sparse.workload import Workload
from tvm_dsm.tuner import jobs
from tvm_dsm.tuner.measure.delegating import delegating_to

torch = pytest.importorskip("torch")
from sparse_programs import Program, check, with_random_plans  # noqa: E402

from tvm_dsm.torch import custom_op  # noqa: E402

TOLERANCES = {"float64": 1e-11, "float32": 2e-5, "float16": 5e-3, "bfloat16": 4e-2}
A = scipy.sparse.random_array((30, 30), density=0.1, rng=0, format="csr")
ATTENTION = """let S[i,k,h] = A[i,k] * Q[i,h,d] * K[k,h,d]
               let P[i,k,h] = softmax(S[i,k,h], k)
               Y[i,h,j] = P[i,k,h] * V[k,h,j]"""
GCN = "Y[i,o] = relu(A[i,k] * X[k,f] * W[f,o] + b[o])"


def cases(count, on_gpu):
    return [
        *(("llvm", n) for n in range(count)),
        *(pytest.param(HOPPER, n, marks=pytest.mark.gpu) for n in range(on_gpu)),
    ]


def built(text, a=A, target="llvm", **operands):
    return tvm_dsm.tune(compute(text, A=a, **operands), target, max_trials=0).build()


def randoms(kernel):
    return [np.random.default_rng(i).normal(size=p.shape) for i, p in enumerate(kernel.params) if p.role != "output"]


@pytest.mark.parametrize(("target", "seed"), cases(12, 60))
def test_any_plans_give_the_programs_results(target, seed):
    p = Program(seed, "bfloat16" if target == "llvm" and seed % 4 == 3 else None)
    kernel = with_random_plans(p.module(), target, seed)
    inputs = [p.inputs[each.name] for each in kernel.params if each.role == "input"]
    check(kernel, target, inputs, [p.results[name] for name in p.outputs], TOLERANCES[p.dtype])


@pytest.mark.parametrize(("target", "seed"), cases(4, 20))
def test_and_its_gradients(target, seed):
    p = Program(100 + seed, "float64")
    workload, outputs = workload_of(p.module()), [p.results[name] for name in p.outputs]
    workload.product.entry_order = "apart"
    program = with_values_as_operand(workload.product)
    inputs, given = (
        [p.inputs.get(name, p.values) for name in program.named("input")],
        [x.detach().cos() for x in outputs],
    )
    mod = module_of(Workload(gradient_program(program, program.named("input")), workload.pattern, workload.values))
    expected = torch.autograd.grad(outputs, inputs, given, materialize_grads=True)
    check(with_random_plans(mod, target, seed), target, [*inputs, *given], expected, 1e-10)


@pytest.mark.parametrize("target", ["llvm", pytest.param(HOPPER, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("seed", range(6))
def test_attention_is_one_kernel_whose_softmax_is_numpys(target, seed):
    rng, width = np.random.default_rng(seed), [32, 8, 72][seed % 3]
    stored = rng.random((20, 900)) < rng.random((20, 1)) ** 6
    stored[:5, :2], stored[5] = True, False
    values = np.where(stored, 30 * rng.standard_normal(stored.shape), 0).astype("float32")
    q, k, v = (rng.random((n, 2, width), "float32") for n in (20, 900, 900))
    values[:3, 0], values[3, stored[3]] = (-np.inf, np.inf, np.nan), -np.inf
    a = scipy.sparse.coo_array((values[stored], stored.nonzero()), stored.shape)
    kernel = with_random_plans(compute(ATTENTION, A=a, Q=q, K=k, V=v), target, seed)
    assert len(kernel._steps.sparse) == 1 and not kernel._binary.signature.scratch
    with np.errstate(all="ignore"):
        scores = np.where(stored, values * np.einsum("ihd,khd->hik", q, k, dtype=float), -np.inf)
        want = np.einsum("hik,khj->ihj", scipy.special.softmax(scores, 2), v)
    want[~stored.any(1)] = 0
    got = kernel(*(tvm.runtime.tensor(each, tvm.cpu() if target == "llvm" else tvm.cuda()) for each in (q, k, v)))
    np.testing.assert_allclose(got.numpy(), want, atol=2e-3)


@pytest.mark.parametrize(("widths", "first"), [((16, 64), "sum(A[i,k] * X[k,f]; k)"), ((64, 16), "X[k,f] * W[f,o]")])
def test_a_gcn_layer_gathers_the_narrower_rows_and_gets_the_tensor_cores(widths, first):
    mod = compute(GCN, A=A, X=(30, widths[0]), W=widths, b=widths[1:], dtype="float16")
    result = tvm_dsm.tune(mod, HOPPER, max_trials=0, space={"placement": "global"})
    assert first in str(result).splitlines()[0] and "wgmma" in result.build().source


LAYERS = [
    (GCN, lambda a, x, w, b: np.maximum(a @ x @ w + b, 0)),
    ("let H[i,f] = A[k,i] * X[k,f] / 2; Y[i,o] = H[i,f] * W[o,f] + b[o]", lambda a, x, w, b: a.T @ x / 2 @ w + b),
    (
        "let M[i,f] = A[i,k] * X[k,f] / max(1, sum(abs(A[i,k]))); Y[i,o] = M[i,f] * W[f,o] - X[i,g] * W[g,o] + b[o]",
        lambda a, x, w, b: (a @ x / np.maximum(1, abs(a).sum(1))[:, None] - x) @ w + b,
    ),
]


def layer(seed):
    rng, (text, meaning) = np.random.default_rng(seed), LAYERS[seed % 3]
    dtype, (terms, cols) = ["float16", "float32"][seed % 2], [(16, 8), (128, 128), (48, 200), (256, 72)][seed // 2 % 4]
    a = scipy.sparse.csr_array(
        (rng.random((301, 301)) < rng.random((301, 1)) ** 9) * rng.integers(-2, 3, (301, 301)) / 4
    )
    x, w, b = (rng.standard_normal(shape).astype(dtype) for shape in ((301, terms), (terms, cols), cols))
    x[7, 3] = np.inf if seed % 3 < 2 else 1
    with np.errstate(invalid="ignore"):
        expected = meaning(a, x.astype(float), w.astype(float), b)
    w = w.T.copy() if "W[o,f]" in text else w
    return Sample(compute(text, A=a, X=x, W=w, b=b, dtype=dtype), HOPPER, [x, w, b], expected)


@pytest.mark.parametrize("seed", range(3))
def test_a_layer_may_keep_its_rows_on_chip_and_has_a_true_reference(seed):
    case = layer(seed)
    result = tvm_dsm.tune(case.mod, HOPPER, max_trials=0, space={"placement": "shared"})
    assert "dsm_spmm_gemm" in result.build().source and len(result.tasks) == [1, 1, 3][seed]
    own = workload_of(result.tasks[-1].schedule.mod)
    if seed < 2:
        np.testing.assert_allclose(reference(own, dict(zip("XWb", case.dense, strict=True))), case.expected, atol=1e-9)
    with pytest.raises(tvm_dsm.errors.OptionError, match="on a GPU"):
        tvm_dsm.tune(case.mod, "llvm", space={"placement": "shared"})


@pytest.mark.parametrize(("trials", "steps"), [(2, 2), (5, 1)])
def test_a_layer_stays_on_chip_only_if_a_trial_has_shown_that_to_be_faster(trials, steps, monkeypatch, tmp_path):
    each_takes_50_us = Future()
    each_takes_50_us.set_result(50.0)

    def workers_for(*_):
        return nullcontext(delegating_to(lambda modules: [each_takes_50_us] * len(modules)))

    monkeypatch.setattr(jobs, "workers_for", workers_for)
    monkeypatch.setattr(jobs.Job, "has_device", True)
    mod = compute(GCN, A=A, X=(30, 16), W=(16, 8), b=(8,), dtype="float16")
    result = tvm_dsm.tune(mod, HOPPER, max_trials=trials, work_dir=tmp_path)
    assert len(result.tasks) == steps and result.tasks[-1].time_us == pytest.approx(50)


@pytest.mark.gpu
@pytest.mark.digest(seed=range(2))
@pytest.mark.parametrize("seed", range(24))
def test_a_layer_on_chip_is_right(seed):
    case = layer(seed)
    case.check(with_random_plans(case.mod, HOPPER, seed, "shared"))


STEP = """let q[i] = A[i,k] * p[k]; let alpha = rho / (p[i] * q[i]); x[i] = x[i] + alpha * p[i]
          r[i] = r[i] - alpha * q[i]; let fresh = r[i] * r[i]; p[i] = r[i] + fresh / rho * p[i]; rho = fresh"""


def test_a_step_of_conjugate_gradients_is_four_launches():
    source = built(STEP, target=HOPPER, p=(30,), x=(30,), r=(30,), rho=()).source
    assert sorted(set(re.findall(r"dsm_(spmv|vectors_2|vectors|scalars|stock)", source))) == [
        "scalars",
        "spmv",
        "vectors",
        "vectors_2",
    ]


@pytest.mark.gpu
@pytest.mark.digest(seed=range(2))
@pytest.mark.parametrize("seed", range(12))
def test_work_on_vectors_sees_the_values_that_the_program_says(seed):
    check_work_on_vectors(HOPPER, tvm.cuda(), seed)


@pytest.mark.parametrize("seed", range(6))
def test_and_so_it_does_on_a_cpu(seed):
    check_work_on_vectors("llvm", tvm.cpu(), seed)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_cpu_reads_16_bit_scalars_in_its_work_on_vectors(dtype):
    text = "y[i] = A[i,k] * x[k]; s = y[i] * y[i]; t = abs(y[i]); z[i] = c * s / (12 + t) * y[i]"
    mod = compute(text, A=scipy.sparse.eye_array(10), x=(10,), c=(), dtype=dtype)
    x, c = (tvm.runtime.tensor(np.full(shape, 2, numpy_dtype(dtype))) for shape in (10, ()))
    _, s, t, z = (each.numpy() for each in tvm_dsm.tune(mod, "llvm", max_trials=0).build()(x, c))
    assert (s, t, z.tolist()) == (40, 20, [5] * 10)


def check_work_on_vectors(target, device, seed):
    rng, dtype, n = np.random.default_rng(seed), ["float64", "float32"][seed % 2], [1, 700, 300_000][seed % 3]
    a = scipy.sparse.diags_array([-1.0, 3.0, -1.0], offsets=[-1, 0, 1], shape=(n + 1, n + 1)).tocsr()[:n, :n]
    state = {"rho": np.array(2.0), "w": rng.random(77)} | {name: rng.standard_normal(n) for name in "pxr"}
    text = STEP + "; w[m] = w[m] / (w[j] * w[j]) + rho; s = x[i] * r[i] + w[m] * w[m]"
    kernel = with_random_plans(compute(text, A=a, dtype=dtype, **state), target, seed)
    arrays = {name: tvm.runtime.tensor(each.astype(dtype), device) for name, each in state.items()}
    kernel(**arrays, s=(s := tvm.runtime.empty((), dtype, device)))
    rho, w, p, x, r = state.values()
    x, r = x + (alpha := rho / (p @ a @ p)) * p, r - alpha * a @ p
    w = w / (w @ w) + r @ r
    for got, want in zip([*arrays.values(), s], (r @ r, w, r + r @ r / rho * p, x, r, x @ r + w @ w), strict=True):
        assert np.linalg.norm(got.numpy() - want) <= TOLERANCES[dtype] * np.linalg.norm(want)


@pytest.mark.parametrize("target", ["llvm", pytest.param(HOPPER, marks=pytest.mark.gpu)])
def test_a_program_is_tuned_and_serves_other_values_and_sizes_after_an_export(target, tmp_path):
    result = tvm_dsm.tune(compute(GCN, A=A, X=(30, 16), W=(16, 8), b=(8,), dtype="float16"), target, max_trials=5)
    assert result.measured  # every step of either way has had a trial
    result.build().export(tmp_path / "k.so")
    kernel, other = pickle.loads(pickle.dumps(tvm_dsm.load(tmp_path / "k.so"))), scipy.sparse.eye_array(70, 95, k=2)
    for each, a in ((kernel, A), (kernel.with_values(-A.data), -A), (kernel.with_matrix(other), other)):
        x, w, b = (array.astype("float16") for array in randoms(each))
        got = each(*(tvm.runtime.tensor(array, tvm.cpu() if target == "llvm" else tvm.cuda()) for array in (x, w, b)))
        np.testing.assert_allclose(got.numpy(), np.maximum(a @ x.astype(float) @ w + b, 0), atol=2e-2)


def test_updates_in_place_see_the_old_values_and_later_statements_the_new():
    kernel = built(
        "y[i] = 2 * A[i,k] * x[k] + s * y[i]; x[i] = A[i,k] * x[k]; s = x[i] * A[i,k] * y[k]", x=(30,), y=(30,), s=()
    )
    assert [(p.name, p.role) for p in kernel.params] == [("y", "inout"), ("x", "inout"), ("s", "inout")]
    y, x, s = arrays = [np.array(each) for each in randoms(kernel)]
    want = [new := 2 * A @ x + s * y, A @ x, A @ x @ A @ new]
    kernel(*arrays)
    for pair in zip(arrays, want, strict=True):
        np.testing.assert_allclose(*pair)
    with pytest.raises(ArgumentError, match="overlaps"):
        kernel(x, x, s)
    with pytest.raises(ExpressionError, match="in place, and so has no gradient"):
        custom_op(kernel)


def test_no_plan_streams_vectors_of_twelve():
    with pytest.raises(tvm_dsm.errors.OptionError):
        mod = compute("Y[i,j] = A[i,k] * X[k,j]", A=A, X=(30, 12), dtype="float32")
        tvm_dsm.tune(mod, "llvm", max_trials=0, space={"vector": 12, "stream": 1})


def test_a_cache_line_never_gets_both_streaming_stores_and_ordinary_ones():
    mod = compute(GCN, A=A, X=(30, 80), W=(80, 64), b=(64,), dtype="float32")
    pins = {"format": "csr", "stream": 1, "repeat": 4, "strips_outside": 0}
    source = tvm_dsm.tune(mod, "llvm", max_trials=0, space=pins).build().source
    assert source.count("!nontemporal") % 4 == 0 < source.count("!nontemporal")


def test_a_cpu_reads_bfloat16_scores_as_numbers():
    a, rng = scipy.sparse.csr_array(np.ones((9, 9))), np.random.default_rng(0)
    u, v = (rng.random(shape).astype(numpy_dtype("bfloat16")) for shape in (9, (9, 16)))
    text = "let P[i,k] = softmax(A[i,k] * u[k], k); Y[i,j] = P[i,k] * V[k,j]"
    got = built(text, a, u=u.shape, V=v.shape, dtype="bfloat16")(*map(tvm.runtime.tensor, (u, v))).numpy()
    assert np.abs(got.astype(float) - scipy.special.softmax(u.astype(float)) @ v.astype(float)).max() < 4e-3


def test_one_kernel_takes_any_width():
    kernel = tvm_dsm.tune(compute("Y[i,j] = A[i,k] * X[k,j]", A=A, X=(30, "width")), "llvm", max_trials=2).build()
    for x in (np.random.default_rng(0).random((30, width)) for width in (1, 7, 64, 300)):
        np.testing.assert_allclose(kernel(x), A @ x)
    assert kernel(torch.ones(30, 0, dtype=torch.float64)).shape == (A.shape[0], 0)


@pytest.mark.parametrize(
    ("text", "shapes"),
    [
        (ATTENTION, dict.fromkeys("QKV", (6, 2, 3))),
        ("y[i] = max(A[i,k] * x[k]); t = tanh(A[i,k] * x[i] * x[k])", {"x": (6,)}),
        ("Y[i,j] = silu(sum(abs(A[i,k]) * X[k,j]) + b[j])", {"X": (6, 2), "b": (2,)}),
    ],
)
def test_an_operator_has_derivatives_in_both_modes_where_edges_repeat(text, shapes):
    a = scipy.sparse.coo_array((np.arange(1.0, 9), ([0, 3, 0, 5, 3, 1, 0, 5], [1, 2, 1, 0, 4, 4, 5, 5])))
    operator = custom_op(built(text, a, entry_order="given", **shapes), max_trials=0)
    torch.manual_seed(0)
    leaves = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in (*shapes.values(), a.nnz)]
    assert torch.autograd.gradcheck(operator, leaves, check_forward_ad=True, fast_mode=True)
    if "silu" in text:
        assert torch.autograd.gradgradcheck(operator, leaves, fast_mode=True)
        eager = torch.func.grad(lambda x: operator(x, leaves[1]).sum())(leaves[0])
        torch.compile(operator, backend="aot_eager", fullgraph=True)(*leaves[:2]).sum().backward()
        torch.testing.assert_close(leaves[0].grad, eager)


@pytest.mark.parametrize(
    ("text", "operands", "message"),
    [
        ("let t[i] = A[i,k] * x[k]; y[i] = x[i]", {"x": (30,)}, "t is given, but no right side"),
        ("y[i] = A[i,k] * t[k]; let t[i] = y[i]", {}, "t is not given"),
        ("let x[i] = A[i,k] * x[k]; y[i] = x[i]", {"x": (30,)}, "x is taken"),
        ("y[i] = A[i,k]", {"y": (30,)}, "y is never read"),
        ("y[i,j] = A[i,k] * y[k] * w[j]", {"y": (30,), "w": (2,)}, "must keep its shape"),
        ("P[i,k,h] = A[i,k] * softmax(x[i,h], h)", {"x": (30, 2)}, "name an index of A"),
        ("let S[i,k] = 2 * A[i,k]; y[i] = S[k,i] * A[i,k]", {}, "needs the same indices"),
        ("let S[i,k] = 2 * A[i,k]; D[i,k] = exp(S[i,k])", {}, "would be dense"),
        ("y[i] = max(A[i,k], empty=x)", {}, "a number or inf"),
        ("Y[i,j] = A[i,k] * X[k,j]", {"X": (30, "2 * n")}, "plain word"),
        ("y[i] = on(A[i,k], x[k])", {"x": (30,)}, "Unknown function on"),
        ("y[i] = A[i,k];" * 33, {}, "up to 32 statements"),
    ],
)
def test_a_mistake_is_named(text, operands, message):
    with pytest.raises(ExpressionError, match=message):
        compute(text, A=A, **operands)
