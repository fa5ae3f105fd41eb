"""Values and matrices that come from PyTorch's arrays, and are packed where they are."""

import pickle

import numpy as np
import pytest
import scipy.sparse
from programs import HOPPER

import tvm_dsm
from tvm_dsm.errors import ArgumentError
from tvm_dsm.runtime.kernel import Kernel
from tvm_dsm.sparse.codegen.function import Recipe
from tvm_dsm.sparse.formats.on_device import DeviceRows, pack_on_device
from tvm_dsm.sparse.kernel import numbers_of

torch = pytest.importorskip("torch")

CASES = {
    "SpMM": ("Y[i,j] = A[i,k] * X[k,j]", {"format": "dcsr", "sort": 1}, lambda a, x: a @ x),
    "transposed": ("Y[i,j] = A[k,i] * X[k,j]", {"format": "csr", "sort": 2}, lambda a, x: a.T @ x),
    "SDDMM": (
        "D[i,k] = A[i,k] * X[i,j] * X[k,j]",
        {"format": "csr", "rows": 4},
        lambda a, x: (a * (x @ x.T)).tocsr().data,
    ),
    "program": ("let T[i,j] = A[i,k] * X[k,j]; Y[i,j] = A[k,i] * T[k,j]", {"format": "csr"}, lambda a, x: a.T @ a @ x),
}


def matrix(n, seed):
    rng = np.random.default_rng(seed)
    return scipy.sparse.csr_array((rng.random((n, n)) < rng.random((n, 1)) ** 8) * rng.random((n, n), "float32"))


def built(name, target, **pins):
    mod = tvm_dsm.sparse.compute(CASES[name][0], A=matrix(90, 0), X=(90, 16))
    return tvm_dsm.tune(mod, target, max_trials=0, space=CASES[name][1] | pins).build()


@pytest.mark.parametrize("name", ["SpMM", "transposed", "SDDMM"])
def test_a_kernel_takes_the_arrays_that_pytorch_packs(name):
    kernel, a, x = built(name, "llvm"), matrix(90, 0), np.random.default_rng(0).random((90, 16), "float32")
    recipe, coords = (
        Recipe.from_json(kernel._binary.signature.recipe),
        [torch.tensor(each) for each in a.tocoo().coords],
    )
    rows = DeviceRows.of(*coords[:: -1 if name == "transposed" else 1], 90)
    packed = pack_on_device(kernel.workload.product, recipe.plan, rows)
    numbers = [(packed.numbers | numbers_of(kernel.workload.pattern))[each] for each in recipe.numbers]
    own = Kernel(kernel._binary, [*numbers, packed.index.numpy(), a.data[packed.sources]])
    np.testing.assert_allclose(own(x), CASES[name][2](a, x), rtol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_they_stay_on_the_gpu_until_the_host_needs_them(name, monkeypatch, tmp_path):
    kernel = built(name, HOPPER, **({"threads": 128} if name == "SDDMM" else {"bucket": 4}))
    first, other = matrix(90, 0), matrix(700, 1)
    values, tensor = torch.tensor(first.data).cuda(), torch.tensor(other.toarray()).cuda().to_sparse_csr()
    with monkeypatch.context() as patch:
        patch.setattr(torch.Tensor, "cpu", None)
        made = [(kernel.with_values(values), first), (resident := kernel.with_matrix(tensor), other)]
        made += [
            (resident.with_values(-tensor.values()), -other),
            (resident.with_matrix(tensor.to_sparse_coo()), other),
        ]
    values.zero_(), tensor.values().zero_()
    resident.export(tmp_path / "k.so")
    made += [(tvm_dsm.load(tmp_path / "k.so"), other), (pickle.loads(pickle.dumps(made[0][0])), first)]
    for each, a in made:
        x = torch.rand(a.shape[0], 16)
        np.testing.assert_allclose(each(x.cuda()).cpu(), CASES[name][2](a, x.numpy()), rtol=1e-4)
        assert (each.pattern != a).nnz == 0
    tensor.col_indices()[3] = 700
    with pytest.raises(ArgumentError, match="outside its shape"):
        kernel.with_matrix(tensor)
