"""Trains PyTorch Geometric's GAT on a whole graph, and its GraphSAGE on sampled minibatches, with our kernels.

It needs torch and torch_geometric. The graph has planted communities, and the task is to name each node's.
"""

import copy

import torch
from torch.nn.functional import cross_entropy
from torch_geometric.nn import GAT, GraphSAGE

import tvm_dsm.torch

NODES, DEGREE, FEATURES, CLASSES, KNOWN = 3000, 16, 32, 4, 1000
torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")
torch.manual_seed(0)

labels = torch.arange(NODES) % CLASSES
strays = torch.randint(CLASSES, (NODES, DEGREE)) * (torch.rand(NODES, DEGREE) < 0.2)
neighbours = (labels[:, None] + CLASSES * torch.randint(NODES, (NODES, DEGREE)) + strays) % NODES
edge_index = torch.stack([neighbours.flatten(), torch.arange(NODES).repeat_interleave(DEGREE)])
x = torch.randn(NODES, FEATURES) + 0.3 * torch.randn(CLASSES, FEATURES)[labels]


def whole_graph(model):
    return cross_entropy(model(x, edge_index)[:KNOWN], labels[:KNOWN])


def minibatch(model):
    """Two hops of five neighbours from 64 nodes: another graph at each step."""
    seeds = frontier = torch.randperm(KNOWN)[:64]
    hops = []
    for _ in range(2):
        targets = frontier.repeat_interleave(5)
        hops.append(torch.stack([neighbours[targets, torch.randint(DEGREE, targets.shape)], targets]))
        frontier = hops[-1][0].unique()
    nodes, edges = torch.cat(hops, 1).unique(return_inverse=True)
    return cross_entropy(model(x[nodes], edges)[torch.searchsorted(nodes, seeds)], labels[seeds])


gat, sage = GAT(FEATURES, 32, 2, CLASSES, heads=4), GraphSAGE(FEATURES, 32, 2, CLASSES)
for plain, loss in ((gat, whole_graph), (sage, minibatch)):
    model = tvm_dsm.torch.accelerate(copy.deepcopy(plain))
    got, want = (torch.autograd.grad(whole_graph(each), next(each.parameters()))[0] for each in (model, plain))
    error, optimizer = torch.dist(got, want) / want.norm(), torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(60):
        optimizer.zero_grad()
        loss(model).backward()
        optimizer.step()
    accuracy = (model(x, edge_index).argmax(1) == labels)[KNOWN:].float().mean()
    print(f"{type(model).__name__}. Relative error of the gradient: {error:.1e}. Accuracy on new nodes: {accuracy:.0%}")
    assert error < 1e-4 and accuracy > 0.9
