"""Tunes a graph convolution's sparse product for this CPU, and reuses it for a minibatch's subgraph.

With target="cuda -arch=sm_90a" and arrays on the GPU, the same code runs there.
"""

import timeit

import numpy as np
import scipy.sparse

import tvm_dsm

# A graph in which a few nodes have most of the edges. tvm_dsm.sparse.load reads a real one from a file.
rng, nodes, features = np.random.default_rng(0), 10_000, 128
ends = (nodes * rng.random((2, 200_000)) ** 3).astype(int)
graph = scipy.sparse.csr_array((rng.random(200_000, np.float32), tuple(ends)), shape=(nodes, nodes))

layer = tvm_dsm.sparse.compute(
    "H[i,j] = relu(A[i,k] * X[k,j] + bias[j])", A=graph, X=(nodes, features), bias=(features,)
)
result = tvm_dsm.tune(layer, target="llvm", max_trials=12)
print(result)
kernel = result.build()

x, bias = rng.standard_normal((nodes, features), np.float32), rng.standard_normal(features, np.float32)
h = kernel(x, bias)
ours = min(timeit.repeat(lambda: kernel(x, bias, h), number=1, repeat=20))
theirs = min(timeit.repeat(lambda: np.maximum(graph @ x + bias, 0), number=1, repeat=20))
print(f"tvm_dsm takes {ours * 1e3:.2f} ms, and SciPy {theirs * 1e3:.2f} ms")

# Another pattern, of another size, needs no tuning and no compiling.
batch = rng.choice(nodes, 2000, replace=False)
subgraph = graph[batch][:, batch]
h_batch = kernel.with_matrix(subgraph)(x[batch], bias)

for got, matrix, inputs in ((h, graph, x), (h_batch, subgraph, x[batch])):
    expected = np.maximum(matrix.astype("float64") @ inputs + bias, 0)
    error = np.linalg.norm(got - expected) / np.linalg.norm(expected)
    print(f"Relative error against float64: {error:.1e}")
    assert error < 1e-5
