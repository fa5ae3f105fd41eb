"""The vendors' sparse products. Each function gives the calls to choose from, with all one-off analysis done."""

import ctypes
import functools
import pathlib
import sys
from ctypes import byref, c_double, c_float, c_int, c_int64, c_size_t, c_void_p

import scipy.sparse
import torch

MKL_NOT_TRANSPOSED, MKL_ROW_MAJOR = 10, 101
CUSPARSE_ALGORITHMS = {"SpMV": (2, 3), "SpMM": (4, 6, 12), "SDDMM": (0,)}  # those for CSR
CUSPARSE_INT32 = CUSPARSE_ROW_MAJOR = 2
ONE, ZERO = c_float(1), c_float(0)
WIDE_ONE_AND_ZERO = c_double(1), c_double(0)


class General(ctypes.Structure):
    """MKL's description of a matrix with no symmetry."""

    _fields_ = (("kind", c_int), ("triangle", c_int), ("diagonal", c_int))


def load_mkl():
    return ctypes.CDLL(next(pathlib.Path(sys.prefix, "lib").glob("libmkl_rt.so*")))


def on_cpu(op, a, dense, out):
    """MKL has no SDDMM, for which PyTorch stands in."""
    if op == "SDDMM":
        pattern = torch.sparse_csr_tensor(a.indptr, a.indices, a.data, a.shape)
        b, c = map(torch.from_numpy, dense)
        return [lambda: torch.sparse.sampled_addmm(pattern, b, c.T, beta=0)]
    mkl = load_mkl()
    handle, general, width = c_void_p(), General(20, 0, 0), out.shape[-1]
    arrays = [each.ctypes for each in (a.indptr, a.indptr[1:], a.indices, a.data)]
    mkl.mkl_sparse_s_create_csr(byref(handle), 0, *a.shape, *arrays)
    x, y = (each.ctypes.data_as(c_void_p) for each in (dense[0], out))
    if op == "SpMV":
        mkl.mkl_sparse_set_mv_hint(handle, MKL_NOT_TRANSPOSED, general, 1 << 20)
        call = functools.partial(mkl.mkl_sparse_s_mv, MKL_NOT_TRANSPOSED, ONE, handle, general, x, ZERO, y)
    else:
        mkl.mkl_sparse_set_mm_hint(handle, MKL_NOT_TRANSPOSED, general, MKL_ROW_MAJOR, width, 1 << 20)
        operands = (MKL_ROW_MAJOR, x, width, width, ZERO, y, width)
        call = functools.partial(mkl.mkl_sparse_s_mm, MKL_NOT_TRANSPOSED, ONE, handle, general, *operands)
    if mkl.mkl_sparse_optimize(handle) or call():
        raise SystemExit("MKL refused the matrix.")
    return [call]


def on_gpu(op, a, dense, out):
    """Each of cuSPARSE's algorithms, and cuBLAS on the dense matrix if over 1% of it is stored."""
    products = [Cusparse(op, algorithm, a, dense, out) for algorithm in CUSPARSE_ALGORITHMS[op]]
    calls = [product for product in products if product.works]
    if op == "SpMM" and 100 * a.nnz > a.shape[0] * a.shape[1]:
        calls.append(functools.partial(torch.mm, torch.tensor(a.toarray()).to(out), dense[0], out=out))
    return calls


class Cusparse:
    def __init__(self, op, algorithm, a, dense, out):
        self.library, self.op = ctypes.CDLL("libcusparse.so.12"), op
        self.kind, self.handle = {torch.float32: 0, torch.float64: 1, torch.float16: 2}[out.dtype], self.new("Create")
        values = out if op == "SDDMM" else torch.tensor(a.data).to(out)
        self.arrays = [torch.tensor(a.indptr).cuda(), torch.tensor(a.indices).cuda(), values]
        layout = (*map(c_int64, (*a.shape, a.nnz)), *map(address, self.arrays), CUSPARSE_INT32, CUSPARSE_INT32, 0)
        operands = [self.new("CreateCsr", *layout, self.kind), *map(self.described, dense)]
        left, right, result = (*operands[1:], operands[0]) if op == "SDDMM" else (*operands, self.described(out))
        transposed = {"SpMV": [0], "SpMM": [0, 0], "SDDMM": [0, 1]}[op]
        (one, zero), size = map(byref, WIDE_ONE_AND_ZERO if self.kind == 1 else (ONE, ZERO)), c_size_t()
        self.arguments = [*transposed, one, left, right, zero, result, int(self.kind == 1), algorithm]
        self.works = self.step("_bufferSize", byref(size)) == 0
        if self.works:
            self.scratch = torch.empty(size.value + 16, dtype=torch.uint8, device="cuda")
            self.step("_preprocess", address(self.scratch))
            self.works = self() == 0

    def __call__(self):
        self.library.cusparseSetStream(self.handle, c_void_p(torch.cuda.current_stream().cuda_stream))
        return self.step("", address(self.scratch))

    def step(self, name, last):
        return self.library[f"cusparse{self.op}{name}"](self.handle, *self.arguments, last)

    def new(self, name, *arguments):
        if self.library[f"cusparse{name}"](byref(made := c_void_p()), *arguments):
            raise SystemExit(f"cusparse{name} failed.")
        return made

    def described(self, array):
        if array.ndim == 1:
            return self.new("CreateDnVec", c_int64(len(array)), address(array), self.kind)
        extents = map(c_int64, (*array.shape, array.stride(0)))
        return self.new("CreateDnMat", *extents, address(array), self.kind, CUSPARSE_ROW_MAJOR)


class CusparseProducts:
    """The values of a product of float64 matrices, from the right, with each pattern worked out beforehand."""

    def __init__(self, *matrices):
        self.library, self.kept, self.steps = ctypes.CDLL("libcusparse.so.12"), [], []
        self.handle, right = self.new("Create"), self.described(matrices[-1])
        for left in matrices[-2::-1]:
            empty = scipy.sparse.csr_array((left.shape[0], matrices[-1].shape[1]))
            operands, result = (self.described(left), right), self.described(empty)
            starts, plan, sizes = self.kept[-3], self.new("SpGEMM_createDescr"), [c_int64() for _ in range(3)]
            self.phase("workEstimation", 1, *operands, result, 0, plan)
            self.phase("nnz", 3, *operands, result, 0, plan)
            self.library.cusparseSpMatGetSize(result, *map(byref, sizes))
            self.kept += [
                torch.zeros(sizes[2].value, dtype=each, device="cuda") for each in (torch.int32, torch.float64)
            ]
            self.values = self.kept[-1]
            self.library.cusparseCsrSetPointers(result, *map(address, (starts, *self.kept[-2:])))
            self.phase("copy", 1, *operands, result, 0, plan)
            one, zero = map(byref, WIDE_ONE_AND_ZERO)
            self.steps.append((one, *operands, zero, right := result, 1, 0, plan))

    def __call__(self):
        self.library.cusparseSetStream(self.handle, c_void_p(torch.cuda.current_stream().cuda_stream))
        if any(self.library.cusparseSpGEMMreuse_compute(self.handle, 0, 0, *step) for step in self.steps):
            raise SystemExit("cuSPARSE refused the matrices.")

    new = Cusparse.new

    def described(self, a):
        self.kept += [
            torch.tensor(each).cuda() for each in (a.indptr.astype("int32"), a.indices.astype("int32"), a.data)
        ]
        layout = (*map(c_int64, (*a.shape, a.nnz)), *map(address, self.kept[-3:]), CUSPARSE_INT32, CUSPARSE_INT32, 0)
        return self.new("CreateCsr", *layout, 1)

    def phase(self, name, count, *arguments):
        """It is called twice: for the sizes of so many buffers, and then with them."""
        call, sizes = self.library[f"cusparseSpGEMMreuse_{name}"], [c_size_t() for _ in range(count)]
        call(self.handle, 0, 0, *arguments, *(x for size in sizes for x in (byref(size), None)))
        self.kept += [torch.empty(size.value + 16, dtype=torch.uint8, device="cuda") for size in sizes]
        pairs = zip(map(byref, sizes), map(address, self.kept[-count:]), strict=True)
        if call(self.handle, 0, 0, *arguments, *(x for pair in pairs for x in pair)):
            raise SystemExit(f"cusparseSpGEMMreuse_{name} failed.")


def address(tensor):
    return c_void_p(tensor.data_ptr())
