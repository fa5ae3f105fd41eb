"""The torch.compile backend, and kernels as custom operators."""

import functools
import subprocess
import sys
from importlib import metadata

import numpy as np
import programs
import pytest
import scipy.sparse
import tvm
from programs import HOPPER

import tvm_dsm
from tvm_dsm.errors import ArgumentError, ExpressionError, OptionError

torch = pytest.importorskip("torch")
from models import BLOCKS, Attention, Block, assert_close, tokens  # noqa: E402
from torch._inductor.compile_fx import compile_fx  # noqa: E402

import tvm_dsm.torch  # noqa: E402
from tvm_dsm.pytorch.operators import inference_op  # noqa: E402
from tvm_dsm.pytorch.rewriting import replace_layers  # noqa: E402
from tvm_dsm.torch import custom_op, report  # noqa: E402

TARGETS = ["llvm", pytest.param(HOPPER, marks=pytest.mark.gpu)]
pytestmark = pytest.mark.usefixtures("fresh_dynamo")


def rewritten_on_cpu(module, served, whole=True, **options):
    """The backend's own rewriting, with CPU kernels for the layers and no code generation for the rest."""

    def serve(func, layers):
        served.extend(map(str, layers))
        return inference_op(tvm_dsm.tune(func, "llvm").build())

    def inner(graph, examples, **_):
        replace_layers(graph, serve)
        assert whole != any("mm" in str(node.target).replace("bmm", "") for node in graph.graph.nodes)
        torch._inductor.fx_passes.post_grad.view_to_reshape(graph)
        return torch._functorch.aot_autograd.make_boxed_func(graph.forward)

    backend = functools.partial(compile_fx, inner_compile=inner)
    return torch._functorch.config.patch(enable_autograd_cache=False)(torch.compile(module, backend=backend, **options))


@pytest.mark.parametrize("block", BLOCKS, ids=str)
@torch.no_grad()
def test_each_spelling_of_a_block_is_one_chain_with_the_same_result(block):
    module, x, served = Block(**block), tokens(2, 5), []
    assert_close(rewritten_on_cpu(module, served)(x), module(x))
    assert served == [f"{'gated ' * ('gate' in block)}chain, 10 rows of 48 -> 160 -> 48, float32"]


@torch.no_grad()
def test_stacked_projections_and_a_shown_hidden_layer_with_sizes_that_vary():
    module, served = torch.nn.Sequential(Attention(), torch.nn.Softmax(-1), Block(shows_hidden=True)).half(), []
    compiled = rewritten_on_cpu(module, served, dynamic=True)
    for batch in ((2, 5), (3, 7)):
        assert_close(compiled(tokens(*batch).half()), module(tokens(*batch).half()), 3e-3)
    assert [name.split(",")[:2] for name in served] == [
        ["3 linear layers", " any rows of 48 -> 64+64+32"],
        *(["linear layer", f" any rows of {sizes}"] for sizes in ("32 -> 48", "48 -> 160", "160 -> 48")),
    ]


def test_what_it_cannot_serve_runs_in_pytorch_and_is_reported():
    module, x = Block(), tokens(2, 5)
    compiled = torch.compile(lambda x: torch.special.i0e(module(x)), backend="tvm_dsm")
    with torch.no_grad():
        assert_close(compiled(x), torch.special.i0e(module(x)))
    assert "chain, 10 rows of 48 -> 160 -> 48, float32: left with PyTorch, as cpu is not" in str(report(clear=True))
    got, want = (torch.autograd.grad(y.sum(), module.first.weight) for y in (compiled(x), torch.special.i0e(module(x))))
    assert_close(*got, *want)
    assert {outcome.reason for outcome in report()} == {"it is compiled for training"}


def test_an_unknown_option_is_named():
    with pytest.raises(Exception, match="'trials' is an option neither"):
        torch.compile(Block(), backend="tvm_dsm", options={"trials": 3})(tokens(2))


@pytest.mark.skipif(not metadata.entry_points(group="torch_dynamo_backends", name="tvm_dsm"), reason="not installed")
def test_the_entry_point_registers_the_backend():
    script = "import torch; f = torch.compile(abs, backend='tvm_dsm'); import tvm_dsm.torch"
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.gpu
@pytest.mark.parametrize("how", [{"dynamic": False}, {"dynamic": True}, {"mode": "reduce-overhead"}], ids=str)
@torch.no_grad()
def test_layers_are_replaced_on_the_gpu_and_read_the_weights_in_place(how, monkeypatch):
    monkeypatch.setattr("tvm_dsm.pytorch.backend._TRIALS", 0)
    module = torch.nn.Sequential(Block(gate="apart"), torch.nn.LayerNorm(48), Attention()).cuda().half()
    compiled, x = torch.compile(module, backend="tvm_dsm", **how), tokens(2, 50).cuda().half()
    for _ in range(4):
        module[0].down.weight.mul_(-1.5)
        got = compiled(x).clone()
        assert_close(got, torch.func.functional_call(module, doubled(module), x.double()), 5e-3)
    assert [outcome.replaced for outcome in report()][:2] == [True, True]


def doubled(module):
    return {name: value.double() for name, value in module.state_dict().items()}


@pytest.mark.gpu
@torch.no_grad()
def test_a_slower_kernel_is_left_out(monkeypatch):
    module, x = torch.nn.Linear(4096, 4096).cuda().half(), torch.randn(512, 4096).cuda().half()
    options = {"max_trials": 0, "space": {"rows": 16, "cols": 8}}
    assert_close(torch.compile(module, backend="tvm_dsm", options=options)(x), module(x), 2e-3)
    assert [outcome.reason for outcome in report()] == ["that is faster"]


@pytest.mark.parametrize("target", TARGETS)
def test_a_dense_kernel_is_an_operator(target):
    program = programs.chain(20, 64, 32, 32, bias=True)
    operator, arrays = custom_op(tvm_dsm.tune(program.mod, target, max_trials=0).build()), program.inputs()
    tensors = [torch.tensor(array, device="cpu" if target == "llvm" else "cuda") for array in arrays]
    for _ in range(2):
        program.check(operator(*tensors).cpu(), arrays)
    assert set(torch.library.opcheck(operator, tensors).values()) == {"SUCCESS"}


def test_a_name_belongs_to_one_kernel():
    first, second = (tvm_dsm.tune(tvm_dsm.workloads.linear(n, 8, 8), "llvm").build() for n in (4, 5))
    assert custom_op(first, "mine") is custom_op(first, "mine") is torch.ops.tvm_dsm.mine.default
    with pytest.raises(OptionError, match="already another kernel"):
        custom_op(second, "mine")
    with pytest.raises(OptionError, match="identifier"):
        custom_op(second, "a(Tensor b)")


def test_a_repeated_call_still_refuses_and_copies_what_it_must():
    kernel = tvm_dsm.tune(tvm_dsm.workloads.linear(16, 16, 16, dtype="float32"), "llvm").build()
    x, w, y = torch.randn(3, 16, 16)
    for array in (x, x.T, torch.randn(257)[1:].view(16, 16), torch._neg_view(x), torch.nn.Parameter(x)):
        assert_close(kernel(array, w, y), array @ w.T)
    for wrong in ((x, w, x), (x[:8], w, y), (x.double(), w, y)):
        with pytest.raises(ArgumentError):
            kernel(*wrong)
    tensors = [tvm.runtime.tensor(each.detach().numpy()) for each in (x, w, y)]
    assert_close(kernel(*tensors).numpy(), x @ w.T)


PRODUCTS = {
    "C[i,j] = A[i,k] * B[k,j]": ("ik,kj->ij", {"B": (9, 5)}),
    "y[k] = -2 * A[i,k] * x[i]": ("ik,i->k", {"x": (12,)}),
    "D[i,j] = A[i,j] * B[i,k] * C[j,k]": ("ij,ik,jk->ij", {"B": (12, 4), "C": (9, 4)}),
}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("text", PRODUCTS)
def test_a_sparse_operator_has_the_gradients_of_the_dense_product(text, target):
    (formula, shapes), device = PRODUCTS[text], "cpu" if target == "llvm" else "cuda"
    a = scipy.sparse.random_array((12, 9), density=0.3, rng=0, format="csr")
    kernel = tvm_dsm.tune(tvm_dsm.sparse.compute(text, A=a, **shapes), target, max_trials=0).build()
    operator, at = custom_op(kernel, max_trials=0), tuple(map(torch.tensor, np.array(a.tocoo().coords, np.int64)))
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


def test_a_sparse_operator_trains_under_torch_compile():
    a = scipy.sparse.random_array((12, 9), density=0.3, rng=1, dtype=np.float32)
    mod = tvm_dsm.sparse.compute("C[i,j] = A[i,k] * B[k,j]", A=a, B=(9, 4))
    operator, b = custom_op(tvm_dsm.tune(mod, "llvm", max_trials=0).build(), max_trials=0), torch.randn(9, 4)
    torch.compile(lambda b: operator(b).sum(), backend="aot_eager", fullgraph=True)(b.requires_grad_()).backward()
    assert_close(b.grad, torch.tensor(a.T @ np.ones((12, 4))))


def test_an_epilogue_has_no_gradient():
    mod = tvm_dsm.sparse.compute("y[i] = relu(A[i,k] * x[k])", A=scipy.sparse.eye_array(4), x=(4,))
    y = custom_op(tvm_dsm.tune(mod, "llvm", max_trials=0).build())(torch.ones(4).double().requires_grad_())
    with pytest.raises(ExpressionError, match="no gradient"):
        y.sum().backward()
