"""The graphs that one plan covers: perhaps work along rows, then a product, and perhaps a second, or attention."""

from dataclasses import replace
from typing import NamedTuple

from ..errors import PatternError
from ..ir.definitions import Definition
from ..ir.loops import Nest, contains
from ..ir.operands import are_routed_alike
from ..ir.stages import Contraction, OtherStage, RowStage, Stage, StageGraph
from .attention import attention_of
from .sizes import ChainSize, gemm_size

ELEMENTWISE_ALONE = "it is elementwise work alone"


def check_chain(graph: StageGraph) -> StageGraph:
    """Raises PatternError, with the reason, for any other graph."""
    if others := [stage for stage in graph.stages if isinstance(stage, OtherStage)]:
        raise PatternError(others[0].reason)
    products = graph.contractions
    if not 1 <= len(products) <= 2:
        raise PatternError(f"it has {len(products)} matrix products, and a chain has one or two")
    attention = attention_of(graph)
    core = [attention.dots, attention.softmax, attention.mix] if attention else products
    if list(graph.stages) != [*filter(None, [transform_of(graph)]), *core]:
        raise PatternError("it has work that is neither a product's input nor its epilogue")
    if products[1:] and not attention and not can_follow(graph, products[0], products[1]):
        raise PatternError("its second product is gated, or is not alone in taking the first one's result")
    return graph


def can_follow(graph: StageGraph, first: Stage, second: Contraction) -> bool:
    """Whether the two can have one plan."""
    if isinstance(first, RowStage):
        return graph.row_source_of(second) is first
    is_single = all(len(weights.parts) == 1 for each in (first, second) for weights in getattr(each, "weights", ()))
    is_plain = not any(each.heads.taken or each.scatter for each in second.stores) and len(second.weights) == 1
    return graph.source_of(second) is first and is_single and is_plain


def transform_of(graph: StageGraph) -> RowStage | None:
    """The work along rows that gives the first product's input."""
    source = graph.row_source_of(graph.contractions[0])
    return source if isinstance(source, RowStage) else None


def can_fuse(graph: StageGraph) -> bool:
    """Whether it has a second product, of which a row needs only the same row of the first."""
    first, *rest = graph.contractions
    return any(graph.row_source_of(stage) is first for stage in rest)


def can_share_a_kernel(graph: StageGraph) -> bool:
    return can_fuse(graph) and not any(stage.needs_own_kernel for stage in graph.contractions)


def keeps_order(graph: StageGraph) -> bool:
    """Whether the second product takes the first one's rows in the order in which that makes them."""
    first, last = graph.contractions[0], graph.contractions[-1]
    return can_fuse(graph) and (not last.routes or are_routed_alike(first.routes, last.routes))


def chain_size(graph: StageGraph) -> ChainSize:
    (first, *rest), transform = graph.contractions, transform_of(graph)
    sizes = [gemm_size(first, transform, input_is_ours=bool(transform))]
    if all(contains(graph.settled, part.buffer) for each in first.weights for part in each.parts):
        sizes[0] = replace(sizes[0], settled=True)
    if attention := attention_of(graph):
        seen = band.share(attention.scores) if (band := attention.band) else 1.0
        return replace(sizes[0], seen=seen), replace(gemm_size(rest[0], input_is_ours=True), softmax=True, seen=seen)
    return (*sizes, *(gemm_size(stage, input_is_ours=keeps_order(graph)) for stage in rest))


class Outline(NamedTuple):
    """All that a chain's space of plans depends on."""

    size: ChainSize
    can_share_a_kernel: bool


def outline_of(graph: StageGraph) -> Outline:
    return Outline(chain_size(graph), can_share_a_kernel(graph))


def result_block(graph: StageGraph, stage: Contraction) -> Nest | None:
    """The elementwise block that holds a stage's one result in the product's own order, if there is such a block."""
    if not stage.has_one_plain_result:
        return None
    blocks = {nest.block.body.buffer: nest for nest in graph.nests}
    readers = [each for each in graph.contractions if graph.row_source_of(each) is stage]
    if readers:
        holders = [
            nest for nest in graph.nests if readers[0].nests[0].reads_from(nest) and _follows(graph, nest, stage)
        ]
    else:
        last = stage.blocks[-1]
        is_moved = isinstance(last, Definition) and last.only_moves and gemm_size(stage).scattered
        holders = [blocks[each] for each in (last.reads if is_moved else stage.writes) if each in blocks]
    return holders[0] if len(holders) == 1 and not holders[0].reduced else None


def _follows(graph: StageGraph, nest: Nest, stage: Contraction) -> bool:
    return nest in stage.nests or any(_follows(graph, each, stage) for each in graph.nests if nest.reads_from(each))
