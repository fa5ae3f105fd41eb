"""MATLAB files up to version 7: a SuiteSparse `Problem`, or a file with one matrix."""

import warnings
from typing import IO, Any

import numpy as np
import scipy.io
from scipy import sparse

from .entries import Entries, from_scipy
from .faults import FETCH_AGAIN, Fault
from .limits import check_entries, check_shape
from .matlab_tags import check_tags

_DENSE = {"double", "single", "logical"} | {f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}


def read(stream: IO[bytes]) -> Entries:
    try:
        with warnings.catch_warnings():
            # SciPy only warns of a variable that it cannot read.
            warnings.simplefilter("error", UserWarning)
            return _read(stream)
    except (Fault, MemoryError):
        raise
    except Exception as error:  # SciPy's parser raises whatever damaged bytes lead it to.
        raise Fault(f"the MATLAB file is damaged or truncated ({error})", FETCH_AGAIN) from None


def _read(stream: IO[bytes]) -> Entries:
    version, _ = scipy.io.matlab.matfile_version(stream)
    if version == 2:
        raise Fault("MATLAB 7.3 files are HDF5", "Save it with -v7, or take the Matrix Market copy.")
    if version == 1:
        check_tags(stream)
    name, kind = _choose(scipy.io.whosmat(stream))
    found = scipy.io.loadmat(stream, variable_names=[name], spmatrix=False)[name]
    if kind != "struct":
        return _entries(found, kind)
    if found.size != 1 or "A" not in (found.dtype.names or ()):
        raise Fault("Problem is not one struct with a field A", "Save the matrix as Problem.A, or by itself.")
    entries = _entries(found["A"].item(), "double")
    if "Zeros" not in found.dtype.names:
        return entries
    # MATLAB cannot store a zero, so the collection keeps their pattern apart.
    zeros = _entries(found["Zeros"].item(), "double")
    if zeros.shape != entries.shape:
        raise Fault(f"Problem.Zeros has the shape {zeros.shape} and Problem.A has {entries.shape}", FETCH_AGAIN)
    coords = tuple(map(np.concatenate, zip(entries.coords, zeros.coords, strict=True)))
    return Entries(entries.shape, coords, np.concatenate([entries.values, np.zeros_like(zeros.values)]))


def _choose(variables: list[tuple[str, tuple[int, ...], str]]) -> tuple[str, str]:
    if any((name, kind) == ("Problem", "struct") for name, _, kind in variables):
        return "Problem", "struct"
    matrices = [(name, shape, kind) for name, shape, kind in variables if kind == "sparse"]
    matrices = matrices or [(name, shape, kind) for name, shape, kind in variables if kind in _DENSE]
    if len(matrices) != 1:
        names = ", ".join(name for name, _, _ in matrices or variables) or "no variables"
        raise Fault(f"the file has {len(matrices)} matrices ({names})", "Save one matrix by itself, or as Problem.A.")
    name, shape, kind = matrices[0]
    check_shape(shape)
    if kind not in ("sparse", "logical"):
        check_entries(int(np.prod(shape, dtype=object)))
    return name, kind


def _entries(matrix: Any, kind: str) -> Entries:
    if matrix.dtype.kind not in "biufc":
        raise Fault("Problem.A is not a numeric matrix", "Save it as one.")
    if not sparse.issparse(matrix):
        matrix = sparse.coo_array(matrix.astype(matrix.dtype.newbyteorder("=")))
    elif matrix.format == "csc":
        matrix.check_format(full_check=True)
    entries = from_scipy(matrix)
    # MATLAB packs doubles into the narrowest integers that hold them.
    if kind in ("double", "sparse", "logical") and entries.values.dtype.kind != "c":
        return Entries(entries.shape, entries.coords, entries.values.astype(np.float64))
    return entries
