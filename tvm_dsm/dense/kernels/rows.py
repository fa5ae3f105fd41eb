"""The kernel of a row stage: a team of threads for each row, in one CTA or across a cluster."""

import functools
import operator

from tvm import tirx
from tvm.script import tirx as T

from ...codegen.cta import Cta
from ...codegen.emit import all_of, equal, tiles_of, u32
from ...codegen.float8 import rounded, rounded_bits
from ...codegen.host import Host
from ...codegen.sm90.row_teams import RowTeams
from ...codegen.sm90.runs import RowValues, pack_pair
from ...ir.expressions import FLOAT8S, HALVES, dtype_of
from ...ir.loops import Buffer, Expr
from ...ir.stages import RowStage
from ..names import kernel_name
from ..row_plans import RowPlan, holds_rows
from ..sizes import row_size


def row_kernel(host: Host, stage: RowStage, plan: RowPlan) -> None:
    grid = {"row": tiles_of(stage.live_rows, plan.rows)}
    with host.launch(kernel_name([stage]), grid, {"part": plan.cluster}, plan.threads) as cta:
        teams = RowTeams(cta, stage, plan.threads, plan.lanes, cta.group("part"))
        if plan.cluster > 1 and stage.reductions:
            cta.start()
        cta.wait_for_previous_launch()
        cta.release_next_launch()
        row = cta.let("row", cta.in_grid["row"] * plan.rows + cta.thread // plan.lanes)
        values = RowValues(host, cta, stage, cta.let("inside", tirx.min(row, stage.live_rows - 1)))
        teams.reduce(values, cta.thread, holds=holds_rows(row_size(stage), plan))
        with cta.when(plan.rows == 1 or row < stage.live_rows):
            for index, store in enumerate(stage.stores, len(stage.passes)):
                out = host.array_of(store.to.buffer)
                if store.to.cols == stage.cols:
                    with teams.runs(index) as (_, col, results):
                        _store_run(cta, out, store.to.index(0, row, col), results)
                else:
                    with cta.when(all_of(equal(cta.rank, 0), equal(cta.thread % plan.lanes, 0))):
                        _store_one(cta, out, store.to.index(0, row, 0), values.at(index, 0, {}))


def _store_one(cta: Cta, out: Buffer, index: Expr, value: Expr) -> None:
    cta.store(out, index, rounded(value, dtype_of(out)) if dtype_of(out) in FLOAT8S else value)


def _store_run(cta: Cta, out: Buffer, first: Expr, results: Buffer) -> None:
    if (width := int(results.shape[0])) == 1:
        _store_one(cta, out, first, results[0])
    elif dtype_of(out) in FLOAT8S:
        codes = [u32(rounded_bits(results[i], dtype_of(out))) << u32(i % 4 * 8) for i in range(width)]
        words = [cta.let("word", functools.reduce(operator.or_, codes[i : i + 4])) for i in range(0, width, 4)]
        cta.ptx("st.global.v2.b32", T.address_of(out[first]), *words)
    elif dtype_of(out) in HALVES:
        pairs = cta.registers("words", width // 2, "uint32")
        for i in range(width // 2):
            pack_pair(cta, pairs[i], results[2 * i], results[2 * i + 1], dtype_of(out))
        cta.ptx("st.global.v4.b32", T.address_of(out[first]), *(pairs[i] for i in range(width // 2)))
    else:
        for quad in range(0, width, 4):
            cta.ptx("st.global.v4.f32", T.address_of(out[first + quad]), *(results[quad + i] for i in range(4)))
