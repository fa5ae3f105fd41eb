"""A plain schedule for a CPU, for the functions that dlight has no rule for."""

import math

from tvm import tirx
from tvm.s_tir import Schedule
from tvm.target import Target

from ..ir.loops import Nest, nests

_STRIP = 32  # columns whose sums advance together
_WORTH_THREADS = 1 << 16  # iterations


class ParallelLoops:
    """Threads share each large block. A sum runs over a strip of columns at once, so that it can use vectors."""

    def apply(self, func: tirx.PrimFunc, target: Target, tunable: bool) -> Schedule | None:
        sch, found = Schedule(func), nests(func)
        variables = [loop.loop_var for nest in found for loop in nest.loops]
        if not found or len(set(variables)) < len(variables):
            return None
        blocks = sch.get_child_blocks(sch.get_sblock(func.body.block.name_hint))
        for nest, block in zip(found, blocks, strict=True):
            if not _is_plain_and_large(nest):
                continue
            loops = sch.get_loops(block)
            *rows, cols = loops[: len(nest.spatial)]
            if nest.reduced and rows:
                strips, strip = sch.split(cols, [None, _STRIP])
                sch.reorder(strips, *rows, *loops[len(nest.spatial) :], strip)
                sch.parallel(sch.fuse(strips, *rows))
                sch.vectorize(strip)
                sch.decompose_reduction(block, loops[len(nest.spatial)])
            else:
                sch.parallel(sch.fuse(*rows) if rows else cols)
        return sch


def _is_plain_and_large(nest: Nest) -> bool:
    """Each loop is one axis, and the spatial ones come first. An extent that is not yet known counts as 16."""
    axes, values = [*nest.spatial, *nest.reduced], nest.realize.iter_values
    plain = len(nest.loops) == len(values) == len(axes) and all(
        axis.same_as(own) and loop.kind == tirx.ForKind.SERIAL and value.same_as(loop.loop_var)
        for axis, own, loop, value in zip(axes, nest.block.iter_vars, nest.loops, values, strict=True)
    )
    size = math.prod(int(loop.extent) if isinstance(loop.extent, tirx.IntImm) else 16 for loop in nest.loops)
    return plain and bool(nest.spatial) and size >= _WORTH_THREADS
