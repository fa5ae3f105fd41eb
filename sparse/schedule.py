"""States a SparsePlan on the logical function's loops, and reads it back."""

from collections.abc import Mapping
from dataclasses import fields

from tvm import tirx
from tvm.s_tir import Schedule

from tvm_dsm.errors import ScheduleError
from tvm_dsm.ir.loops import Expr, mark, nests

from .formats.plan import FORMATS, SparsePlan
from .functions import BLOCK
from .notation.product import SparseProduct

_AXIS, _LEVEL = "sparse.axis", "sparse.level"
_ON_BLOCK = tuple(field.name for field in fields(SparsePlan) if field.name not in ("format", "rows", "cols"))


def state_plan(sch: Schedule, product: SparseProduct, format_name: str, knobs: Mapping[str, Expr]) -> None:
    """Splits and orders the sparse axes into the format's levels. The other decisions go on the block."""
    block, tiles = sch.get_sblock(BLOCK), FORMATS[format_name]
    loops = list(sch.get_loops(block))
    first_col = len(loops) - len(product.col_indices)
    rows, dense, cols = (
        loops[: len(product.row_indices)],
        loops[len(product.row_indices) : first_col],
        loops[first_col:],
    )
    if not rows:
        rows = [sch.add_unit_loop(loops[0])]
    if not cols:
        cols = [sch.add_unit_loop(block)]
    # A further column index stays a loop of its own, as a fused extent could overflow: it is a coordinate.
    axes = {"row": list(sch.split(sch.fuse(*rows) if len(rows) > 1 else rows[0], [None, knobs.get("rows", 1)]))}
    axes["col"] = list(sch.split(cols[0], [None, knobs["cols"]])) if tiles.below.has_blocks else cols
    levels = [(axes[axis].pop(0), axis, kind) for axis, kind in tiles.loops]
    sch.reorder(*(loop for loop, _, _ in levels), *axes["col"], *axes["row"], *dense)
    for loop, axis, kind in levels:
        sch.annotate(loop, _AXIS, axis)
        sch.annotate(loop, _LEVEL, kind)
    for loop in axes["row"]:
        sch.annotate(loop, _AXIS, "row")
    for name in _ON_BLOCK:
        if name in knobs:
            sch.annotate(block, f"sparse.{name}", knobs[name])


def read_plan(func: tirx.PrimFunc) -> SparsePlan:
    """A function with no levels is CSR."""
    nest = next((nest for nest in nests(func) if nest.name == BLOCK), None)
    if nest is None:
        raise ScheduleError(f'A sparse function needs its block "{BLOCK}".')
    levels = tuple((mark(loop, _AXIS), mark(loop, _LEVEL)) for loop in nest.loops if mark(loop, _LEVEL))
    names = {tiles.loops: name for name, tiles in FORMATS.items()}
    if (name := names.get(levels) if levels else "csr") is None:
        raise ScheduleError(f"No format has the levels {levels}. There are {names}.")
    extents = {axis: [int(x.extent) for x in nest.loops if mark(x, _AXIS) == axis] for axis in ("row", "col")}
    decisions = {key: value for key in _ON_BLOCK if (value := mark(nest.block, f"sparse.{key}")) is not None}
    if not all(isinstance(value, int) for value in decisions.values()):
        raise ScheduleError(f"The sparse annotations are integers, and these are {decisions}.")
    rows = extents["row"][-1] if len(extents["row"]) > 1 else 1
    return SparsePlan(name, rows, extents["col"][-1] if FORMATS[name].below.has_blocks else 1, **decisions)
