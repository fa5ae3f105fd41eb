"""The keywords of `sparse.load` as options, in the command and in its messages."""

import re
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from ..errors import OptionError

_option = partial(typer.Option, rich_help_panel="What the file leaves open")
Format = Annotated[str | None, _option(help="mtx, rb, mat, npz, smtx, metis, tns or edges.")]
Member = Annotated[str | None, _option(help="The file to read in a tar or zip archive.")]
Variable = Annotated[str | None, _option(help="The matrix to read in a .mat file.")]
Header = Annotated[bool | None, _option(help="Whether the first row is a header or an entry.")]
Base = Annotated[int | None, _option(help="The first index, 0 or 1.")]
Columns = Annotated[
    str | None, _option(metavar="SOURCE,TARGET", help="The nodes' columns: names, or positions from 0.")
]
Weight = Annotated[str | None, _option(metavar="COLUMN", help="The weights' column: a name, or a position from 0.")]
NoWeight = Annotated[bool, _option("--no-weight", help="Every edge has the weight 1.")]
Symmetric = Annotated[bool | None, _option(help="Whether each edge goes both ways.")]
Shape = Annotated[str | None, _option(metavar="ROWS,COLUMNS", help="The sizes, or square, or rectangular.")]
Renumber = Annotated[bool, _option("--renumber", help="Number the nodes from 0, in sorted order.")]


def load(path: Path, columns: str | None, weight: str | None, no_weight: bool, shape: str | None, **rest: Any) -> Any:
    from ..sparse.files.formats import read

    if no_weight and weight is not None:
        raise OptionError("--weight and --no-weight contradict each other. Pass one.")
    keywords = {"columns": _value(columns), "weight": False if no_weight else _field(weight), "shape": _value(shape)}
    return read(str(path), keywords | rest, lambda advice: re.sub(r"\b([a-z]+)=(\(.*?\)|'\w+'|\w*)", _spelled, advice))


def _field(text: str | None) -> str | int | None:
    return int(text) if text and re.fullmatch("[0-9]{1,30}", text) else text


def _value(text: str | None) -> Any:
    return tuple(_field(field.strip()) for field in text.split(",")) if text and "," in text else text


def _spelled(keyword: re.Match[str]) -> str:
    name, value = keyword[1], re.sub("[()' ]", "", keyword[2])
    return {"": f"--{name}", "True": f"--{name}", "False": f"--no-{name}"}.get(value, f"--{name} {value}")
