"""MATLAB files: SciPy decodes those up to version 7, and h5py those of version 7.3."""

import math
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import IO, Any

import numpy as np
import scipy.io
from scipy import sparse

from .entries import Entries, from_scipy, joined
from .faults import FETCH_AGAIN, Fault, check_entries, check_shape, quote
from .keywords import Keywords
from .matlab_tags import check_tags

_DENSE = {"double", "single", "logical"} | {f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}
Matrices = Iterator[tuple[str, bool, Callable[[], Entries]]]
"""Each one's name, such as Problem.A, whether it is sparse, and what reads it."""


def read(stream: IO[bytes], keywords: Keywords) -> Entries:
    try:
        with warnings.catch_warnings():
            # SciPy only warns of a variable that it cannot read.
            warnings.simplefilter("error", UserWarning)
            if (version := scipy.io.matlab.matfile_version(stream)[0]) == 1:
                check_tags(stream)
            if version < 2:
                return _chosen(_classic_matrices(stream), keywords.get("variable"))
            import h5py  # slow to import, and needed only here

            with h5py.File(stream) as file:
                return _chosen(_hdf5_matrices(file), keywords.get("variable"))
    except (Fault, MemoryError):
        raise
    except Exception as error:  # The parsers raise whatever damaged bytes lead them to.
        raise Fault(f"the MATLAB file is damaged or truncated ({error})", FETCH_AGAIN) from None


def _chosen(matrices: Matrices, variable: str | None) -> Entries:
    found = list(matrices)
    readers = {name: reader for name, _, reader in found}
    plain = [name for name, is_sparse, _ in found if is_sparse and "." not in name]
    plain = plain or [name for name, is_sparse, _ in found if is_sparse or "." not in name]
    variable = variable or ("Problem.A" if "Problem.A" in readers else plain[0] if len(plain) == 1 else None)
    if variable not in readers:
        raise Fault(f"the file has {len(found)} matrices ({quote(*readers)})", "Pass variable=NAME for one of them.")
    entries = readers[variable]()
    if variable != "Problem.A" or "Problem.Zeros" not in readers:
        return entries
    # MATLAB cannot store a zero, so the collection keeps their pattern apart.
    if (zeros := readers["Problem.Zeros"]()).shape != entries.shape:
        raise Fault(f"Problem.Zeros has the shape {zeros.shape} and Problem.A has {entries.shape}", FETCH_AGAIN)
    return joined(entries, zeros._replace(values=np.zeros_like(zeros.values)))


def _classic_matrices(stream: IO[bytes]) -> Matrices:
    def fetch(name: str, shape: tuple[int, ...], kind: str) -> Any:
        check_shape(shape)
        check_entries(0 if kind in ("sparse", "logical") else math.prod(shape))
        found = scipy.io.loadmat(stream, variable_names=[name], spmatrix=False)[name]
        return found if kind == "struct" else _entries(found, kind)

    for name, shape, kind in scipy.io.whosmat(stream):
        if kind == "struct":
            yield from _fields(name, fetch(name, shape, kind))
        elif kind == "sparse" or kind in _DENSE:
            yield name, kind == "sparse", partial(fetch, name, shape, kind)


def _fields(name: str, value: Any) -> Matrices:
    if value.dtype.kind in "biufc":
        yield name, sparse.issparse(value), partial(_entries, value, "double")
    elif value.size == 1:
        for field in value.dtype.names or ():
            yield from _fields(f"{name}.{field}", value[field].item())


def _hdf5_matrices(file: Any) -> Matrices:
    nodes: dict[str, Any] = {}
    file.visititems(nodes.__setitem__)  # which follows no link to another file

    def array(path: str) -> np.ndarray:
        if (node := nodes.get(path)) is None:  # A sparse matrix with no entries has no arrays for them.
            return np.empty(0)
        check_entries(max(node.size, math.prod(node.chunks or ())))
        if node.external or node.is_virtual or node.dtype.itemsize > 16:
            raise Fault(f"{quote(path)} is no array of numbers within this file", "Save it from MATLAB.")
        return node.astype([("real", "f8"), ("imag", "f8")])[()].view(complex) if node.dtype.names else node[()]

    def fetch(path: str, kind: str, height: int | None) -> Entries:
        if height is None:
            return _entries(array(path).T, kind)
        pointers, rows, values = (array(f"{path}/{part}") for part in ("jc", "ir", "data"))
        check_shape(shape := (int(height), len(pointers) - 1))
        return _entries(sparse.csc_array((values, rows.astype(np.int64), pointers.astype(np.int64)), shape), kind)

    for path, node in nodes.items():
        kind, height = np.asarray(node.attrs.get("MATLAB_class", ""), str).item(), node.attrs.get("MATLAB_sparse")
        if kind in _DENSE and not path.startswith("#") and "MATLAB_empty" not in node.attrs:
            yield path.replace("/", "."), height is not None, partial(fetch, path, kind, height)


def _entries(matrix: Any, kind: str) -> Entries:
    native = matrix.dtype.newbyteorder("=")
    entries = from_scipy(matrix if sparse.issparse(matrix) else sparse.coo_array(matrix.astype(native)))
    # MATLAB packs doubles into the narrowest integers that hold them.
    is_double = kind in ("double", "sparse", "logical") and native.kind != "c"
    return entries._replace(values=entries.values.astype(np.float64)) if is_double else entries
