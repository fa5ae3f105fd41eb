"""The launches of a chain's plan, and the memory between them."""

from collections.abc import Sequence
from dataclasses import replace

from ...codegen.host import Host
from ...codegen.sm90.copies import padded_matrix, readable, repack
from ...codegen.sm90.launch import Input
from ...codegen.sm90.resources import Footprint, Release
from ...codegen.sm90.routing import Routing
from ...codegen.sm90.tile_schedulers import TileScheduler
from ...codegen.sm90.transforms import Transformed
from ...ir.definitions import size_of
from ...ir.operands import Matrix, are_routed_alike
from ...ir.patches import Patches
from ...ir.stages import Contraction, RowStage, StageGraph
from ..attention import attention_of
from ..chains import can_fuse, chain_size, keeps_order, transform_of
from ..footprint import footprints
from ..names import kernel_name
from ..plan import FusedPlan, GlobalPlan, Plan
from ..row_plans import usual_plan
from ..sizes import row_size
from .fused import Softmax, fused_kernel
from .gemm import Gemm, factors, gemm_kernel
from .grouped import ExpertBlocks, GroupedOutput
from .output import Output
from .persistent import persistent_kernel
from .rows import row_kernel


def launch_chain(host: Host, graph: StageGraph, plan: Plan) -> None:
    stages, sizes = graph.contractions, footprints(chain_size(graph), plan)
    transform = transform_of(graph)
    inside = [transform] if transform and plan.kernels[0].transforms else []
    if transform and not inside:
        x: Input = _own_kernel(host, transform, stages[0])
    else:
        x = Transformed(host, transform, stages[0].batch) if transform else _readable(host, stages[0])
    weights = [
        tuple(repack(host, w.parts[0]) for w in stage.weights) if stage.weights_need_repacking else stage.weights
        for stage in stages
    ]
    if isinstance(plan, FusedPlan):
        output, name, softmax = Output(host, stages[1], plan), kernel_name([*inside, *stages]), None
        if attention := attention_of(graph):
            name = kernel_name([*inside, attention.dots, attention.softmax, attention.mix])
            stages = [attention.scores, attention.mix]
            softmax = Softmax(attention.band, attention.least_peak, attention.least_total)
        fused_kernel(host, stages, x, weights, output, plan, sizes[0], name, softmax)
        output.finish()
        return
    if stages[1:]:
        stages = _through_scratch(host, stages[0], stages[1], can_fuse(graph))
    # All outputs first: one may add a launch, and the two kernels should follow each other closely.
    blocks, is_kept = _expert_blocks(host, stages, plan, sizes), bool(stages[-1].routes) and keeps_order(graph)
    outputs = [
        GroupedOutput(host, stage, kernel, own, is_kept and stage is stages[0]) if own else Output(host, stage, kernel)
        for stage, kernel, own in zip(stages, plan.kernels, blocks, strict=True)
    ]

    def product(i: int, left: Input) -> Gemm:
        each, name = (plan.kernels[i], sizes[i]), kernel_name([*inside[i:], stages[i]])
        if (own := blocks[i]) and not (i and is_kept):
            left = own.gathered(host, stages[i].x)
        operands = factors(host, stages[i], left, weights[i], plan.kernels[i])
        scheduler = own or TileScheduler(left, *each, stages[i].batch)
        return Gemm(operands, stages[i].x.dtype, outputs[i], *each, scheduler, name)

    if plan.persistent:
        up, host.has_waited = product(0, x), True  # by the time that the second product loads anything
        persistent_kernel(host, up, product(1, _readable(host, stages[1])), kernel_name(stages))
        return
    for i, stage in enumerate(stages):
        gemm_kernel(host, product(i, _readable(host, stage) if i else x))
        outputs[i].finish()


def _expert_blocks(
    host: Host, stages: Sequence[Contraction], plan: GlobalPlan, sizes: Sequence[Footprint]
) -> list[ExpertBlocks | None]:
    """Two products with the same routes share one sort."""
    found, rows = list[ExpertBlocks | None](), [kernel.rows for kernel in plan.kernels]
    for stage, kernel, size in zip(stages, plan.kernels, sizes, strict=True):
        is_alike = stage.rows == stages[0].rows and are_routed_alike(stages[0].routes, stage.routes)
        first = found[0] if found and is_alike else None
        routing = first.routing if first else Routing(host, stage.routes, stage.rows, rows) if stage.routes else None
        is_settled = bool(first) and plan.kernels[0].pipeline.release != Release.AT_START
        found.append(ExpertBlocks(routing, kernel, size, is_settled) if routing else None)
    return found


def _readable(host: Host, stage: Contraction) -> Input:
    if isinstance(stage.x, Patches):
        return readable(host, stage.x)
    return stage.x if stage.x.row_major else repack(host, stage.x)


def _own_kernel(host: Host, transform: RowStage, reader: Contraction) -> Matrix:
    assert isinstance(reader.x, Matrix)
    x, (store,) = padded_matrix(host, "input", reader.x), transform.stores
    stage = replace(transform, stores=(replace(store, to=replace(x, rows=transform.rows, batch=())),))
    row_kernel(host, stage, usual_plan(row_size(transform)))
    return x


def _through_scratch(host: Host, up: Contraction, down: Contraction, is_same_view: bool) -> list[Contraction]:
    if not (is_same_view and isinstance(down.x, Matrix)):
        host.bind([down.x.buffer], [host.scratch("hidden layer", size_of(down.x.buffer), down.x.dtype)])
        return [up, down]
    hidden = padded_matrix(host, "hidden layer", down.x)
    return [replace(up, stores=(replace(up.stores[0], to=hidden),)), replace(down, x=hidden)]
