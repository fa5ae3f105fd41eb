"""The vendors' sparse products. Each function gives the calls to choose from, with all one-off analysis done."""

import ctypes
import functools
import pathlib
import sys
from ctypes import byref, c_float, c_int, c_int64, c_size_t, c_void_p

import torch

MKL_NOT_TRANSPOSED, MKL_ROW_MAJOR = 10, 101
CUSPARSE_ALGORITHMS = {"SpMV": (2, 3), "SpMM": (4, 6, 12), "SDDMM": (0,)}  # those for CSR
CUSPARSE_INT32 = CUSPARSE_ROW_MAJOR = 2
ONE, ZERO = c_float(1), c_float(0)


class General(ctypes.Structure):
    """MKL's description of a matrix with no symmetry."""

    _fields_ = (("kind", c_int), ("triangle", c_int), ("diagonal", c_int))


def on_cpu(op, a, dense, out):
    """MKL has no SDDMM, for which PyTorch stands in."""
    if op == "SDDMM":
        pattern = torch.sparse_csr_tensor(a.indptr, a.indices, a.data, a.shape)
        b, c = map(torch.from_numpy, dense)
        return [lambda: torch.sparse.sampled_addmm(pattern, b, c.T, beta=0)]
    mkl = ctypes.CDLL(next(pathlib.Path(sys.prefix, "lib").glob("libmkl_rt.so*")))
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
        self.kind, self.handle = {torch.float32: 0, torch.float16: 2}[out.dtype], self.new("Create")
        values = out if op == "SDDMM" else torch.tensor(a.data).to(out)
        self.arrays = [torch.tensor(a.indptr).cuda(), torch.tensor(a.indices).cuda(), values]
        layout = (*map(c_int64, (*a.shape, a.nnz)), *map(address, self.arrays), CUSPARSE_INT32, CUSPARSE_INT32, 0)
        operands = [self.new("CreateCsr", *layout, self.kind), *map(self.described, dense)]
        left, right, result = (*operands[1:], operands[0]) if op == "SDDMM" else (*operands, self.described(out))
        transposed = {"SpMV": [0], "SpMM": [0, 0], "SDDMM": [0, 1]}[op]
        self.arguments, size = [*transposed, byref(ONE), left, right, byref(ZERO), result, 0, algorithm], c_size_t()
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


def address(tensor):
    return c_void_p(tensor.data_ptr())
