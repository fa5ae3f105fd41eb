"""Fuses a small chain into one kernel by hand: a cluster shares the hidden layer, which never leaves registers."""

import numpy as np
import tvm
from tvm.s_tir import Schedule

import tvm_dsm
from tvm_dsm.schedule import as_serial, cluster_bind, dsm_reduce_scatter, multicast, place

sch = Schedule(tvm_dsm.workloads.ffn(tokens=128, width=256, hidden=512))
up, hidden, down = map(sch.get_sblock, ("up", "hidden", "down"))

# 1. Tile the second product. A cluster gets a 64 x 64 tile of Y, and each of its CTAs 64 terms of the sum.
rows, cols, terms = sch.get_loops(down)
row_tiles, rows = sch.split(rows, [None, 64])
col_tiles, cols = sch.split(cols, [None, 64])
slices, terms = sch.split(terms, [8, 64])
sch.reorder(row_tiles, col_tiles, slices, rows, cols, terms)
sch.bind(row_tiles, "blockIdx.x")
sch.bind(col_tiles, "blockIdx.y")

# 2. Fuse: each CTA computes just the slice of the hidden layer that it will multiply.
sch.compute_at(hidden, slices)
sch.compute_at(up, slices)
rows, cols, terms = sch.get_loops(up)[-3:]
steps, terms = sch.split(terms, [None, 64])
sch.reorder(steps, rows, cols, terms)

# 3. Say who hands what to whom.
cluster_bind(sch, slices)
multicast(sch, slices)  # all eight need the same rows of X
place(sch, hidden, "register")
dsm_reduce_scatter(sch, down, slices)

kernel, device = tvm_dsm.build(sch, "cuda -arch=sm_90a"), tvm.cuda()
print(sch.trace)
if not device.exist or device.compute_version != "9.0":
    print("There is no H100 here, so the same schedule runs serially on the CPU.")
    kernel, device = tvm_dsm.build(as_serial(sch.mod), "llvm"), tvm.cpu()

rng = np.random.default_rng(0)
x, w1, w2 = ((rng.standard_normal(param.shape) / 8).astype("float16") for param in kernel.params[:3])
y = kernel(*(tvm.runtime.tensor(array, device) for array in (x, w1, w2))).numpy()
expected = np.maximum(x.astype("float64") @ w1.T.astype("float64"), 0) @ w2.T.astype("float64")
error = np.linalg.norm(y - expected) / np.linalg.norm(expected)
print(f"Relative error against float64: {error:.1e}")
assert error < 1e-3
