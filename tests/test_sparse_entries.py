"""The order of a matrix's entries, in every layout and through every call that takes or returns them."""

import functools

import numpy as np
import pytest
import scipy.sparse
import tvm
from numpy.testing import assert_array_equal
from programs import HOPPER
from sparse_sampling import Sample
from tvm import relax

import tvm_dsm
from tvm_dsm.errors import ArgumentError, OptionError
from tvm_dsm.sparse import compute

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore:Sparse .* tensor support is in beta", "ignore:Sparse invariant")

SPMV, SDDMM = "y[i] = A[i,k] * x[k]", "D[i,j] = A[i,j] * B[i,k] * C[j,k]"
SHAPE, ORDERS = (6, 8), (None, "given", "csr")
X, B, C = (np.random.default_rng(0).integers(1, 9, shape).astype(float) for shape in (8, (6, 4), (8, 4)))
CSC = scipy.sparse.csc_array([[1.0, 2], [3, 4]])

each_device = pytest.mark.parametrize("target", ["llvm", pytest.param(HOPPER, marks=pytest.mark.gpu)])


def built(text, target="llvm", space=None, **operands):
    return tvm_dsm.tune(compute(text, **operands), target, max_trials=0, space=space).build()


def shuffled(seed, shape=SHAPE, count=30):
    """Small integers, so that every sum is exact. Some entries repeat."""
    rng = np.random.default_rng(seed)
    coords = tuple(rng.integers(0, extent, count) for extent in shape)
    return scipy.sparse.coo_array((rng.integers(1, 5, count).astype(float), coords), shape)


def unsorted(kind, coo):
    outer, inner = coo.coords[::-1] if kind is scipy.sparse.csc_array else coo.coords
    order = np.argsort(outer, kind="stable")
    starts = np.searchsorted(outer[order], np.arange(coo.shape[kind is scipy.sparse.csc_array] + 1))
    return kind((coo.data[order], inner[order], starts), coo.shape)


def tensor_of(a):
    layout = getattr(torch, f"sparse_{a.format}")
    return torch.sparse_compressed_tensor(a.indptr, a.indices, a.data, a.shape, layout=layout, check_invariants=False)


LAYOUTS = {
    "coo": lambda a: a,
    "coo matrix": scipy.sparse.coo_matrix,
    "unsorted csr": lambda a: unsorted(scipy.sparse.csr_array, a),
    "unsorted csc": lambda a: unsorted(scipy.sparse.csc_array, a),
    **{name: lambda a, name=name: a.copy().asformat(name) for name in ("csr", "csc", "lil", "dia")},
    "dok": lambda a: a.T.copy().todok().T,
    "bsr": lambda a: a.copy().tobsr((3, 2)),
    "torch coo": lambda a: torch.sparse_coo_tensor(np.array(a.coords), a.data, a.shape),
    "torch unsorted csr": lambda a: tensor_of(unsorted(scipy.sparse.csr_array, a)),
    "torch csr": lambda a: torch.tensor(a.toarray()).to_sparse_csr(),
    "torch csc": lambda a: torch.tensor(a.toarray()).to_sparse_csc(),
    "torch bsr": lambda a: torch.tensor(a.toarray()).to_sparse_bsr((3, 2)),
    "torch bsc": lambda a: torch.tensor(a.toarray()).to_sparse_bsc((3, 2)),
    "torch hybrid": lambda a: torch.tensor(a.toarray()).to_sparse(1),
}


def listed(matrix):
    """The entries in the matrix's own order, as its library places them: number them, and see where each lands."""
    if scipy.sparse.issparse(matrix) and matrix.format != "dia":
        return matrix.tocoo(copy=True)
    if scipy.sparse.issparse(matrix):
        values, dense = matrix.data, lambda data: type(matrix)((data, matrix.offsets), matrix.shape).toarray()
    else:
        matrix = matrix.clone()
        values = (matrix._values() if matrix.is_sparse else matrix.values()).numpy()
        dense = lambda data: (np.copyto(values, data), matrix.to_dense().numpy())[1]  # noqa: E731
    flat = values.flatten()
    places = [np.argwhere(dense(one.reshape(values.shape))) for one in np.eye(flat.size)]
    return scipy.sparse.coo_array((flat[[len(at) > 0 for at in places]], np.vstack(places).T), matrix.shape)


def entries(matrix, order):
    """In the order that a kernel should take, or None if it should refuse."""
    own = listed(matrix)
    (canonical := own.copy()).sum_duplicates()
    is_obvious = np.array_equal(own.coords, canonical.coords)
    return own if order == "given" or is_obvious else canonical if order == "csr" else None


@functools.cache
def kernels(order):
    a = scipy.sparse.eye_array(*SHAPE)
    spmv = built(SPMV, space={"format": "bcsr"}, A=a, x=X, entry_order=order)
    return spmv, built(SDDMM, A=a, B=B, C=C, entry_order=order)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_call_gives_scipys_answer_or_refuses(layout, order):
    for seed in range(3):
        a, (spmv, sddmm) = shuffled(seed), kernels(order)
        matrix = LAYOUTS[layout](a)
        spmv, own = spmv.with_matrix(matrix), entries(matrix, order)
        assert_array_equal(spmv(X), a @ X)
        assert (spmv.pattern.format, spmv.pattern.has_canonical_format) == ("csr", True)
        assert_array_equal(spmv.pattern.tocoo().coords, entries(matrix, "csr").coords)
        assert_array_equal(spmv.pattern.toarray(), a.toarray())
        assert_array_equal(spmv.with_values(LAYOUTS[layout](-a))(X), -a @ X)
        assert_array_equal(spmv.with_matrix(a).with_values(LAYOUTS[layout](-a))(X), -a @ X)
        if own is None:
            for refused in (
                functools.partial(spmv.with_values, np.ones(spmv.pattern.nnz)),
                functools.partial(sddmm.with_matrix, matrix),
            ):
                with pytest.raises(ArgumentError, match="entry_order"):
                    refused()
            continue
        values, dots, sddmm = np.arange(float(own.nnz)), (B @ C.T)[own.coords], sddmm.with_matrix(matrix)
        assert_array_equal(spmv.with_values(values)(X), scipy.sparse.coo_array((values, own.coords), SHAPE) @ X)
        assert_array_equal(sddmm(B, C), own.data * dots)
        assert_array_equal(sddmm.with_values(values)(B, C), values * dots)
        assert_array_equal(sddmm.with_values(LAYOUTS[layout](-a))(B, C), -own.data * dots)


def test_the_data_of_a_csc_matrix():
    x, operands = np.array([1.0, 0]), {"A": CSC, "x": (2,)}
    with pytest.raises(ArgumentError, match="ambiguous"):
        built(SPMV, **operands).with_values(CSC.data)
    assert built(SPMV, entry_order="given", **operands).with_values(CSC.data)(x).tolist() == [1, 3]
    assert built(SPMV, entry_order="csr", **operands).with_values(CSC.data)(x).tolist() == [1, 2]
    with pytest.raises(ArgumentError, match="ambiguous"):
        compute("D[i,j] = 2 * A[i,j]", A=CSC)
    with pytest.raises(OptionError, match="entry_order must be"):
        compute(SPMV, entry_order="csc", **operands)


def test_repeats_are_summed_before_a_function_or_a_maximum():
    a = scipy.sparse.coo_array(([2.0, 3, 2], ([0, 0, 0], [1, 0, 1])), (1, 2))
    kernel = built("y[i] = max(A[i,k] * x[k])", A=a, x=(2,), entry_order="given")
    assert (kernel(np.ones(2)), kernel.with_values([5, 1, -3])(np.ones(2))) == (4, 2)
    with pytest.raises(ArgumentError, match="not linear"):
        compute("D[i,j] = tanh(A[i,j])", A=a, entry_order="given")
    with pytest.raises(ArgumentError, match="must list its entries"):
        built("D[i,j] = -A[i,j] / 2", A=a, entry_order="given").with_values(a.tocsr())


def test_with_values_refuses_another_pattern():
    kernel = kernels(None)[0]
    for message, a in {
        r"lacks the entry \(0, 0\)": scipy.sparse.eye_array(*SHAPE, k=1),
        r"adds the entry \(0, 1\)": scipy.sparse.csr_array(np.ones(SHAPE)),
        "shape": scipy.sparse.eye_array(6),
    }.items():
        with pytest.raises(ArgumentError, match=message):
            kernel.with_values(a)


def test_the_order_shares_its_records_unless_it_changes_the_code():
    mods = [compute(SPMV, A=a, x=X, entry_order=order) for a in (shuffled(0), shuffled(0).tocsr()) for order in ORDERS]
    assert len({tvm.ir.save_json(mod["main"]) for mod in mods}) == 1


def test_an_output_in_the_given_order_tunes():
    a = shuffled(0)
    result = tvm_dsm.tune(compute(SDDMM, A=a, B=B, C=C, entry_order="given"), "llvm", max_trials=2)
    assert result.measured
    assert_array_equal(result.build()(B, C), a.data * (B @ C.T)[a.coords])


def test_an_export_keeps_the_order(tmp_path):
    def reopened(kernel):
        kernel.with_matrix(a).export(tmp_path / "kernel.so")
        return tvm_dsm.load(tmp_path / "kernel.so")

    a, other = shuffled(0), shuffled(1)
    spmv, sddmm = map(reopened, kernels("given"))
    assert_array_equal(spmv.with_values(-a.data)(X), -a @ X)
    assert_array_equal(sddmm(B, C), a.data * (B @ C.T)[a.coords])
    assert_array_equal(sddmm.with_matrix(other)(B, C), other.data * (B @ C.T)[other.coords])
    with pytest.raises(ArgumentError, match="ambiguous"):
        reopened(kernels(None)[0]).with_values(a.tocsr().data)


def test_a_relax_call_keeps_the_order():
    a, builder = shuffled(0), relax.BlockBuilder()
    x, b, c = (relax.Var(f"arg{i}", relax.TensorType(each.shape, "float64")) for i, each in enumerate((X, B, C)))
    with builder.function("main", [x, b, c]):
        y = builder.emit(tvm_dsm.relax.call_sparse(compute(SPMV, A=a, x=X, entry_order="given"), x))
        d = builder.emit(tvm_dsm.relax.call_sparse(compute(SDDMM, A=a, B=B, C=C, entry_order="given"), b, c))
        builder.emit_func_output(builder.emit(relax.op.concat([y, d])))
    got = tvm_dsm.tune(builder.get(), "llvm", max_trials=0).build()(X, B, C)
    assert_array_equal(got, np.concatenate([a @ X, a.data * (B @ C.T)[a.coords]]))


@each_device
@pytest.mark.parametrize("text", [SPMV, SDDMM])
def test_an_operator_takes_edge_weights_and_gives_their_gradient(text, target):
    a, operands = shuffled(0), {"x": X} if text == SPMV else {"B": B, "C": C}
    operator = tvm_dsm.torch.custom_op(built(text, target, A=a, entry_order="given", **operands), max_trials=0)
    device = "cpu" if target == "llvm" else "cuda"
    leaves = [torch.tensor(each, device=device, requires_grad=True) for each in (*operands.values(), 1 - a.data)]
    (*dense, weights), (row, col) = leaves, torch.tensor(np.array(a.coords), device=device).long()
    if text == SPMV:
        want = weights.new_zeros(SHAPE[0]).index_add(0, row, weights * dense[0][col])
    else:
        want = weights * (dense[0][row] * dense[1][col]).sum(1)
    got, seed = operator(*dense, values=weights), torch.arange(len(want)).to(want)
    torch.testing.assert_close(*([y, *torch.autograd.grad(y, leaves, seed)] for y in (got, want)), rtol=0, atol=0)


def test_operators_that_differ_only_in_the_order_are_not_shared():
    x, values = torch.tensor([1.0, 0]).double(), torch.tensor(CSC.data)
    plain, given, csr = (tvm_dsm.torch.custom_op(built(SPMV, A=CSC, x=(2,), entry_order=each)) for each in ORDERS)
    assert (given(x, values=values).tolist(), csr(x, values=values).tolist()) == ([1, 3], [1, 2])
    with pytest.raises(ArgumentError, match="ambiguous"):
        plain(x, values=values)


@pytest.mark.parametrize(
    ("target", "pins"),
    [
        ("llvm", {"format": "coo"}),
        ("llvm", {"panel": 32, "sort": 2}),
        *(
            pytest.param(HOPPER, pins, marks=[pytest.mark.gpu, pytest.mark.digest])
            for pins in ({"format": "coo"}, {"panel": 32}, {"format": "bcsr"}, {"format": "csr", "tensor_cores": 1})
        ),
    ],
)
def test_each_format_writes_its_outputs_in_the_given_order(target, pins):
    a, (b, c) = shuffled(0, (70, 70), 2000), np.random.default_rng(0).standard_normal((2, 70, 64)).astype("float16")
    mod = compute(SDDMM, A=a, B=b, C=c, dtype="float16", entry_order="given")
    case = Sample(mod, target, [b, c], a.data * (b.astype(float) @ c.T)[a.coords]).with_random_plan(0, **pins)
    case.check(tvm_dsm.build(case.sch, target))


def test_blocks_on_tensor_cores_have_a_place_for_each_repeat():
    a = shuffled(0, (70, 70), 2000)
    kernel = built(SDDMM, HOPPER, {"format": "bcsr"}, A=a, B=(70, 64), C=(70, 64), dtype="float16", entry_order="given")
    index, numbers = kernel._packed.index, kernel._packed.numbers
    positions = index[numbers["positions"] : numbers["col0"]]
    assert_array_equal(np.sort(positions[positions >= 0]), np.arange(a.nnz))


def test_values_are_copied(tmp_path):
    a, values = shuffled(0).tocsr(), np.ones(6)
    first, second = kernels(None)[0].with_values(values), kernels(None)[0].with_matrix(a)
    expected = a @ X
    values[:] = a.data[:] = second.pattern.data[:] = 9
    first.export(tmp_path / "kernel.so")
    assert_array_equal(tvm_dsm.load(tmp_path / "kernel.so")(X), X[:6])
    assert_array_equal(second.pattern @ X, expected)


def test_a_stored_zero_of_a_diagonal_is_kept():
    a = scipy.sparse.dia_array(([[0.0, -2]], [0]), (2, 2))
    assert built("D[i,j] = 2 * A[i,j]", A=a)(np.empty(2)).tolist() == [0, -4]


@pytest.mark.parametrize(
    "sparse", [lambda t: t.to_sparse(2), lambda t: t.to_sparse_csr(dense_dim=1), torch.Tensor.to_sparse_csc]
)
def test_hybrid_and_batched_tensors(sparse):
    dense = torch.arange(1.0, 25).reshape(2, 3, 4).bfloat16() * torch.tensor([1, 0, 1])[:, None]
    kernel = built("y[h,i] = A[h,i,k] * x[k]", A=sparse(dense), x=(4,), dtype="float32")
    assert kernel(torch.ones(4)).tolist() == dense.float().sum(2).tolist()
    assert_array_equal(kernel.pattern.toarray(), dense.float())


@pytest.mark.parametrize(
    "a",
    [
        scipy.sparse.csr_array([[2**24 + 1]]),
        scipy.sparse.csr_array([[2**60 + 1]]),
        scipy.sparse.coo_array(([2**24, 1], ([0, 0], [0, 0]))),
        torch.tensor([[2**60 + 1]]).to_sparse(),
    ],
)
def test_an_integer_is_rounded_only_to_a_dtype_that_is_given(a):
    for order in ORDERS:
        with pytest.raises(ArgumentError, match="would be rounded"):
            compute("y[i] = A[i,k]", A=a, entry_order=order)
        assert compute("y[i] = A[i,k]", A=a, entry_order=order, dtype="float32")


def test_new_values_neither_overflow_nor_lose_an_integer():
    kernel = built("y[i] = A[i,k]", A=scipy.sparse.eye_array(1), dtype="float16")
    for message, value in {"too large": 1e5, "would be rounded": 2049}.items():
        for call, given in ((kernel.with_values, [value]), (kernel.with_matrix, scipy.sparse.csr_array([[value]]))):
            with pytest.raises(ArgumentError, match=message):
                call(given)
    assert kernel.with_values([np.inf])(np.empty(1, "float16")) == np.inf


DAMAGE = {
    "short": lambda array: array[:-1],
    "too large": lambda array: array + 99,
    "negative": lambda array: array - 99,
    "fractional": lambda array: array + 0.5,
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("array", ["indptr", "indices"])
@pytest.mark.parametrize("layout", ["csr", "csc", "bsr"])
def test_damaged_index_arrays_are_refused(layout, array, damage):
    a = LAYOUTS[layout](shuffled(0))
    setattr(a, array, DAMAGE[damage](getattr(a, array)))
    for matrix in (a,) if damage == "fractional" else (a, tensor_of(a)):
        with pytest.raises(ArgumentError, match="Cannot read"):
            compute(SPMV, A=matrix, x=X)


def test_other_damaged_layouts_are_refused():
    coo, lil, dia = (shuffled(0).asformat(name) for name in ("coo", "lil", "dia"))
    coo.data, dia.offsets = coo.data[1:], dia.offsets[1:]
    lil.rows[0].append(7)
    for matrix in (coo, lil, dia, torch.sparse_coo_tensor([[0], [99]], [1.0], SHAPE, check_invariants=False)):
        with pytest.raises(ArgumentError, match="Cannot read"):
            compute(SPMV, A=matrix, x=X)
