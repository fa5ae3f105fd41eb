"""Numbers laid out by a Fortran format such as (16I5) or (1P3D24.15)."""

import re
from dataclasses import dataclass

import numpy as np

from .faults import FETCH_AGAIN, Fault, quote
from .limits import MAX_LINE
from .table import INTEGER, REAL, parse
from .text import Text

_FORMAT = re.compile(
    r"\((?:(?P<scale>-?\d{1,2})P,?)?(?P<repeat>[1-9]\d{0,3})?\(?(?:(?P<gap>\d{1,2})X,)?(?:(?P<inner>-?\d{1,2})P,?)?"
    r"(?P<letter>I|ES|EN|[EDFG])(?P<width>[1-9]\d?)(?:\.(?P<decimals>\d{1,2})(?:E\d)?)?\)?\)"
)
# Fortran drops the letter from an exponent of three digits, and older compilers write a blank for its plus.
_BARE_EXPONENT = re.compile(r"(?<=[0-9.])(?:(?=[-+][0-9])|E (?=[0-9]))")


@dataclass(frozen=True)
class Format:
    per_line: int
    width: int
    kind: str
    decimals: int
    scale: int


@dataclass(frozen=True)
class Section:
    numbers: np.ndarray
    first_line: int
    per_line: int

    def line(self, at: int) -> int:
        return self.first_line + int(at) // self.per_line


def parse_format(source: str, line: int) -> Format:
    match = _FORMAT.fullmatch(source.upper().replace(" ", ""))
    if not match:
        raise Fault(f"{quote(source)} is not a Fortran format of one repeated field", "Write it like (4E20.12).", line)
    integer = match["letter"] == "I"
    return Format(
        per_line=int(match["repeat"] or 1),
        width=int(match["width"]) + int(match["gap"] or 0),
        kind=INTEGER if integer else REAL,
        decimals=0 if integer else int(match["decimals"] or 0),
        scale=0 if integer else int(match["inner"] or match["scale"] or 0),
    )


def read_section(text: Text, layout: Format, count: int, name: str) -> Section:
    first_line, parts = text.number + 1, [np.empty(0, layout.kind)]
    step = layout.per_line * max(1, MAX_LINE // (layout.per_line * layout.width))
    for done in range(0, count, step):
        wanted, start = min(step, count - done), text.number + 1
        lines = [text.line() for _ in range(-(-wanted // layout.per_line))]
        if not lines[-1] or _is_cut(lines, layout, wanted):
            raise Fault(f"the file is truncated within its {count:,} {name}", FETCH_AGAIN, text.number)
        fields = _fields(lines, layout, wanted, start)
        numbers = (start + np.arange(wanted) // layout.per_line).tolist()
        parts.append(
            _reals(fields, layout, numbers) if layout.kind == REAL else parse(fields, [INTEGER], None, numbers)[0]
        )
    return Section(np.concatenate(parts), first_line, layout.per_line)


def _is_cut(lines: list[str], layout: Format, count: int) -> bool:
    """A last line with no newline is whole if it ends where a field does, in the format or on the line above."""
    if lines[-1].endswith("\n"):
        return False
    fields = (count - 1) % layout.per_line + 1
    width = min(layout.width, len(lines[-2].rstrip("\n")) // layout.per_line) if len(lines) > 1 else layout.width
    return len(lines[-1]) < fields * width


def _fields(lines: list[str], layout: Format, count: int, start: int) -> list[str]:
    # Some writers, SciPy among them, do not keep to the width that they declare.
    if len(words := "".join(lines).split()) == count:
        return words
    lines, length = [line.rstrip() for line in lines], layout.per_line * layout.width
    fields = np.char.strip(np.array(lines, f"U{length}").view(f"U{layout.width}"))
    wrong = ((fields != "") != (np.arange(len(fields)) < count)).reshape(len(lines), -1).any(axis=1)
    wrong |= np.array([len(line) > length for line in lines])
    if wrong.any():
        at = int(wrong.argmax())
        expected = min(layout.per_line, count - at * layout.per_line)
        raise Fault(
            f"{quote(lines[at])} does not have {expected} fields of {layout.width} characters",
            "Correct the line, or the sizes and formats in the header.",
            start + at,
        )
    return fields[:count].tolist()


def _reals(fields: list[str], layout: Format, lines: list[int]) -> np.ndarray:
    joined = "\n".join(fields).upper().replace("D", "E")
    if joined.count("E") < len(fields) or " " in joined:
        joined = _BARE_EXPONENT.sub("E", joined)
    fields = joined.split("\n")
    (values,) = parse(fields, [REAL], None, lines)
    if layout.decimals and joined.count(".") < len(fields):
        for field, value, line in zip(fields, values, lines, strict=True):
            if "." not in field and value and np.isfinite(value):
                raise Fault(
                    f"{quote(field)} has no decimal point, so Fortran divides it by 1e{layout.decimals} and C does not",
                    "Write the point, or declare a format with .0 decimals.",
                    line,
                )
    if layout.scale:
        # On input, a scale factor applies only to a number with no exponent.
        return np.where(["E" in field for field in fields], values, values / 10.0**layout.scale)
    return values
