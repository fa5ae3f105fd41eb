"""Graphs that are new at each call, and PyTorch Geometric."""

import copy
import subprocess
import sys

import pytest

from tvm_dsm.errors import ArgumentError
from tvm_dsm.meta_schedule_rules import sparse_space
from tvm_dsm.sparse.gpu.sorting import edge_sorter

torch = pytest.importorskip("torch")
pyg = pytest.importorskip("torch_geometric")
from tvm_dsm.pytorch.graphs import geometric, running  # noqa: E402
from tvm_dsm.pytorch.graphs.edges import Edges, edges_of  # noqa: E402
from tvm_dsm.torch import accelerate, spmm  # noqa: E402

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def edges(nodes, count, device):
    return (torch.rand(2, count) ** 2 * nodes).long().to(device)


def assert_same(got, want, leaves):
    torch.testing.assert_close(got, want)
    weights = torch.randn_like(want)
    for pair in zip(
        *(torch.autograd.grad(y, own, weights) for y, own in zip((got, want), leaves, strict=True)), strict=True
    ):
        torch.testing.assert_close(*pair)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("reduce", ["sum", "mean", "max", "min"])
def test_spmm_takes_a_new_graph_at_each_call_and_compiles_once(reduce, device):
    torch.manual_seed(0)
    counts, operators = [], set(torch.ops.tvm_dsm)
    for nodes, layout in ((40, torch.sparse_coo), (75, torch.sparse_csr), (9, torch.sparse_csc)):
        at = edges(nodes, 2 * nodes, device).unique(dim=1)
        values, x = (
            torch.randn(shape, device=device).double().requires_grad_() for shape in (at.shape[1], (nodes + 3, 2, 3))
        )
        a = torch.sparse_coo_tensor(at, values, (nodes, nodes + 3)).coalesce().to_sparse(layout=layout)
        want = pyg.utils.scatter(values[:, None, None] * x[at[1]], at[0], 0, nodes, reduce)
        assert_same(spmm(a, x, reduce), want, [(x, values) if layout == torch.sparse_coo else (x,)] * 2)
        counts.append(len(running._compiled))
    assert counts[0] == counts[-1] and set(torch.ops.tvm_dsm) == operators


def test_spmm_with_ties_no_edges_or_bad_ones():
    index, x = pyg.EdgeIndex([[0, 0, 0, 2], [1, 2, 1, 0]], sparse_size=(4, 3)), torch.ones(3, 1, requires_grad=True)
    assert_same(spmm(index, x, "max"), pyg.utils.scatter(x[index[1]], index[0], 0, 4, "max"), [x, x])
    assert spmm(torch.zeros(2, 3).to_sparse(), x, "min").tolist() == [[0], [0]]
    with pytest.raises(ArgumentError, match="outside the shape"):
        spmm(pyg.EdgeIndex([[0], [3]], sparse_size=(4, 3)), x)
    with pytest.raises(ArgumentError, match="Expected 3 rows"):
        spmm(index, x[:2])


@pytest.mark.gpu
@pytest.mark.digest(dtype=["int64"])
@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_few_edges_are_sorted_as_pytorch_sorts_them(dtype):
    edge_sorter(dtype, "sm_90a")
    hubs = [((1, 2), 1024), ((1, 2), 1025), ((1 << 19, 3), 9000), ((1, 700), 1 << 19)]
    for shape, count in (((1, 1), 1), ((33, 1024), 5000), ((70_000, 2049), 300_000), *hubs):
        ends = [edges(nodes, count, "cuda")[0].to(getattr(torch, dtype)) for nodes in shape]
        for axis in range(2):
            got, want = (kind(*ends, shape).sorted_by(axis) for kind in (edges_of, Edges))
            assert all(map(torch.equal, got, want))


@pytest.mark.gpu
def test_an_edge_outside_the_graph_fails_an_assertion_on_the_gpu():
    edge = "torch_geometric.EdgeIndex([[0], [2**32]], sparse_size=(4, 3), device='cuda')"
    script = f"import torch, torch_geometric, tvm_dsm.torch; tvm_dsm.torch.spmm({edge}, torch.ones(3, 1).cuda()).cpu()"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode and "An edge has an end outside the graph" in done.stdout + done.stderr


@pytest.mark.parametrize("pins", [{"prefetch": 8}, {"strips_outside": 2, "repeat": 1}], ids=str)
def test_edges_are_packed_for_the_plans_of_a_large_graph(pins, monkeypatch):
    monkeypatch.setattr(sparse_space, "_LARGE_OPERAND", 0)
    monkeypatch.setattr(running, "_compiled", {})
    monkeypatch.setattr(running, "space_of", lambda *args, space_of=running.space_of: space_of(*args) | pins)
    torch.manual_seed(0)
    at, x = edges(50, 300, "cpu"), torch.randn(50, 64).double().requires_grad_()
    assert_same(spmm(pyg.EdgeIndex(at, sparse_size=(50, 50)), x), pyg.utils.scatter(x[at[1]], at[0], 0, 50), [x, x])


MODELS = {
    "gcn": lambda: pyg.nn.GCN(6, 8, 2),
    "sage": lambda: pyg.nn.GraphSAGE(6, 6, 2, aggr="max", act="tanh"),
    "gat": lambda: pyg.nn.GAT(6, 8, 2, heads=2),
    "gat averaged": lambda: pyg.nn.GATConv(6, 4, heads=3, concat=False, residual=True, add_self_loops=False),
    "gat with dropout": lambda: pyg.nn.GATConv(6, 4, heads=2, dropout=0.3),
    "transformer": lambda: pyg.nn.TransformerConv(6, 4, heads=3),
    "with dropout": lambda: pyg.nn.TransformerConv(6, 4, heads=2, dropout=0.3),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", MODELS)
def test_a_model_keeps_pygs_numbers_and_gradients(name, device, monkeypatch):
    torch.manual_seed(0)
    theirs = MODELS[name]().double().to(device)
    ours, index, x = (
        copy.deepcopy(accelerate(copy.deepcopy(theirs))),
        edges(30, 80, device),
        torch.randn(30, 6).double().to(device),
    )
    for graph in (index, pyg.EdgeIndex(index, sparse_size=(30, 30)).sort_by("col")[0], index):
        torch.manual_seed(1)
        want = theirs(x, graph)
        with monkeypatch.context() as patch:
            patch.setattr(pyg.nn.MessagePassing, "aggregate", None)
            torch.manual_seed(1)
            got = ours(x, graph)
        assert_same(got, want, [list(each.parameters()) for each in (ours, theirs)])
        index[0, 0] = 7


@pytest.mark.parametrize("device", DEVICES)
def test_torch_func_gives_pygs_gradient(device):
    theirs, x = pyg.nn.SAGEConv(6, 4).double().to(device), torch.randn(30, 6).double().to(device)
    index, layers = edges(30, 80, device), (accelerate(copy.deepcopy(theirs)), theirs)
    torch.testing.assert_close(*(torch.func.grad(lambda x, f=f: f(x, index).square().sum())(x) for f in layers))


def test_edges_that_a_sampler_refills_through_numpy_are_seen():
    torch.manual_seed(0)
    theirs, index, x = pyg.nn.GraphSAGE(6, 6, 2, aggr="max").double(), edges(30, 80, "cpu"), torch.randn(30, 6).double()
    ours = accelerate(copy.deepcopy(theirs))
    for _ in range(2):
        torch.testing.assert_close(ours(x, index), theirs(x, index))
        index.numpy()[:] = edges(30, 80, "cpu").numpy()


def test_on_a_device_the_layers_of_one_pass_share_a_packing_and_the_next_pass_has_its_own():
    index, x = torch.empty((2, 80), dtype=torch.int64, device="meta"), torch.empty((30, 6), device="meta")
    layers = [pyg.nn.SAGEConv(6, 6) for _ in range(2)]
    first, second, third, fourth = (geometric._edges(layer, index, (x, x)) for layer in layers * 2)
    assert first is second and third is fourth and first is not third


def test_two_kinds_of_node_attention_weights_and_what_stays_with_pyg():
    torch.manual_seed(0)
    pair, index = (torch.randn(12, 6), torch.randn(5, 6)), torch.stack([torch.arange(12), torch.arange(12) % 4])
    calls = [
        (pyg.nn.SAGEConv(6, 3), {}),
        (pyg.nn.SAGEConv(6, 3, aggr="std"), {}),
        (pyg.nn.GATConv(6, 3, add_self_loops=False, edge_dim=2), {"edge_attr": torch.randn(12, 2)}),
        (pyg.nn.TransformerConv(6, 3), {"return_attention_weights": True}),
    ]
    for layer, options in calls:
        torch.testing.assert_close(
            accelerate(copy.deepcopy(layer))(pair, index, **options), layer(pair, index, **options)
        )
