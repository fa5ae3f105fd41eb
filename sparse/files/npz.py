"""What `scipy.sparse.save_npz` writes, checked first: SciPy trusts the sizes and indices in the file."""

import math
import zipfile
from typing import IO

import numpy as np
from numpy.lib import format as npy
from scipy import sparse

from .entries import Entries, from_scipy, run_lengths
from .faults import FETCH_AGAIN, Fault
from .limits import MAX_ORDER, check_entries, check_shape, check_unpacked

_SAVE = "Write it with scipy.sparse.save_npz."
_INDICES = {"shape", "indices", "indptr", "row", "col", "coords", "offsets"}


def read(stream: IO[bytes]) -> Entries:
    try:
        return _read(stream)
    except (zipfile.BadZipFile, ValueError, KeyError, TypeError, IndexError, RuntimeError, ZeroDivisionError) as error:
        raise Fault(f"the .npz file is truncated or inconsistent ({error})", FETCH_AGAIN) from None


def _read(stream: IO[bytes]) -> Entries:
    with zipfile.ZipFile(stream) as archive:
        names = archive.namelist()
        if not {"format.npy", "shape.npy", "data.npy"} <= set(names):
            raise Fault(f"the archive holds {', '.join(names[:8]) or 'nothing'}, not a sparse matrix", _SAVE)
        shapes = {name[:-4]: _inspect(archive, name) for name in names if name.endswith(".npy")}
        check_entries(math.prod(shapes["data"]))
        if len(shapes["shape"]) != 1 or not 1 <= shapes["shape"][0] <= MAX_ORDER:
            raise Fault(f"its shape does not have 1 to {MAX_ORDER} dimensions, which is the limit", _SAVE)
        check_shape(_array(archive, "shape").tolist())
        if "indptr" in shapes:
            run_lengths(_array(archive, "indptr"), shapes["data"][0], 0, lambda _: None)
    stream.seek(0)
    matrix = sparse.load_npz(stream)
    if matrix.format in ("csr", "csc", "bsr"):
        matrix.check_format(full_check=True)
    entries = from_scipy(matrix)
    if len(entries.shape) == 1:
        return Entries((*entries.shape, 1), (entries.coords[0], np.zeros_like(entries.coords[0])), entries.values)
    return entries


def _inspect(archive: zipfile.ZipFile, name: str) -> tuple[int, ...]:
    """The shape of an array, from its header alone."""
    with archive.open(name) as file:
        read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        shape, _, dtype = read_header(file)
    if dtype.hasobject:
        raise Fault(f"{name} holds pickled objects, which are never loaded", _SAVE)
    size = math.prod(shape) * dtype.itemsize
    check_unpacked(size, name)
    if size > archive.getinfo(name).file_size:
        raise Fault(f"{name} is truncated: its header declares {size:,} bytes", FETCH_AGAIN)
    if name[:-4] in _INDICES and dtype.kind not in "iu":
        raise Fault(f"{name} has the type {dtype}, not an integer type", _SAVE)
    return shape


def _array(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    with archive.open(f"{name}.npy") as file:
        return npy.read_array(file, allow_pickle=False)
