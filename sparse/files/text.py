"""The numbered lines of a text file, one at a time for a header and in blocks for a body."""

import codecs
import io
import re
from collections.abc import Iterator
from typing import IO

from .faults import FETCH_AGAIN, Fault, quote
from .limits import MAX_LINE

# "50%" and a spreadsheet's "#N/A" are bad values, and must not pass for a number or a row followed by a comment.
_COMMENT = re.compile(r'^\s*"?%.*|(?:^"?|\s)(?:#(?!N/A|[A-Z/0]+[!?])|//|%(?=.*[A-Za-z])).*')
_SIZE = re.compile(r"\+?[0-9]{1,30}")


def uncomment(line: str) -> str:
    return _COMMENT.sub("", line) if "#" in line or "%" in line or "//" in line else line


def sizes(line: str) -> list[int] | None:
    """The numbers on a line that holds nothing but sizes."""
    fields = re.sub('[,;"]', " ", uncomment(line)).split()
    return [int(field) for field in fields] if all(_SIZE.fullmatch(field) for field in fields) else None


class Text:
    def __init__(self, stream: IO[bytes]) -> None:
        wide = stream.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        stream.seek(0)
        # Titles and comments come in any encoding. In a number, a replaced byte is an error.
        self._file = io.TextIOWrapper(stream, "utf-16" if wide else "utf-8-sig", errors="replace")
        self._ahead: list[str] = []
        self.number = 0
        """Of the last line that was read."""

    def line(self) -> str:
        """The next line with its newline, or "" at the end."""
        line = self._ahead.pop() if self._ahead else self._rest_of_line(self.number + 1)
        self.number += bool(line)
        return line

    def unread(self, line: str) -> None:
        if line:
            self._ahead.append(line)
            self.number -= 1

    def peek(self, count: int) -> list[str]:
        """The next lines, with "" for those past the end."""
        lines = [self.line() for _ in range(count)]
        for line in reversed(lines):
            self.unread(line)
        return lines

    def content(self) -> str:
        """The next line that is neither blank nor a comment, or "" at the end."""
        while (line := self.line()) and not uncomment(line).strip():
            pass
        return line

    def size_line(self, *names: str) -> list[int]:
        line, wanted = self.content(), " ".join(names)
        if not line:
            raise Fault(f"the file is truncated before the sizes '{wanted}'", FETCH_AGAIN, self.number or None)
        found = sizes(line)
        if found is None or len(found) != len(names):
            raise Fault(f"{quote(line)} does not give the sizes", f"Write '{wanted}' as whole numbers.", self.number)
        return found

    def blocks(self) -> Iterator[tuple[int, list[str]]]:
        """The remaining lines, each block with the number of its first."""
        while block := "".join(reversed(self._ahead)) + self._file.read(MAX_LINE):
            self._ahead.clear()
            lines = block.split("\n")
            last = self.number + len(lines)
            lines[-1] += self._rest_of_line(last, len(lines[-1]))
            if not lines[-1]:
                lines.pop()
            first = self.number + 1
            self.number += len(lines)
            yield first, lines

    def words(self) -> Iterator[list[str]]:
        """The words of the next line, which may have any length, in blocks."""
        self.number += 1
        unfinished = ""
        while piece := self._file.readline(MAX_LINE):
            words = (unfinished + piece).split()
            unfinished = "" if piece[-1].isspace() else words.pop()
            if len(unfinished) > MAX_LINE:
                raise Fault(f"a number is past the limit of {MAX_LINE:,} characters", FETCH_AGAIN, self.number)
            yield words
            if piece[-1] == "\n":
                return
        yield unfinished.split()

    def _rest_of_line(self, number: int, so_far: int = 0) -> str:
        rest = self._file.readline(MAX_LINE + 1)
        if "\0" in rest:
            raise Fault("the file is binary, and neither .mat nor .npz", "Save it in one of those, or as text.", number)
        if so_far + len(rest) > MAX_LINE:
            raise Fault(f"the line is past the limit of {MAX_LINE:,} characters", "Write one entry a line.", number)
        return rest
