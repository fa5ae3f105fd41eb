"""Numbers laid out by a Fortran format such as (16I5) or (1P3D24.15)."""

import re
from typing import NamedTuple

import numpy as np

from .faults import FETCH_AGAIN, MAX_LINE, Fault, quote
from .table import INTEGER, REAL, parse
from .text import Text

_FORMAT = re.compile(
    r"\((?:(?P<scale>-?\d{1,2})P,?)?(?P<repeat>[1-9]\d{0,3})?\(?(?:(?P<gap>\d{1,2})X,)?(?:(?P<inner>-?\d{1,2})P,?)?"
    r"(?P<letter>I|ES|EN|[EDFG])(?P<width>[1-9]\d?)(?:\.(?P<decimals>\d{1,2})(?:E\d)?)?\)?\)"
)
# Fortran drops the letter from an exponent of three digits, and older compilers write a blank for its plus.
_BARE_EXPONENT = re.compile(r"(?<=[0-9.])(?:(?=[-+][0-9])|E (?=[0-9]))")


class Format(NamedTuple):
    per_line: int
    width: int
    kind: str
    decimals: int
    scale: int


def parse_format(source: str) -> Format:
    if not (match := _FORMAT.fullmatch(source.upper().replace(" ", ""))):
        raise Fault(f"{quote(source)} is not a Fortran format of one repeated field", "Write it like (4E20.12).", 4)
    width, kind = int(match["width"]) + int(match["gap"] or 0), INTEGER if match["letter"] == "I" else REAL
    scale = int(match["inner"] or match["scale"] or 0)
    return Format(int(match["repeat"] or 1), width, kind, int(match["decimals"] or 0), scale)


def read_section(text: Text, layout: Format, count: int, name: str) -> tuple[np.ndarray, np.ndarray]:
    """The numbers, and the line of each."""
    first, parts, per_line = text.number + 1, [np.empty(0, layout.kind)], layout.per_line
    for done in range(0, count, step := per_line * max(1, MAX_LINE // (per_line * layout.width))):
        numbers = first + np.arange(done, min(done + step, count)) // per_line
        lines = [text.line() for _ in numbers[::per_line]]
        # A last line with no newline is whole if it ends where a field does, in the format or on the line above.
        width = min(layout.width, len(lines[-2].rstrip("\n")) // per_line) if len(lines) > 1 else layout.width
        if not lines[-1].endswith("\n") and len(lines[-1]) < max(1, ((len(numbers) - 1) % per_line + 1) * width):
            raise Fault(f"the file is truncated within its {count:,} {name}", FETCH_AGAIN, text.number)
        # Some writers, SciPy among them, do not keep to the width that they declare.
        fields = words if len(words := "".join(lines).split()) == len(numbers) else _fields(lines, layout, numbers)
        parts += [_reals(fields, layout, numbers)] if layout.kind == REAL else parse(fields, [INTEGER], None, numbers)
    return np.concatenate(parts), first + np.arange(count, dtype=np.uint32) // per_line


def _fields(lines: list[str], layout: Format, numbers: np.ndarray) -> list[str]:
    lines, length = [line.rstrip() for line in lines], layout.per_line * layout.width
    fields = np.char.strip(np.array(lines, f"U{length}").view(f"U{layout.width}"))
    wrong = ((fields != "") != (np.arange(len(fields)) < len(numbers))).reshape(len(lines), -1).any(axis=1)
    for at in np.flatnonzero(wrong | [len(line) > length for line in lines]):
        cause = f"{quote(lines[at])} does not have {sum(numbers == numbers[0] + at)} fields of width {layout.width}"
        raise Fault(cause, "Correct the line, or the sizes and formats in the header.", numbers[0] + at)
    return fields[: len(numbers)].tolist()


def _reals(fields: list[str], layout: Format, lines: np.ndarray) -> np.ndarray:
    joined = "\n".join(fields).upper().replace("D", "E")
    if joined.count("E") < len(fields) or " " in joined:
        joined = _BARE_EXPONENT.sub("E", joined)
    (values,) = parse(fields := joined.split("\n"), [REAL], None, lines)
    for at in np.flatnonzero(
        np.isfinite(values) * values if layout.decimals and joined.count(".") < len(fields) else []
    ):
        if "." not in fields[at]:
            cause = f"{quote(fields[at])} has no decimal point, so Fortran divides it by 1e{layout.decimals}"
            raise Fault(f"{cause} and C does not", "Write the point, or declare .0 decimals.", lines[at])
    # On input, a scale factor applies only to a number with no exponent.
    return np.where(["E" in x for x in fields], values, values / 10.0**layout.scale) if layout.scale else values
