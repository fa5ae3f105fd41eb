"""The numbered lines of a text file, one at a time for a header and in blocks for a body."""

import codecs
import io
import re
from collections.abc import Callable, Iterator
from typing import IO

from .faults import FETCH_AGAIN, MAX_LINE, Fault, quote

NUMBER = re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d{1,4})?")
# "50%" and a spreadsheet's "#N/A" are bad values, and must not pass for a number or a row followed by a comment.
_COMMENT = re.compile(r'^\s*"?%.*|(?:^"?|\s)(?:#(?!N/A|[A-Z/0]+[!?])|//|%(?=.*[A-Za-z])).*')
_SIZE = re.compile(r"\+?[0-9]{1,30}")


def uncomment(line: str) -> str:
    return _COMMENT.sub("", line) if "#" in line or "%" in line or "//" in line else line


def words_of(line: str) -> list[str]:
    return re.sub('[,;"]', " ", uncomment(line)).split()


def sizes(line: str) -> list[int]:
    """The numbers on a line, if it holds nothing but sizes."""
    return list(map(int, words)) if all(map(_SIZE.fullmatch, words := words_of(line))) else []


class Text:
    def __init__(self, stream: IO[bytes]) -> None:
        wide = stream.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        stream.seek(0)
        # Titles, comments and names come in any encoding. In a number, an escaped byte is an error.
        self._file = io.TextIOWrapper(stream, "utf-16" if wide else "utf-8-sig", errors="backslashreplace")
        self.number = 0  # of the last line that was read
        self.rewrite: Callable[[str], str] | None = None  # turns each line of a dialect into a plain row

    def rewind(self, number: int = 0) -> None:
        self.number = self._file.seek(0)
        for _ in range(number):
            self.line()

    def line(self, limit: int = MAX_LINE) -> str:
        """The rest of the line with its newline, or "" at the end."""
        line = self._file.readline(limit + 1)
        self.number += bool(line)
        if "\0" in line:
            raise Fault("the file is binary, and neither .mat nor .npz", "Save it as one, or as text.", self.number)
        if len(line) > limit:
            raise Fault(f"the line is past the limit of {limit:,} characters", "Write one entry a line.", self.number)
        return self.rewrite(line) or "\n" if line and self.rewrite else line

    def content(self) -> str:
        """The next line that is neither blank nor a comment, or "" at the end."""
        while (line := self.line()) and not uncomment(line).strip():
            pass
        return line

    def size_line(self, *names: str) -> list[int]:
        line, wanted = self.content(), " ".join(names)
        if not line:
            raise Fault(f"the file is truncated before the sizes '{wanted}'", FETCH_AGAIN, self.number)
        if len(found := sizes(line)) != len(names):
            raise Fault(f"{quote(line)} does not give the sizes", f"Write '{wanted}' as whole numbers.", self.number)
        return found

    def blocks(self) -> Iterator[tuple[int, list[str]]]:
        """The remaining lines, each block with the number of its first."""
        while block := self._file.read(MAX_LINE):
            lines = (block + self._file.readline(MAX_LINE)).removesuffix("\n").split("\n")
            self.number += len(lines)
            if len(lines[-1]) >= MAX_LINE:
                raise Fault(f"the line is past the limit of {MAX_LINE:,} characters", "Split it.", self.number)
            yield self.number + 1 - len(lines), list(map(self.rewrite, lines)) if self.rewrite else lines
