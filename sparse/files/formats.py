"""Opens a file, tells its format, and hands it to that format's reader."""

import csv
import gzip
import io
import lzma
import os
import re
import tarfile
import zipfile
import zlib
from collections.abc import Callable
from contextlib import ExitStack
from typing import IO, Any

from scipy import sparse

from tvm_dsm.errors import FormatError

from . import boeing, edge_list, matlab, matrix_market, metis, npz, smtx, tns
from .entries import Entries, assemble
from .faults import FETCH_AGAIN, Fault
from .keywords import Keywords, checked
from .text import Text
from .unpacking import unpack

_READERS: dict[str, tuple[Any, tuple[str, ...]]] = {  # with the keywords that each takes
    "mtx": (matrix_market.read, ()),
    "rb": (boeing.read, ()),
    "mat": (matlab.read, ("variable",)),
    "npz": (npz.read, ()),
    "smtx": (smtx.read, ()),
    "metis": (metis.read, ()),
    "tns": (tns.read, ("header", "base", "shape", "renumber")),
    "edges": (edge_list.read, ("header", "base", "shape", "renumber", "columns", "weight", "symmetric")),
}
_FOREIGN = {
    "compressed with zstd": rb"\x28\xb5\x2f\xfd",
    "Parquet": rb"PAR1\x15",
    "HDF5, and not MATLAB's": rb"\x89HDF",
    "a dense NumPy array": rb"\x93NUMPY",
    "a spreadsheet": rb"(?s)PK\x03\x04.{26}(\[Content_Types|_rels/|docProps/|xl/|mimetype)",
    "XML or a web page": rb"(?i)\s*<(\?xml|!doctype|html|graphml|gexf)",
    "a Pajek network": rb"(?i)(%.*\n)*\*(vertices|network)\s",
    "LIBSVM, with index:value pairs": rb"(#.*\n)*[-+\d.,]*( +qid:\d+)?([ \t]+\d+:[-+\d.eE]+)+ *(\r?\n|#|\Z)",
}


def load(
    path: str | os.PathLike[str],
    *,
    format: str | None = None,
    member: str | None = None,
    variable: str | None = None,
    header: bool | None = None,
    base: int | None = None,
    columns: tuple[str | int, str | int] | None = None,
    weight: str | int | None = None,
    symmetric: bool | None = None,
    shape: tuple[int, ...] | str | None = None,
    renumber: bool = False,
) -> sparse.csr_array | sparse.coo_array:
    """Reads a sparse matrix as a `csr_array` with sorted indices, or a tensor of order 3 and up as a `coo_array`.

    Repeated entries are summed, and stored zeros stay in the pattern. What the file declares is honoured. What it
    leaves open is refused, with the keyword that settles it. docs/sparse-files.md has the formats and the keywords.
    """
    if not isinstance(path, str | os.PathLike):
        raise FormatError(f"load takes the path of a file, not a {type(path).__name__}. Pass a str or a Path.")
    return read(os.fsdecode(path), {name: value for name, value in locals().items() if name != "path"})


def read(path: str, keywords: Keywords, reword: Callable[[str], str] = str) -> sparse.csr_array | sparse.coo_array:
    """`load`, for a caller that spells the keywords another way."""
    try:
        keywords = checked(keywords)
        with open(path, "rb") as file, ExitStack() as stack:
            layers = unpack(file, path, keywords.get("member"), stack)
            entries = _read(*layers[-1], keywords)
            for stream, _ in layers[-2:0:-1]:
                stream.seek(0, io.SEEK_END)  # reaches the checksum
        return assemble(entries)
    except Fault as error:
        fault = error
    except (EOFError, zlib.error, lzma.LZMAError, gzip.BadGzipFile, tarfile.TarError, zipfile.BadZipFile) as error:
        fault = Fault(f"the packed data is truncated or damaged ({error})", FETCH_AGAIN)
    except (OSError, RuntimeError, ValueError) as error:  # zipfile's, for a password or a damaged name
        fault = Fault(f"it cannot be read ({getattr(error, 'strerror', 0) or error})", "Check the path and the file.")
    except csv.Error as error:
        fault = Fault(f"a row cannot be split into fields ({error})", "Check its quotes and separators.")
    except MemoryError:
        fault = Fault("the matrix does not fit in memory", "Free some, or split the matrix.")
    raise FormatError(f"{path}{f', line {fault.line}' if fault.line else ''}: {fault.cause}. {reword(fault.way_out)}")


def _read(stream: IO[bytes], name: str, keywords: Keywords) -> Entries:
    text = Text(stream)
    format = keywords.get("format") or _format(stream, text, os.path.splitext(name)[1][1:].lower())
    if format not in _READERS:
        raise Fault(f"{format!r} is no format", f"Pass one of {', '.join(_READERS)}.")
    reader, takes = _READERS[format]
    if surplus := [f"{name}=" for name in keywords if name not in ("format", "member", *takes)]:
        raise Fault(f"the format {format} leaves no such thing open", f"Leave out {', '.join(surplus)}.")
    text.rewind()
    return reader(stream if format in ("mat", "npz") else text, *([keywords] if takes else []))


def _format(stream: IO[bytes], text: Text, suffix: str) -> str:
    if not (start := stream.read(2**16)):
        raise Fault("the file is empty", FETCH_AGAIN)
    for name, pattern in _FOREIGN.items():
        if re.match(pattern, start):
            raise Fault(f"the file is {name}", "Convert it to an edge list, or save it with scipy.sparse.save_npz.")
    if start.startswith(b"PK\x03\x04"):
        return "npz"
    if start.startswith(b"MATLAB") and start[126:128] in (b"IM", b"MI"):
        return "mat"
    if suffix in ("npz", "mat", "smtx", "metis"):
        return suffix
    text.rewind()
    top = [text.line() for _ in range(8)]
    if any(map(matrix_market.BANNER.match, top)):
        return "mtx"
    if boeing.TYPE.match(top[2]) or boeing.SUFFIX.fullmatch(suffix):
        return "rb"
    if suffix == "graph" and metis.could_start(text):
        return "metis"
    return {"mtx": "mtx", "mm": "mtx", "tns": "tns"}.get(suffix, "edges")
