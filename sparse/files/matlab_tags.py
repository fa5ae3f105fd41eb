"""Walks the tags of a MATLAB 5 file before SciPy does, which allocates what they claim and crashes on a wrong one."""

import io
import math
import struct
import zlib
from typing import IO

from .faults import FETCH_AGAIN, Fault
from .limits import check_entries, check_shape

_HEADER, _CHUNK = 128, 2**14
_MATRIX, _COMPRESSED, _PLAIN = 14, 15, {1, 2, 3, 4, 5, 6, 7, 9, 12, 13, 16, 17, 18}  # types of element
_CELL, _STRUCT, _CHAR, _SPARSE, _LAST_NUMERIC, _OPAQUE = 1, 2, 4, 5, 15, 17  # classes of array
_COMPLEX = 0x800


class Variable:
    """The bytes of one variable, forward only and a chunk at a time."""

    def __init__(self, stream: IO[bytes], size: int, compressed: bool, order: str) -> None:
        self._stream, self._left, self._order = stream, size, order
        self._inflater = zlib.decompressobj() if compressed else None
        self._chunk = io.BytesIO()

    def take(self, size: int, keep: int = 256) -> bytes:
        """Passes `size` bytes, or all that are left, and returns the first of them."""
        kept = b""
        while size > 0:
            if piece := self._chunk.read(size):
                kept += piece[: keep - len(kept)]
                size -= len(piece)
            elif raw := self._stream.read(min(_CHUNK, self._left)):
                self._left -= len(raw)
                self._chunk = io.BytesIO(self._inflater.decompress(raw) if self._inflater else raw)
            else:
                break
        return kept

    def words(self, data: bytes) -> tuple[int, ...]:
        return struct.unpack_from(f"{self._order}{len(data) // 4}I", data)


def check_tags(stream: IO[bytes]) -> None:
    end = stream.seek(0, io.SEEK_END)
    stream.seek(_HEADER - 2)
    order = "<" if stream.read(2) == b"IM" else ">"
    while (start := stream.tell()) < end:
        kind, size = struct.unpack(f"{order}II", stream.read(8))
        stop = start + 8 + size
        if stop > end:
            raise Fault(f"the file is truncated: it has {end:,} of {stop:,} bytes", FETCH_AGAIN)
        variable = Variable(stream, size, kind == _COMPRESSED, order)
        if kind == _COMPRESSED:
            kind, size = variable.words(variable.take(8))
        _check_array(variable, size)
        variable.take(_CHUNK)  # reaches the checksum
        stream.seek(stop)
    stream.seek(0)


def _check_array(variable: Variable, left: int) -> None:
    parts: list[tuple[int, ...]] = []
    children = 0
    while left >= 8 and (tag := variable.take(8)):
        kind, size = variable.words(tag)
        # Up to four bytes of data share the tag.
        kind, size, inline = (kind & 0xFFFF, 0, tag[4:]) if kind >> 16 else (kind, size, b"")
        _require(size <= left - 8 and (kind in _PLAIN or (kind == _MATRIX and not inline)) and len(parts) < 8)
        if kind == _MATRIX:
            _check_array(variable, size)
            children += 1
        else:
            parts.append(variable.words(inline or variable.take(size)))
            variable.take(min(-size % 8, left - 8 - size))
        left -= 8 + size + -size % 8
    variable.take(left)
    if not parts and not children:
        return
    flags, shape = parts[0][0], parts[1]
    array_class = flags & 0xFF
    _require(_CELL <= array_class <= _OPAQUE)
    if _CHAR <= array_class <= _LAST_NUMERIC:
        _require(not children and len(parts) == (6 if array_class == _SPARSE else 4) + bool(flags & _COMPLEX))
    if array_class == _SPARSE:
        check_shape(shape)
        check_entries(parts[0][1])
    elif array_class <= _LAST_NUMERIC:
        check_entries(math.prod(shape))
    if array_class in (_CELL, _STRUCT):
        _require(math.prod(shape) <= max(children, 1))


def _require(condition: bool) -> None:
    if not condition:
        raise Fault("the MATLAB file is damaged: the tags of a variable contradict each other", FETCH_AGAIN)
