"""Groups a function's stages into parts, each of which has one plan of ours or a stock schedule."""

import functools
import graphlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tvm import tirx

from ..ir.definitions import function_of, size_of
from ..ir.expressions import substitute
from ..ir.graph import MAX_ELEMENTS
from ..ir.loops import Buffer
from ..ir.operands import Matrix, Stack, seam
from ..ir.stages import Contraction, OtherStage, RowStage, Stage, StageGraph, heads_fit
from .attention import attention_into
from .canonical import canonical_function
from .chains import ELEMENTWISE_ALONE, can_follow
from .mask_summaries import with_mask_summaries
from .names import in_words
from .recognition.cutting import in_order

Cost = Callable[[tirx.PrimFunc], float]
"""The microseconds that a part's best plan is expected to take."""


@dataclass(frozen=True, eq=False)
class Part:
    stages: tuple[Stage, ...]

    @property
    def reason(self) -> str | None:
        """Why none of our kernels takes it."""
        last = self.stages[-1]
        if isinstance(last, OtherStage):
            return last.reason
        is_alone = isinstance(last, RowStage) and not any(getattr(each, "summed", ()) for each in last.blocks)
        return ELEMENTWISE_ALONE if is_alone else None

    @property
    def func(self) -> tirx.PrimFunc:
        return self._function[0]

    @property
    def arrays(self) -> Sequence[Buffer]:
        """For each parameter of `func`, the whole function's array. It may have another shape."""
        return self._function[1]

    @functools.cached_property
    def _function(self) -> tuple[tirx.PrimFunc, list[Buffer]]:
        if not self.reason:
            return canonical_function([each for each in self.stages if not isinstance(each, OtherStage)])
        (stage,) = self.stages
        return function_of(arrays := [*stage.reads, *stage.writes], stage.blocks), arrays

    def __str__(self) -> str:
        return in_words(self.stages)


def partition(graph: StageGraph, cost: Cost) -> list[Part]:
    """In an order in which they can run. Where a run of products can be cut in several ways, `cost` decides."""
    graph = with_mask_summaries(_with_stacks(graph))
    sources = {stage: graph.row_source_of(stage) for stage in graph.contractions}
    before: dict[Stage, Stage] = {b: a for b, a in sources.items() if a and can_follow(graph, a, b)}
    attentions = list(filter(None, (attention_into(graph, stage) for stage in graph.contractions)))
    ends = {stage for each in attentions for stage in (each.dots, each.mix)}
    before = {b: a for b, a in before.items() if isinstance(a, RowStage) or not {a, b} & ends}
    before |= {each.softmax: each.dots for each in attentions}
    parts, inner = [], set(before.values())
    for last in (stage for stage in graph.stages if stage not in inner):
        path: list[Stage] = [last]
        while path[0] in before:
            path.insert(0, before[path[0]])
        parts += (
            _fused_or_not(path, cost) if any(isinstance(each, RowStage) for each in path[1:]) else _cheapest(path, cost)
        )
    return sorted(parts, key=lambda part: graph.stages.index(part.stages[-1]))


def _fused_or_not(attention: list[Stage], cost: Cost) -> list[Part]:
    """One kernel makes the scores again for each tile of its result, which does not pay if there are many."""
    ways = [Part(tuple(attention))], [Part(tuple(attention[:-2])), Part(tuple(attention[-2:]))]
    if size_of(attention[-2].writes[0]) > MAX_ELEMENTS:
        return ways[0]
    return min(ways, key=lambda parts: sum(cost(part.func) for part in parts))


def _cheapest(path: list[Stage], cost: Cost) -> list[Part]:
    """Work along rows stays with its product, whose plans include a kernel of its own for it."""
    links = [path[:2], *([each] for each in path[2:])] if isinstance(path[0], RowStage) else [[each] for each in path]
    part = functools.cache(lambda start, end: Part(tuple(stage for link in links[start:end] for stage in link)))
    if len(links) <= 2:
        return [part(0, len(links))]
    best: list[tuple[float, list[Part]]] = [(0, [])]
    for end in range(1, len(links) + 1):
        options = ((best[start], part(start, end)) for start in range(max(0, end - 2), end))
        best.append(min(((us + cost(last.func), [*parts, last]) for (us, parts), last in options), key=lambda e: e[0]))
    return best[-1][1]


def _with_stacks(graph: StageGraph) -> StageGraph:
    """Products of one input, such as the queries, the keys and the values, become one."""
    stages = list(graph.stages)
    for stage in graph.contractions:
        earlier = (each for each in stages[: stages.index(stage)] if isinstance(each, Contraction))
        for first in (each for each in earlier if each.x == stage.x and _is_stackable(each, stage)):
            try:
                stages = in_order(
                    [_stacked(first, stage) if each is first else each for each in stages if each is not stage]
                )
                break
            except graphlib.CycleError:  # one of them needs the other's result
                continue
    return replace(graph, stages=stages)


def _is_stackable(first: Contraction, second: Contraction) -> bool:
    is_plain = (
        isinstance(first.x, Matrix)
        and not first.is_float8
        and len(first.weights) + len(second.weights) == 2
        and first.batch == second.batch
    )
    if not (is_plain and Stack((*first.weights[0].parts, *second.weights[0].parts)).is_readable):
        return False
    return heads_fit((both := _stacked(first, second)).stores, seam(both.weights[0]))


def _stacked(first: Contraction, second: Contraction) -> Contraction:
    weights = Stack((*first.weights[0].parts, *second.weights[0].parts))
    sums = list(zip(second.sums, first.sums, strict=True))
    moved = (
        replace(each.mapped(lambda value: substitute(value, sums)), first_col=first.cols + each.first_col)
        for each in second.stores
    )
    blocks, products = (*first.blocks, *second.blocks), (*first.products, *second.products)
    stores = tuple(sorted((*first.stores, *moved), key=lambda each: not each.scatter))
    return replace(first, blocks=blocks, stores=stores, weights=(weights,), products=products)
