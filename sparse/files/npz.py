"""What `scipy.sparse.save_npz` writes, checked first: SciPy trusts the sizes and indices in the file."""

import math
import zipfile
from typing import IO

import numpy as np
from numpy.lib import format as npy
from scipy import sparse

from .entries import Entries, from_scipy, run_lengths
from .faults import FETCH_AGAIN, MAX_UNPACKED, SPLIT, Fault, check_entries, check_shape, quote

_SAVE = "Write it with scipy.sparse.save_npz."
_INDICES = {"shape", "indices", "indptr", "row", "col", "coords", "offsets"}


def read(stream: IO[bytes]) -> Entries:
    try:
        members, archive = zipfile.ZipFile(stream), np.lib.npyio.NpzFile(stream, allow_pickle=False)
        if not {"format", "shape", "data"} <= set(archive.files):
            raise Fault(f"the archive holds {quote(*archive.files)}, not a sparse matrix", _SAVE)
        shapes = {name[:-4]: _inspect(members, name) for name in members.namelist() if name.endswith(".npy")}
        check_entries(math.prod(shapes["data"]))
        check_shape(range(math.prod(shapes["shape"])))  # the order, before the sizes are unpacked
        check_shape(archive["shape"].tolist())
        if "indptr" in shapes:
            run_lengths(archive["indptr"], shapes["data"][0], 0)
        stream.seek(0)
        return from_scipy(sparse.load_npz(stream))
    except (zipfile.BadZipFile, ValueError, KeyError, TypeError, IndexError, RuntimeError, ZeroDivisionError) as error:
        raise Fault(f"the .npz file is truncated or inconsistent ({error})", FETCH_AGAIN) from None


def _inspect(archive: zipfile.ZipFile, name: str) -> tuple[int, ...]:
    """The shape of an array, from its header alone."""
    with archive.open(name) as file:
        read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        shape, _, dtype = read_header(file)
    if dtype.hasobject or (name[:-4] in _INDICES and dtype.kind not in "iu"):
        raise Fault(f"{name} holds {'pickled objects' if dtype.hasobject else f'{dtype}, not integers'}", _SAVE)
    if (size := math.prod(shape) * dtype.itemsize) > MAX_UNPACKED:
        raise Fault(f"{name} unpacks to {size:,} bytes, past the limit of {MAX_UNPACKED:,}", SPLIT)
    if size > archive.getinfo(name).file_size:
        raise Fault(f"{name} is truncated: its header declares {size:,} bytes", FETCH_AGAIN)
    return shape
