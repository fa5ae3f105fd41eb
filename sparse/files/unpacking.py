"""From a compressed file or an archive to the bytes of the matrix inside. Nothing is written to disk."""

import bz2
import gzip
import io
import lzma
import re
import tarfile
import zipfile
from collections.abc import Iterable
from contextlib import ExitStack
from typing import IO, Any

from .faults import Fault, quote

_COMPRESSIONS: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ": lzma.open}
_MAX_RATIO, _ANY_RATIO = 500, 2**24  # bytes
_MAIN = re.compile(r"(.*/)?(([^/]+)/\3\.(mtx|rb)|out\.[^/]+)")  # as SuiteSparse and KONECT name the matrix
_NOTES = re.compile(r"(.*/)?(\.|readme|licen[cs]e)[^/]*", re.IGNORECASE)


class Unpacked(io.RawIOBase):
    """A stream that stops a bomb, by comparing what has come out with how much of the file has gone in."""

    def __init__(self, stream: IO[bytes], file: IO[bytes]) -> None:
        self._stream, self._file = stream, file
        self.readable = self.seekable = lambda: True  # type: ignore[method-assign]
        self.seek(_ANY_RATIO + 1)  # Unpacking alone finds a bomb far sooner than parsing does.
        self.seek(0)

    def readinto(self, buffer: Any) -> int:
        data = self._stream.read(min(len(buffer), 2**20))
        if self._stream.tell() > max(_ANY_RATIO, _MAX_RATIO * self._file.tell()):
            raise Fault(f"it unpacks past the limit of {_MAX_RATIO} times its size", "Unpack it, if you trust it.")
        buffer[: len(data)] = data
        return len(data)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        goal = (offset, self._stream.tell() + offset, 2**63)[whence]
        while (ahead := goal - self._stream.tell()) > 0 and self.read(min(ahead, 2**20)):
            pass
        return self._stream.seek(min(goal, self._stream.tell()) + offset * (whence == io.SEEK_END))


def unpack(file: IO[bytes], name: str, member: str | None, stack: ExitStack) -> list[tuple[IO[bytes], str]]:
    """Each layer's stream and name, from the file itself to the matrix."""
    layers = [(stream := file, name)]
    for _ in range(3):  # as in a.tar.gz/a.mtx.gz
        start, inner = stream.read(512), None
        stream.seek(0)
        if opener := next((opener for magic, opener in _COMPRESSIONS.items() if start.startswith(magic)), None):
            inner, name = opener(stream), re.sub(r"(?i)\.(gz|bz2|xz)$", "", name)
        elif start.startswith(b"ustar", 257):
            tar = stack.enter_context(tarfile.TarFile(fileobj=stream))
            name, member = _choose((each.name for each in tar if each.isfile()), member), None
            inner = tar.extractfile(next(each for each in tar if each.isfile() and each.name == name))
        elif start.startswith(b"PK\x03\x04") and not name.lower().endswith((".npz", ".xlsx", ".ods", ".pt")):
            archive = stack.enter_context(zipfile.ZipFile(stream))
            if "format.npy" not in archive.namelist():
                name, member = _choose((each for each in archive.namelist() if each[-1:] != "/"), member), None
                inner = archive.open(name)
        if inner is None:
            break
        layers.append((stream := io.BufferedReader(Unpacked(stack.enter_context(inner), file)), name))
    if member is not None:
        raise Fault("it is no tar or zip archive", "Leave out member=.")
    stream.seek(0)
    return layers


def _choose(names: Iterable[str], member: str | None) -> str:
    found = []
    for name in names:
        if name == member or (member is None and _MAIN.fullmatch(name)):
            return name
        found += [] if _NOTES.fullmatch(name) else [name]
    found = [name for name in found if name.endswith(f"/{member}")] or found
    if len(found) != 1 or not (member is None or found[0].endswith(f"/{member}")):
        raise Fault(f"the archive holds {quote(*found)}", "Pass member=NAME for the one that is the matrix.")
    return found[0]
