"""The torch.compile backend."""

import functools
import subprocess
import sys
from importlib import metadata

import pytest
from tvm import te

import tvm_dsm

torch = pytest.importorskip("torch")
from models import BLOCKS, Attention, Block, assert_close, tokens  # noqa: E402
from torch._inductor.compile_fx import compile_fx  # noqa: E402

import tvm_dsm.torch  # noqa: E402
from tvm_dsm.pytorch.comparison import calls_in_pytorch  # noqa: E402
from tvm_dsm.pytorch.operators import inference_op  # noqa: E402
from tvm_dsm.pytorch.rewriting import replace_layers  # noqa: E402
from tvm_dsm.torch import report  # noqa: E402

pytestmark = pytest.mark.usefixtures("fresh_dynamo")


def rewritten_on_cpu(module, served, whole=True, graphs=None, **options):
    """The backend's own rewriting, with CPU kernels for the layers and no code generation for the rest."""

    def serve(layers):
        served.extend(map(str, layers))
        distinct = {layer.func: layer for layer in layers}
        for layer in (each for each in distinct.values() if each.products and not each.part.reason):
            calls_in_pytorch(layer, lambda shape, dtype: torch.zeros(shape, dtype=dtype), 1)[0]()
        return {func: tvm_dsm.tune(func, "llvm") for func in distinct}

    def inner(graph, examples, **_):
        replace_layers(graph, serve)
        assert whole != any("mm" in str(node.target).replace("bmm", "") for node in graph.graph.nodes)
        if graphs is not None:
            graphs.append(graph)
        torch._inductor.fx_passes.post_grad.view_to_reshape(graph)
        return torch._functorch.aot_autograd.make_boxed_func(graph.forward)

    backend = functools.partial(compile_fx, inner_compile=inner)
    return torch._functorch.config.patch(enable_autograd_cache=False)(torch.compile(module, backend=backend, **options))


@pytest.mark.parametrize("block", BLOCKS, ids=str)
@torch.no_grad()
def test_each_spelling_of_a_block_is_one_chain_with_the_same_result(block):
    module, x, served = Block(**block).half(), tokens(2, 5).half(), []
    assert_close(rewritten_on_cpu(module, served)(x), module(x), 3e-3)
    assert served == [f"{'gated ' * ('gate' in block)}gemm + gemm, 10 rows of 48 -> 160 -> 48, float16"]


@torch.no_grad()
def test_stacked_projections_and_a_shown_hidden_layer_with_sizes_that_vary():
    module, served = torch.nn.Sequential(Attention(), torch.nn.Softmax(-1), Block(shows_hidden=True)).half(), []
    compiled = rewritten_on_cpu(module, served, dynamic=True)
    for batch in ((2, 5), (3, 7)):
        assert_close(compiled(tokens(*batch).half()), module(tokens(*batch).half()), 3e-3)
    assert [name.split(",")[:2] for name in served] == [
        ["stacked gemm", " any rows of 48 -> 160"],
        *(["gemm", f" any rows of {sizes}"] for sizes in ("32 -> 48", "48 -> 160", "160 -> 48")),
    ]


@pytest.mark.parametrize("dynamic", [False, True])
@torch.no_grad()
def test_a_norm_joins_its_product_and_a_residual_the_one_before(dynamic):
    norms = torch.nn.RMSNorm(48), torch.nn.LayerNorm(48)
    module = torch.nn.Sequential(norms[0], torch.nn.Linear(48, 48), Block(), norms[1], torch.nn.Linear(48, 16)).half()
    x, served = tokens(2, 5).half(), []
    assert_close(rewritten_on_cpu(module, served, dynamic=dynamic)(x), module(x), 3e-3)
    assert [name.split(",")[0] for name in served] == ["norm + gemm", "gemm + gemm", "norm + gemm"]


def written(cache, places, rows):
    cache[:, :, places] = rows
    return cache


attend = torch.nn.functional.scaled_dot_product_attention
BETWEEN_LAYERS = {
    "slices": lambda h, cache, i: torch.cat([h[:, 1], h[:, -2].flip(0)], 1)[:, 1::3].expand(2, 2, -1, -1).clone(),
    "halves of the batch": lambda h, cache, i: torch.sub(*h.split(1)) + torch.add(h[1:], 2, alpha=3),
    "padding": lambda h, cache, i: torch.nn.functional.pad(h[..., :10], (0, 6), value=2.0),
    "positions": lambda h, cache, i: torch.where((torch.arange(16) * 2 > i[:, None] + 7) | (i[:, None] == 0), h, 1.5),
    "causal, with more keys": lambda h, cache, i: attend(h, cache, cache, is_causal=True, enable_gqa=True, scale=0.3),
    "a bias": lambda h, cache, i: attend(h, h, h, attn_mask=cache[0, 0, :3, :3]),
    "a write": lambda h, cache, i: attend(h, *[written(cache, i, h[:, 2:])] * 2, enable_gqa=True),
    "a write after a read": lambda h, cache, i: (
        cache[:, :, :3] @ cache[0, 0, :8].T[:, :8].repeat(1, 2) + written(cache, i, h[:, :2])[:, :, 5:]
    ),
    "two writes": lambda h, cache, i: written(written(cache, i, h[:, :2]), i - 1, h[:, 2:])[:, :, 2:],
}


@pytest.mark.parametrize("name", BETWEEN_LAYERS)
@torch.no_grad()
def test_work_between_two_layers_has_eagers_result_and_effects(name):
    torch.manual_seed(0)
    first, last = torch.nn.Linear(48, 64).half(), torch.nn.Linear(16, 8).half()

    def function(x, cache, places):
        return last(BETWEEN_LAYERS[name](first(x).unflatten(-1, (4, 16)).transpose(1, 2), cache, places)), cache

    x, caches, places = (
        tokens(2, 3).half(),
        torch.randn(2, 2, 8, 16).half().repeat(2, 1, 1, 1, 1),
        torch.tensor([4, -1, 0]),
    )
    got = rewritten_on_cpu(function, [], whole=None)(x, own := caches[0].clone(), places)
    for ours, eager in zip((*got, own), (*function(x, caches[1], places), caches[1]), strict=True):
        assert_close(ours, eager, 3e-3)


def test_what_it_cannot_serve_runs_in_pytorch_and_is_reported():
    module, x = Block(), tokens(2, 5)
    compiled = torch.compile(lambda x: torch.special.i0e(module(x)), backend="tvm_dsm")
    with torch.no_grad():
        assert_close(compiled(x), torch.special.i0e(module(x)))
    assert "product that gives float32 [10, 160]: left with PyTorch, as cpu is not" in str(report(clear=True))
    got, want = (torch.autograd.grad(y.sum(), module.first.weight) for y in (compiled(x), torch.special.i0e(module(x))))
    assert_close(*got, *want)
    assert {outcome.reason for outcome in report()} == {"it is compiled for training"}


def test_an_operator_tells_apart_parameters_of_one_name_and_gives_several_results():
    a, b = (te.placeholder((4,), "float32") for _ in range(2))
    kernel = tvm_dsm.tune(te.create_prim_func([a, b, a - b, a * b]), "llvm").build()
    x, y, out = torch.arange(4.0), torch.full((4,), 2.0), torch.empty(2, 16)[:, :4]
    for _ in range(2):
        torch.testing.assert_close(inference_op(kernel)([x, y]), (x - y, x * y))
        assert len(kernel(x, y, *out)) == 2
    with pytest.raises(tvm_dsm.errors.ArgumentError, match="overlaps"):
        kernel(x, y, out[0], out[0])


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


class Projections(Attention):
    def forward(self, x, shown):
        q, k, v = self.q(x), self.k(x), self.v(x)
        return (q, k.unflatten(-1, (4, 16)).transpose(1, 2), v[:1]) if shown else ((q * k).sum() + v.sum(),)


def assert_laid_out_alike(got, want, tolerance):
    for ours, eager in zip(got, want, strict=True):
        assert_close(ours, eager, tolerance)
        assert (ours.stride(), ours.storage_offset()) == (eager.stride(), eager.storage_offset())
    assert len({each.untyped_storage().data_ptr() for each in got}) == len(got)


@torch.no_grad()
def test_results_that_leave_the_graph_have_eagers_strides_with_no_copy():
    module, x, graphs = Projections().half(), tokens(2, 5).half(), []
    compiled = rewritten_on_cpu(module, [], graphs=graphs)
    for shown in (True, False):
        assert_laid_out_alike(compiled(x, shown), module(x, shown), 3e-3)
    assert [graph.code.count("aten.clone") for graph in graphs] == [0, 0]


@pytest.mark.parametrize("order", [torch.contiguous_format, torch.channels_last], ids=str)
@torch.no_grad()
def test_a_convolution_that_leaves_the_graph_has_eagers_strides(order):
    module, served = torch.nn.Conv2d(8, 16, 1).half(), []
    x = torch.randn(2, 8, 3, 5).to(torch.half, memory_format=order)
    assert_laid_out_alike([rewritten_on_cpu(module, served)(x)], [module(x)], 3e-3)
    assert len(served) == 1


@pytest.mark.gpu
@torch.no_grad()
def test_q_k_and_v_leave_inductor_with_eagers_strides(monkeypatch):
    monkeypatch.setattr("tvm_dsm.pytorch.backend.compare", lambda kernel, layer: (1.0, 2.0))
    module, x = Projections().cuda().half(), tokens(2, 50).cuda().half()
    got = torch.compile(module, backend="tvm_dsm", options={"max_trials": 0, "force_shape_pad": True})(x, True)
    assert_laid_out_alike(got, module(x, True), 3e-3)
    assert [(outcome.replaced, outcome.count) for outcome in report()] == [(True, 1)], str(report())
    assert "100 rows" in report()[0].layer
