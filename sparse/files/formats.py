"""Opens a file, tells its format, and hands it to that format's reader."""

import csv
import gzip
import os
import zlib
from pathlib import Path
from typing import IO, cast

from scipy import sparse

from tvm_dsm.errors import FormatError

from . import boeing, edge_list, matlab, matrix_market, npz, smtx, tns
from .entries import Entries, assemble
from .faults import FETCH_AGAIN, Fault
from .text import Text

_GZIP = b"\x1f\x8b"
_PACKED = {"tar": (257, b"ustar"), "bzip2": (0, b"BZh"), "xz": (0, b"\xfd7zXZ"), "zstd": (0, b"\x28\xb5\x2f\xfd")}
_BANNER_LINES = 8


def load(
    path: str | os.PathLike[str], *, header: bool | None = None, base: int | None = None
) -> sparse.csr_array | sparse.coo_array:
    """Reads a sparse matrix as a `csr_array` with sorted indices, or a tensor of order 3 and up as a `coo_array`.

    It takes Matrix Market, Harwell- and Rutherford-Boeing, `.mat`, `.npz`, `.smtx`, `.tns` and edge lists, plain or
    gzipped. Repeated entries are summed, and stored zeros stay in the pattern.

    Two keywords settle what an edge list or a `.tns` file leaves open. `header` says whether its first row of
    numbers gives the sizes. `base` is the number of its first index: by default 0 for edges and 1 for `.tns`.
    """
    if not isinstance(path, str | os.PathLike):
        raise FormatError(f"load takes the path of a file, not a {type(path).__name__}. Pass a str or a Path.")
    try:
        if header not in (None, True, False) or base not in (None, 0, 1):
            raise Fault(f"header={header!r}, base={base!r} has no meaning", "Pass True or False, and 0 or 1.")
        return _load(Path(os.fsdecode(path)), None if header is None else bool(header), base)
    except Fault as fault:
        where = "" if fault.line is None else f", line {fault.line}"
        raise FormatError(f"{os.fsdecode(path)}{where}: {fault}") from None


def _load(path: Path, header: bool | None, base: int | None) -> sparse.csr_array | sparse.coo_array:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    try:
        with path.open("rb") as file:
            stream = cast(IO[bytes], gzip.GzipFile(fileobj=file)) if file.peek(2)[:2] == _GZIP else file
            return assemble(_read(stream, suffix, header, base))
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise Fault(f"the compressed data is truncated or damaged ({error})", FETCH_AGAIN) from None
    except OSError as error:
        raise Fault(f"it cannot be read ({error.strerror or error})", "Give the path of a readable file.") from None
    except csv.Error as error:
        raise Fault(f"a row cannot be split into fields ({error})", "Check its quotes and separators.") from None
    except MemoryError:
        raise Fault("the matrix does not fit in memory", "Free some, or split the matrix.") from None


def _read(stream: IO[bytes], suffix: str, header: bool | None, base: int | None) -> Entries:
    start = stream.read(512)
    stream.seek(0)
    if not start:
        raise Fault("the file is empty", FETCH_AGAIN)
    for name, (offset, magic) in _PACKED.items():
        if start.startswith(magic, offset):
            raise Fault(f"it is a {name} archive", "Unpack it, and load the matrix inside.")

    if suffix == ".npz" or start.startswith(b"PK\x03\x04"):
        _refuse_keywords(header, base)
        return npz.read(stream)
    if suffix == ".mat" or (start.startswith(b"MATLAB") and start[126:128] in (b"IM", b"MI")):
        _refuse_keywords(header, base)
        return matlab.read(stream)

    text = Text(stream)
    # The lines of a .smtx file may be too long to peek at.
    top = [] if suffix == ".smtx" else text.peek(_BANNER_LINES)
    if suffix == ".smtx":
        reader = smtx.read
    elif any(map(matrix_market.BANNER.match, top)):
        reader = matrix_market.read
    elif boeing.TYPE.match(top[2]) or boeing.SUFFIX.fullmatch(suffix):
        reader = boeing.read
    elif suffix in (".mtx", ".mm"):
        reader = matrix_market.read
    else:
        return (tns.read if suffix == ".tns" else edge_list.read)(text, header, base)
    _refuse_keywords(header, base)
    return reader(text)


def _refuse_keywords(header: bool | None, base: int | None) -> None:
    if header is not None or base is not None:
        raise Fault("header and base apply only to edge lists and .tns files", "Leave them out.")
