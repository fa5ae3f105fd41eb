"""The launches of a chain's plan, and the memory between them."""

from collections.abc import Sequence

import tvm
from tvm import tirx

from ...codegen.emit import all_of, tiles_of
from ...codegen.host import Host, Program
from ...codegen.sm90.copies import padded_matrix, readable, repack
from ...codegen.sm90.gathers import Input
from ...codegen.sm90.tile_schedulers import TileScheduler
from ...ir.expressions import cast
from ...ir.graph import MAX_ELEMENTS
from ...ir.operands import Matrix, Window
from ...ir.patches import Patches
from ...runtime.signature import Shape
from ..chain import Chain
from ..footprint import footprints
from ..plan import FusedPlan, Plan
from ..varying import within
from .fused import fused_kernel
from .gemm import Gemm, gemm_kernel
from .output import Output
from .persistent import persistent_kernel

_TOO_LARGE = "An array has 2**31 elements or more. Split the rows over several calls."


def lower_chain(chain: Chain, plan: Plan) -> Program:
    host = Host(chain.graph)
    _launch_all(host, chain, plan)
    return host.program()


def lower_ranges(shapes: Sequence[Shape], ranges: Sequence[tuple[Chain, Plan]]) -> Program:
    """For any number of rows. They go in pieces as large as the last range, each to the first range that holds it."""
    host, most = Host(ranges[0][0].graph, shapes), ranges[-1][0].stages[0].rows
    code, limits = host.code, [0, *(chain.stages[0].rows for chain, _ in ranges)]
    fits = all_of(*(host.elements(shape) <= MAX_ELEMENTS for shape in shapes))
    code.add(tirx.AssertStmt(fits, tvm.ir.StringImm("ValueError"), [tvm.ir.StringImm(_TOO_LARGE)]))
    rows = code.let("rows", cast("int32", host.elements(shapes[ranges[0][0].output][:-1])))
    with code.loop_of(tirx.ForKind.SERIAL, "piece", tiles_of(rows, most)) as piece:
        first = code.let("first_row", piece * most)
        window = Window(first, code.let("live_rows", tirx.min(rows - first, most)))
        for (chain, plan), low, high in zip(ranges, limits, limits[1:], strict=False):
            with code.when(all_of(window.count > low, window.count <= high)):
                host.originals = chain.graph.params
                _launch_all(host, within(chain, window), plan)
    return host.program()


def _launch_all(host: Host, chain: Chain, plan: Plan) -> None:
    first, last = chain.stages[0], chain.stages[-1]
    assert first.x is not None
    if isinstance(first.x, Patches):
        x = readable(host, first.x, None)
    else:
        x = first.x if first.x.row_major else repack(host, first.x)
    weights = [
        tuple(repack(host, w.parts[0]) for w in stage.weights) if stage.weights_need_repacking else stage.weights
        for stage in chain.stages
    ]
    y = Matrix(chain.output, last.rows, last.cols, last.cols, window=last.window)
    sizes = footprints(chain.size, plan)
    if isinstance(plan, FusedPlan):
        output = Output(host, last, y, plan)
        fused_kernel(host, chain, x, weights, output, plan, sizes[0])
        output.finish()
        return
    hidden = [padded_matrix(host, "hidden layer", x, first.cols, first.dtype)] if first is not last else []
    # All outputs first: one may add a launch, and the two kernels should follow each other closely.
    outputs = [Output(host, *each) for each in zip(chain.stages, [*hidden, y], plan.kernels, strict=True)]

    def product(i: int, left: Input) -> Gemm:
        each = plan.kernels[i], sizes[i]
        return Gemm(host, chain.stages[i], (left, weights[i]), outputs[i], *each, TileScheduler(left, *each))

    if plan.persistent:
        persistent_kernel(host, product(0, x), product(1, hidden[0]))
        return
    gemm_kernel(host, product(0, x))
    outputs[0].finish()
    for left in hidden:
        gemm_kernel(host, product(1, readable(host, last.x, left) if isinstance(last.x, Patches) else left))
        outputs[1].finish()
