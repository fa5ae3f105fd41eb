"""Walks the tags of a MATLAB 5 file before SciPy does, which allocates what they claim and crashes on a wrong one."""

import io
import math
import struct
import zlib
from typing import IO

from .faults import FETCH_AGAIN, Fault, check_entries, check_shape

_MATRIX, _COMPRESSED, _PLAIN = 14, 15, {1, 2, 3, 4, 5, 6, 7, 9, 12, 13, 16, 17, 18}  # types of element
_CELL, _STRUCT, _CHAR, _SPARSE, _LAST_NUMERIC, _OPAQUE = 1, 2, 4, 5, 15, 17  # classes of array
_COMPLEX, _CHUNK = 0x800, 2**14


class Variable:
    """The bytes of one variable, forward only and a chunk at a time."""

    def __init__(self, stream: IO[bytes], size: int, compressed: bool, order: str) -> None:
        chunks = (stream.read(min(_CHUNK, left)) for left in range(size, 0, -_CHUNK))
        self._chunks = map(io.BytesIO, map(zlib.decompressobj().decompress, chunks) if compressed else chunks)
        self._chunk, self._order = next(self._chunks, None), order

    def take(self, size: int) -> tuple[int, ...]:
        """Passes `size` bytes, or all that are left, and returns the first words of them."""
        kept = b""
        while size > 0 and self._chunk:
            piece = self._chunk.read(size)
            kept, size = kept + piece[: 256 - len(kept)], size - len(piece)
            self._chunk = self._chunk if piece else next(self._chunks, None)
        return struct.unpack_from(f"{self._order}{len(kept) // 4}I", kept)


def check_tags(stream: IO[bytes]) -> None:
    end, _ = stream.seek(0, io.SEEK_END), stream.seek(126)
    order = "<" if stream.read(2) == b"IM" else ">"
    while stream.tell() < end:
        kind, size = struct.unpack(f"{order}II", stream.read(8))
        if (stop := stream.tell() + size) > end:
            raise Fault(f"the file is truncated: it has {end:,} of {stop:,} bytes", FETCH_AGAIN)
        variable = Variable(stream, size, kind == _COMPRESSED, order)
        _check_array(variable, variable.take(8)[1] if kind == _COMPRESSED else size)
        variable.take(_CHUNK)  # reaches the checksum
        stream.seek(stop)


def _check_array(variable: Variable, left: int) -> None:
    parts, children, sound, array_class = list[tuple[int, ...]](), 0, True, 0  # The parts start with flags and shape.
    while left >= 8 and (tag := variable.take(8)):
        kind, size = (tag[0] & 0xFFFF, 0) if (inline := tag[0] >> 16) else tag  # Up to four bytes share the tag.
        if not (sound := size <= left - 8 and len(parts) < 8 and (kind in _PLAIN or (kind == _MATRIX and not inline))):
            break
        if kind == _MATRIX:
            _check_array(variable, size)
        else:
            parts.append(tag[1:] if inline else variable.take(min(size + -size % 8, left - 8))[: size // 4])
        children, left = children + (kind == _MATRIX), left - 8 - size - -size % 8
        if len(parts) == 2 and (array_class := parts[0][0] & 0xFF) <= _LAST_NUMERIC:
            check_shape(parts[1])
            check_entries(parts[0][1] if array_class == _SPARSE else math.prod(parts[1]))
    if _CHAR <= array_class <= _LAST_NUMERIC:
        sound &= not children and len(parts) == (6 if array_class == _SPARSE else 4) + bool(parts[0][0] & _COMPLEX)
    sound &= not parts or (len(parts[0]) == 2 and (len(parts[1]) >= 2 or array_class == _OPAQUE))
    sound &= array_class not in (_CELL, _STRUCT) or math.prod(parts[1]) <= max(children, 1)
    if not sound or ((parts or children) and not _CELL <= array_class <= _OPAQUE):
        raise Fault("the MATLAB file is damaged: the tags of a variable contradict each other", FETCH_AGAIN)
    variable.take(left)
