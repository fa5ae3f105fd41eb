"""The launches of a chain's plan, and the memory between them."""

from ..dataflow.chain import Chain
from ..dataflow.footprint import footprints
from ..dataflow.plan import FusedPlan, Plan
from ..dataflow.sizes import Matrix
from .copies import padded_matrix, repack
from .fused import fused_kernel
from .gemm import gemm_kernel
from .host import Host, Program
from .output import Output


def lower_chain(chain: Chain, plan: Plan) -> Program:
    host, first, last = Host(chain.graph), chain.stages[0], chain.stages[-1]
    assert first.x is not None
    x = first.x if first.x.row_major else repack(host, first.x)
    weights = [
        tuple(repack(host, w) for w in stage.weights) if stage.weights_need_repacking else stage.weights
        for stage in chain.stages
    ]
    y = Matrix(chain.output, last.rows, last.cols, last.cols)
    sizes = footprints(chain.size, plan)
    if isinstance(plan, FusedPlan):
        output = Output(host, last, y, plan)
        fused_kernel(host, chain, x, weights, output, plan, sizes[0])
        output.finish()
        return host.program()
    hidden = [padded_matrix(host, "hidden layer", first.rows, first.cols, first.dtype)] if first is not last else []
    # All outputs first: one may add a launch, and the two kernels should follow each other closely.
    outputs = [Output(host, *each) for each in zip(chain.stages, [*hidden, y], plan.kernels, strict=True)]
    for i, left in enumerate([x, *hidden]):
        gemm_kernel(host, chain.stages[i], left, weights[i], outputs[i], plan.kernels[i], sizes[i])
        outputs[i].finish()
    return host.program()
