"""Kernels as PyTorch's custom operators."""

import copy
import subprocess
import sys

import numpy as np
import programs
import pytest
import scipy.sparse
from programs import HOPPER
from tvm import te
from tvm.script import tirx as T

import tvm_dsm
from tvm_dsm.errors import ArgumentError, OptionError
from tvm_dsm.tuner.jobs import Job

torch = pytest.importorskip("torch")
from models import assert_close  # noqa: E402

from tvm_dsm.torch import custom_op  # noqa: E402

TARGETS = ["llvm", pytest.param(HOPPER, marks=pytest.mark.gpu)]
SPMM = "C[i,j] = A[i,k] * B[k,j]"
pytestmark = pytest.mark.usefixtures("fresh_dynamo")


def device_of(target):
    return "cpu" if target == "llvm" else "cuda"


def matrix(seed, dtype=np.float64):
    return scipy.sparse.random_array((12, 9), density=0.3, rng=seed, format="csr", dtype=dtype)


def sparse_op(text, a, target="llvm", name=None, **shapes):
    kernel = tvm_dsm.tune(tvm_dsm.sparse.compute(text, A=a, **shapes), target, max_trials=0).build()
    return custom_op(kernel, name, max_trials=0)


def linear_op():
    return custom_op(tvm_dsm.tune(tvm_dsm.workloads.linear(4, 8, 8, dtype="float32"), "llvm").build())


def passes_opcheck(operator, *args):
    return set(torch.library.opcheck(operator, args).values()) == {"SUCCESS"}


@pytest.mark.parametrize("target", TARGETS)
def test_a_dense_kernel_is_an_operator(target):
    program = programs.chain(20, 64, 32, 32, bias=True)
    operator, arrays = custom_op(tvm_dsm.tune(program.mod, target, max_trials=0).build()), program.inputs()
    tensors = [torch.tensor(array, device=device_of(target)) for array in arrays]
    for _ in range(2):
        program.check(operator(*tensors).cpu(), arrays)
    assert passes_opcheck(operator, *tensors)


def test_a_name_belongs_to_one_kernel():
    first, second = (tvm_dsm.tune(tvm_dsm.workloads.linear(n, 8, 8), "llvm").build() for n in (4, 5))
    assert custom_op(first, "mine") is custom_op(first, "mine") is torch.ops.tvm_dsm.mine.default
    with pytest.raises(OptionError, match="already another kernel"):
        custom_op(second, "mine")
    with pytest.raises(OptionError, match="identifier"):
        custom_op(second, "a(Tensor b)")


def gates_in_both_orders():
    """Over one packed weight. Only the host code says which half is the gate."""
    x, w = te.placeholder((16, 64), "float16", "x"), te.placeholder((128, 64), "float16", "w")

    def built(gate, up):
        k = te.reduce_axis((0, 64), "k")
        both = te.compute((16, 128), lambda i, j: te.sum(x[i, k].astype("float32") * w[j, k].astype("float32"), k))
        y = te.compute(
            (16, 64), lambda i, j: (both[i, gate + j] * te.sigmoid(both[i, gate + j]) * both[i, up + j]).astype(x.dtype)
        )
        return tvm_dsm.tune(programs.module(x, w, y), HOPPER, max_trials=0).build()

    return built(0, 64), built(64, 0)


def test_kernels_that_differ_only_in_their_host_code_are_two_operators():
    first, second = gates_in_both_orders()
    assert first.source == second.source
    assert custom_op(first) is not custom_op(second)
    assert (custom_op(first), linear_op()) == (custom_op(gates_in_both_orders()[0]), linear_op())


@pytest.mark.gpu
def test_each_gate_over_one_packed_weight_is_its_own():
    x, w = torch.randn(16, 64).cuda().half(), torch.randn(128, 64).cuda().half() / 8
    a, b = (x.double() @ w.double().T).chunk(2, 1)
    for kernel, (gate, up) in zip(gates_in_both_orders(), ((a, b), (b, a)), strict=True):
        assert_close(custom_op(kernel)(x, w), torch.nn.functional.silu(gate) * up, 3e-3)


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_a_dense_operator_takes_parameters_and_refuses_only_the_backward_pass(backend):
    operator, x, w = linear_op(), torch.randn(4, 8), torch.nn.Parameter(torch.randn(8, 8))
    y = (torch.compile(lambda x: operator(x, w), backend=backend) if backend else lambda x: operator(x, w))(x)
    assert_close(y, x @ w.T)
    with pytest.raises(ArgumentError, match=r"no gradient.*no_grad"):
        (y.sum() + w.sum()).backward()


def test_a_dense_operator_under_torch_func():
    operator, xs, w = linear_op(), torch.randn(4, 3, 8), torch.randn(8, 8)
    batched = torch.func.vmap(operator, (1, None), 1)
    assert_close(batched(xs, w), xs @ w.T)
    assert batched(xs[:, :0], w).shape == (4, 0, 8)
    x = xs[:, 0]
    assert_close(torch.func.grad(lambda scale: (scale * operator(x, w)).sum())(torch.tensor(2.0)), (x @ w.T).sum())
    with pytest.raises(ArgumentError, match="no gradient"):
        torch.func.jvp(operator, (x, w), (x, w))
    with pytest.raises(ArgumentError, match="no gradient"):
        torch.func.grad(lambda x: operator(x, w).sum())(x)


def test_an_operator_that_updates_in_place_and_has_two_outputs():
    @T.prim_func(s_tir=True)
    def step(total: T.Buffer((4,)), x: T.Buffer((4,)), double: T.Buffer((4,)), half: T.Buffer((4,))):
        for i in range(4):
            with T.sblock("step"):
                at = T.axis.spatial(4, i)
                total[at] = total[at] + x[at]
                double[at] = x[at] * 2
                half[at] = x[at] / 2

    operator, total, x = custom_op(tvm_dsm.tune(step, "llvm").build()), torch.zeros(4), torch.ones(4)
    assert passes_opcheck(operator, total, x)
    assert [each[0].item() for each in (*operator(total, x.requires_grad_()), total)] == [2, 0.5, 1]
    with pytest.raises(ArgumentError, match="no gradient"):
        total.sum().backward()


PRODUCTS = {
    "C[i,j] = A[i,k] * B[k,j]": ("ik,kj->ij", {"B": (9, 5)}),
    "y[k] = -2 * A[i,k] * x[i]": ("ik,i->k", {"x": (12,)}),
    "D[i,j] = A[i,j] * B[i,k] * C[j,k]": ("ij,ik,jk->ij", {"B": (12, 4), "C": (9, 4)}),
}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("text", PRODUCTS)
def test_a_sparse_operator_has_the_gradients_of_the_dense_product(text, target):
    (formula, shapes), device = PRODUCTS[text], device_of(target)
    a = matrix(0)
    operator, at = sparse_op(text, a, target, **shapes), tuple(map(torch.tensor, np.array(a.tocoo().coords, np.int64)))
    dense = [torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True) for shape in shapes.values()]
    for given in (None, torch.randn(a.nnz, dtype=torch.float64, device=device, requires_grad=True)):
        values = torch.tensor(a.data, device=device) if given is None else given
        want = torch.einsum(formula, values.new_zeros(a.shape).index_put(at, values), *dense)
        want = want[at] if text.startswith("D") else want * (-2 if text.startswith("y") else 1)
        got = operator(*dense) if given is None else operator(*dense, values=given)
        weights, leaves = torch.randn_like(want), dense + [given] * (given is not None)
        assert_close(got, want, 1e-12)
        for pair in zip(*(torch.autograd.grad(y, leaves, weights) for y in (got, want)), strict=True):
            assert_close(*pair, 1e-12)
        assert torch.autograd.gradcheck(operator, leaves, check_forward_ad=True, check_batched_grad=True)
        assert torch.autograd.gradgradcheck(operator, leaves, check_fwd_over_rev=True, fast_mode=True)
    assert passes_opcheck(operator, *leaves)


@pytest.mark.parametrize("target", TARGETS)
def test_torch_func_gives_the_derivatives_of_the_dense_product(target):
    a, func = matrix(0), torch.func
    operator, at = sparse_op(SPMM, a, target, B=(9, 5)), torch.tensor(np.array(a.tocoo().coords)).long()
    scatter = torch.eye(12 * 9).double()[9 * at[0] + at[1]].to(device_of(target))
    b, values = torch.randn(9, 5).to(scatter), torch.randn(a.nnz).to(scatter)

    def derivatives(f):
        def loss(b, values):
            return f(b, values).sin().sum()

        yield func.jvp(f, (b, values), (b.cos(), values.cos()))[1]
        yield from func.grad(loss, (0, 1))(b, values)
        yield func.vmap(func.grad(loss), (None, 0))(b, torch.stack([values, -values.exp()]))
        yield func.jacfwd(func.grad(loss), 1)(b, values)
        yield func.grad(lambda values: func.grad(loss)(b, values).square().sum())(values)
        yield func.jvp(lambda b: func.jvp(lambda v: f(b, v), (values,), (values.cos(),))[1], (b,), (b.cos(),))[1]

    for pair in zip(derivatives(operator), derivatives(lambda b, v: (v @ scatter).view(12, 9) @ b), strict=True):
        assert_close(*pair, 1e-12)


def test_gradients_of_any_order_are_tuned_with_the_options(monkeypatch):
    operator, trials, tune = sparse_op(SPMM, matrix(2), B=(9, 3)), [], Job.tune
    monkeypatch.setattr(Job, "tune", lambda job, settings: trials.append(settings.max_trials) or tune(job, settings))
    y = operator(b := torch.randn(9, 3).double().requires_grad_()).sin()
    for _ in range(3):
        (y,) = torch.autograd.grad(y.square().sum(), b, create_graph=True)
    assert trials == [0]


def test_a_sparse_operator_trains_under_torch_compile():
    a = matrix(1, np.float32)
    operator, b = sparse_op(SPMM, a, B=(9, 4)), torch.randn(9, 4)
    torch.compile(lambda b: operator(b).sum(), backend="aot_eager", fullgraph=True)(b.requires_grad_()).backward()
    assert_close(b.grad, torch.tensor(a.T @ np.ones((12, 4))))


@pytest.mark.gpu
def test_values_that_are_first_given_under_reduce_overhead():
    a = matrix(3, np.float32)
    operator = sparse_op(SPMM, a, HOPPER, B=(9, 4))
    compiled = torch.compile(lambda b, values: operator(b, values=values), mode="reduce-overhead", fullgraph=True)
    for _ in range(4):
        b, values = (torch.randn(shape, device="cuda", requires_grad=True) for shape in ((9, 4), a.nnz))
        a.data[:] = values.detach().cpu().numpy()
        torch.compiler.cudagraph_mark_step_begin()
        y = compiled(b, values)
        assert_close(y, torch.tensor(a @ b.detach().cpu().double().numpy()))
        y.sum().backward()
        assert_close(b.grad, torch.tensor(a.T @ np.ones((12, 4))))
        assert_close(values.grad, b.sum(1).cpu()[a.indices.tolist()])


@pytest.mark.parametrize("target", TARGETS)
def test_under_autocast_the_inputs_take_the_kernels_type(target):
    a, device = matrix(1, np.float32), device_of(target)
    operator, layer = sparse_op(SPMM, a, target, B=(9, 4)), torch.nn.Linear(3, 4).to(device)
    with torch.autocast(device, torch.bfloat16):
        b, values = layer(torch.randn(9, 3, device=device)), torch.ones(a.nnz, device=device).bfloat16()
        y = operator(b, values=values)
        with pytest.raises(ArgumentError, match="not float64"):
            operator(b.double())
    ones = torch.tensor(a.toarray() != 0, device=device).float()
    assert (b.dtype, y.dtype) == (torch.bfloat16, torch.float32)
    assert_close(y, ones @ b.float())
    assert_close(torch.autograd.grad(y.sum(), layer.bias)[0], ones.sum().expand(4), 1e-2)


def test_an_epilogue_has_derivatives_under_torch_func():
    a, x = scipy.sparse.eye_array(4, k=1) * 2, torch.arange(-2.0, 2).double()
    operator, dense = sparse_op("y[i] = tanh(A[i,k] * x[k])", a, x=(4,)), torch.tensor(a.toarray())
    for transform in (torch.func.jacfwd, torch.func.jacrev, torch.func.hessian):
        torch.testing.assert_close(transform(operator)(x), transform(lambda x: torch.tanh(dense @ x))(x))


def test_a_model_that_holds_an_operator_is_copied_saved_and_loaded_in_a_new_process(tmp_path):
    a, model = matrix(4, np.float32), torch.nn.Linear(9, 9)
    model.named, model.plain = sparse_op(SPMM, a, name="saved", B=(9, 4)), linear_op()
    torch.save(model, tmp_path / "model.pt")
    for again in (copy.deepcopy(model), torch.load(tmp_path / "model.pt", weights_only=False)):
        assert (again.named, again.plain) == (model.named, model.plain)
    script = """if True:
        import sys, torch
        model, b = torch.load(sys.argv[1], weights_only=False), torch.ones(9, 4, requires_grad=True)
        model.named(b).sum().backward()
        print(b.grad[:, 0].sum().item(), model.plain(torch.ones(4, 8), torch.ones(8, 8))[0, 0].item())
    """
    printed = subprocess.check_output([sys.executable, "-c", script, tmp_path / "model.pt"], text=True)
    assert list(map(float, printed.split())) == pytest.approx([a.sum(), 8], 1e-5)
