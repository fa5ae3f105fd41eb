"""Trains a two-layer graph convolutional network, whose sparse products and their gradients are tuned kernels.

It needs torch. The graph has planted communities, and the task is to name each node's.
"""

import numpy as np
import scipy.sparse
import torch

import tvm_dsm.torch

NODES, FEATURES, HIDDEN, CLASSES = 3000, 32, 64, 4
device, target = ("cuda", "cuda") if torch.cuda.is_available() else ("cpu", "llvm")

rng = np.random.default_rng(0)
communities, sources = np.arange(NODES) % CLASSES, rng.integers(NODES, size=8 * NODES)
strays = rng.integers(CLASSES, size=len(sources)) * (rng.random(len(sources)) < 0.2)
targets = (sources + CLASSES * rng.integers(NODES, size=len(sources)) + strays) % NODES
edges = scipy.sparse.coo_array((np.ones(len(sources)), (sources, targets)), (NODES, NODES))
edges = edges + edges.T + scipy.sparse.eye_array(NODES)
a = (scipy.sparse.diags_array(1 / edges.sum(1)) @ edges).astype(np.float32)  # the mean of the neighbours


def aggregation(width):
    mod = tvm_dsm.sparse.compute("C[i,j] = A[i,k] * B[k,j]", A=a, B=(NODES, width))
    return tvm_dsm.torch.custom_op(tvm_dsm.tune(mod, target, max_trials=8).build(), max_trials=8)


torch.manual_seed(0)
labels = torch.tensor(communities, device=device)
x = torch.randn(NODES, FEATURES, device=device) + 0.2 * torch.randn(CLASSES, FEATURES, device=device)[labels]
first, second = torch.nn.Linear(FEATURES, HIDDEN).to(device), torch.nn.Linear(HIDDEN, CLASSES).to(device)
ours = aggregation(HIDDEN), aggregation(CLASSES)


def scores(aggregations):
    return aggregations[1](second(aggregations[0](first(x)).relu()))


def gradient(aggregations):
    return torch.autograd.grad(torch.nn.functional.cross_entropy(scores(aggregations), labels), first.weight)[0]


want = gradient([torch.tensor(a.toarray(), device=device).mm] * 2)
error = torch.dist(gradient(ours), want) / want.norm()
print(f"Relative error of the gradient: {error:.1e}")

optimizer, known = torch.optim.Adam([*first.parameters(), *second.parameters()], 0.02), NODES // 10
for _ in range(50):
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(scores(ours)[:known], labels[:known]).backward()
    optimizer.step()
accuracy = (scores(ours).argmax(1) == labels)[known:].float().mean()
print(f"Accuracy on the other nodes: {accuracy:.0%}")
assert error < 1e-5 and accuracy > 0.9
