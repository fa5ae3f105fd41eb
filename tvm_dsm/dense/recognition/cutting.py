"""Decides which arrays are stored, so that each stage between them is one that a kernel can take.

It works back from the outputs. A result takes in all the elementwise work before it, and the last reduction. What a
stage cannot take, or another stage also needs, is stored and becomes a result in turn. So no reduction runs twice.
"""

import contextlib
import functools
import graphlib
import heapq
import itertools
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

import tvm
import tvm_ffi
from tvm import tirx

from ...errors import PatternError
from ...ir.definitions import Block, Definition, Opaque, Scatter, size_of
from ...ir.expressions import cast, dtype_of, substitute, with_loads
from ...ir.graph import MAX_ELEMENTS, Graph
from ...ir.heads import WIDEST_HEAD
from ...ir.layouts import count_of
from ...ir.loops import Buffer, Expr, contains, find
from ...ir.reading import read_graph
from ...ir.stages import Contraction, Coordinates, OtherStage, RowStage, Stage, StageGraph
from ..attention import attention_into
from .contractions import have_one_input, read_contraction
from .factors import Factored, Factoring
from .rows import read_rows, rows_of

_MOST_NODES = 4000  # of an expression, once every shared value is spelled out
_MOST_CHOICES = 16  # of experts by one token


def read_stages(func: tirx.PrimFunc) -> StageGraph:
    """Raises PatternError, with the reason, for a function that is no graph of blocks."""
    graph = stages_of(read_graph(func))
    if large := too_large(graph):
        raise PatternError(f"{next(iter(large.values())).name} has 2**31 elements or more")
    return graph


def too_large(graph: StageGraph) -> dict[Stage, Buffer]:
    """The stages with an array that no kernel can index. Attention's scores and weights need no index."""

    def first_large(stage: Stage, exempt: Collection[Buffer] = ()) -> Buffer | None:
        inner = () if exempt else (each for block in stage.blocks for each in block.writes)
        arrays = (each for each in (*stage.reads, *stage.writes, *inner) if not contains(exempt, each))
        return next((each for each in arrays if size_of(each) > MAX_ELEMENTS), None)

    found = {stage: first_large(stage) for stage in graph.stages}
    for stage in (each for each in graph.contractions if found[each] is not None):
        if attention := attention_into(graph, stage):
            on_chip = (*attention.dots.writes, *attention.softmax.writes)
            found |= {each: first_large(each, on_chip) for each in (attention.dots, attention.softmax, stage)}
    return {stage: array for stage, array in found.items() if array is not None}


def stages_of(graph: Graph) -> StageGraph:
    """It uses the graph up."""
    if not graph.outputs:
        raise PatternError("it writes none of its parameters")
    for old in [block for block in graph.writers.values() if isinstance(block, Scatter)]:
        indices = [graph.expand(each, lambda block: block.buffer in graph.params) for each in old.indices]
        graph.replace(old, Scatter.of(old.name, old.buffer, old.axes, indices, old.source))
        if rows := graph.definition(old.source):  # they then come from a product, even if a larger result holds them
            moved = graph.expand(rows.value, lambda block: not block.only_moves)
            graph.replace(rows, replace(rows, value=with_loads(moved, functools.partial(_one_step, graph))))
    return _with_scatters(StageGraph(graph.params, in_order(_Cutter(graph).stages()[::-1]), graph.nests, graph.settled))


def _one_step(graph: Graph, load: Expr) -> Expr:
    block = graph.definition(load.source)
    return block.value_at(load.indices) if block and not block.summed else load


def _with_scatters(graph: StageGraph) -> StageGraph:
    """A product's epilogue writes straight into the cache."""
    for stage in graph.stages:
        scatter = stage.blocks[0]
        if not (isinstance(scatter, Scatter) and isinstance(product := graph.writer_of(scatter.source), Contraction)):
            continue
        (store,) = (each for each in product.stores if each.buffer.same_as(scatter.source))
        kept = [each for each in product.stores if each is not store or graph.only_reader(store.buffer) is not stage]
        whole = replace(product, blocks=(*product.blocks, scatter), stores=(replace(store, scatter=scatter), *kept))
        if not (kept and product.weights[1:]):
            with contextlib.suppress(graphlib.CycleError):  # the index comes from the product
                stages = [whole if each is product else each for each in graph.stages if each is not stage]
                graph = replace(graph, stages=in_order(stages))
    return graph


def in_order(stages: Sequence[Stage]) -> list[Stage]:
    """Each after those that it reads, and otherwise as they are. Raises CycleError if that cannot be."""
    writers = {buffer: stage for stage in stages for buffer in stage.writes}
    sorter = graphlib.TopologicalSorter({s: [writers[each] for each in s.reads if each in writers] for s in stages})
    sorter.prepare()
    places, ready, done = {stage: i for i, stage in enumerate(stages)}, list[int](), list[Stage]()
    while sorter.is_active():
        for stage in sorter.get_ready():
            heapq.heappush(ready, places[stage])
        done.append(stages[heapq.heappop(ready)])
        sorter.done(done[-1])
    return done


class _Cutter:
    def __init__(self, graph: Graph) -> None:
        self._graph, self._stored = graph, set(graph.params)
        self._products: dict[Buffer, Factored] = {}
        self._refused: dict[Buffer, str] = {}
        self._blocks = graph.behind(graph.outputs)
        axes = (var for block in self._blocks if isinstance(block, Definition) for var, _ in block.axes)
        dtype = next(map(dtype_of, axes), "int32")
        self._at = Coordinates(*(tvm.ir.Var(name, dtype) for name in Coordinates._fields))
        self._store_what_cannot_be_inlined()
        factoring = Factoring(graph, self._stored, self._at)
        for reduction in [block for block in self._blocks if isinstance(block, Definition) and block.summed]:
            try:
                if product := factoring.of(reduction):
                    self._products[reduction.buffer] = product
            except PatternError as error:
                self._refused[reduction.buffer] = str(error)
        self._blocks = graph.behind(graph.outputs)
        self._short_sums = {block for block in self._blocks if _may_be_of_a_head(block)}
        self._users: dict[Block, list[Block]] = {block: [] for block in self._blocks}
        for block in self._blocks:
            for source in self._sources(block):
                self._users[source].append(block)

    def stages(self) -> list[Stage]:
        """The last first."""
        found, written = list[Stage](), set[Buffer]()
        for block in reversed(self._blocks):
            if isinstance(block, Opaque):
                found.append(OtherStage((block,), block.reads, block.writes, block.reason))
            elif block.buffer in self._stored and block.buffer not in written:
                while not (stage := self._stage_of(block)):
                    pass
                found.append(stage)
                written.update(stage.writes)
        return found

    def _store_what_cannot_be_inlined(self) -> None:
        nodes: dict[Buffer, int] = {}
        for block in self._blocks:
            if isinstance(block, Opaque):
                self._stored.update(block.reads, block.writes)
                continue
            loads = find(block.value, tvm.ir.TensorLoad)
            if len(loads) + sum(nodes.get(load.source, 0) for load in loads) > _MOST_NODES:
                self._stored.update(block.reads)
            inlined = sum(nodes.get(load.source, 0) for load in loads if load.source not in self._stored)
            nodes[block.buffer] = 0 if block.summed else len(find(block.value, tvm.ir.Expr)) + inlined

    def _stage_of(self, result: Definition) -> Stage | None:
        """None if more had to be stored first."""
        blocks = self._needed([result])
        reductions = [block for block in blocks if self._is_reduction(block)]
        if strangers := self._strangers(reductions):
            self._store_apart(strangers, blocks)
            return None
        if shared := self._shared(blocks):
            if stage := self._with_other_results(blocks):
                return stage
            self._store([shared[-1]])
            return None
        try:
            return self._read([result], blocks)
        except PatternError as error:
            if of_heads := {block for block in blocks if block.summed and block not in reductions}:
                self._short_sums -= of_heads
            elif reductions and not result.summed and self._is_ours(reductions[-1]):
                self._store(self._largest_readable(result, blocks))
            elif reductions[1:]:
                self._store_apart(reductions[:-1], blocks)
            elif stage := self._sum_over_experts(blocks, reductions):
                return stage
            else:
                inside = {block.buffer for block in blocks}
                reads = tuple(dict.fromkeys(each for block in blocks for each in block.reads if each not in inside))
                return OtherStage(tuple(blocks), reads, result.writes, str(error))
            return None

    def _sum_over_experts(self, blocks: list[Definition], reductions: list[Definition]) -> RowStage | None:
        """A few rows for each token are added in their order, as elementwise work."""
        if not (reductions and (unrolled := _unrolled(reductions[0]))):
            return None
        before = (
            self._products.get(each.writes[0]) for each in self._graph.behind(unrolled.reads)[::-1] if each.writes
        )
        if not (last := next(filter(None, before), None)) or not last.weights.parts[0].routes:
            return None
        self._graph.replace(reductions[0], unrolled)
        *_, own = plain = [unrolled if each is reductions[0] else each for each in blocks]
        try:
            return replace(read_rows(self._graph, [own], plain, self._stored.__contains__, self._at), blocks=(*blocks,))
        except PatternError:
            return None
        finally:
            self._graph.replace(unrolled, reductions[0])

    def _largest_readable(self, result: Definition, blocks: list[Definition]) -> list[Definition]:
        """The last blocks before this one that can each be a kernel's result."""
        waiting, found = set(self._sources(result)), list[Definition]()
        for block in (each for each in reversed(blocks) if each in waiting and self._reductions(each)):
            if block.summed or self._is_ours(block):
                found.append(block)
            else:
                waiting.update(self._sources(block))
        return found

    def _is_ours(self, result: Definition) -> bool:
        """Whether one of our kernels could take it, if none of the work after it came along."""
        blocks = self._needed([result])
        try:
            return bool(self._strangers(list(filter(self._is_reduction, blocks))) or self._read([result], blocks))
        except PatternError:
            return False

    def _read(self, results: list[Definition], blocks: list[Definition]) -> Stage:
        reductions = [block.buffer for block in blocks if self._is_reduction(block)]
        if reason := next(filter(None, map(self._refused.get, reductions)), None):
            raise PatternError(reason)
        if not any(each in self._products for each in reductions):
            return read_rows(self._graph, results, blocks, self._stored.__contains__, self._at)
        values = {each: each.element if each.summed else self._expanded(each.value) for each in results}
        of_heads = (block for block in blocks if block.summed and block.buffer not in reductions)
        terms = {block.buffer: (block, self._expanded(block.value.b)) for block in of_heads}
        return read_contraction(values, {each: self._products[each] for each in reductions}, terms, blocks, self._at)

    def _expanded(self, value: Expr) -> Expr:
        return self._graph.expand(value, lambda block: block.buffer in self._stored)

    def _is_reduction(self, block: Definition) -> bool:
        """A sum over each of a product's heads counts as none, for as long as an epilogue may be able to take it."""
        if block not in self._short_sums or block.buffer in self._products or block.buffer in self._stored:
            return bool(block.summed)
        products = [self._products[each.buffer] for each in self._needed([block]) if each.buffer in self._products]
        return not (len(products) == 1 and products[0].shape[2] > count_of(block.summed))

    def _strangers(self, reductions: list[Definition]) -> list[Definition]:
        """Those that cannot be in one stage with the last. A product that no other reduction needs counts as last."""
        needed = {each for block in reductions for each in self._reductions(block) if each is not block}
        last = [block for block in reductions if block not in needed]
        if not (last := [block for block in last if block.buffer in self._products] or last):
            return []
        main = last[-1]
        if product := self._products.get(main.buffer):
            twins = [each for each in last if have_one_input(product, self._products[each.buffer])][-2:]
            return [block for block in reductions if block not in twins]
        apart = self._products.keys() | self._refused.keys()
        if main.buffer in apart:
            return [block for block in reductions if block is not main]
        return [block for block in reductions if block.buffer in apart or rows_of(block) != rows_of(main)]

    def _shared(self, blocks: list[Definition]) -> list[Definition]:
        """Those that come from a reduction, are not stored, and are also needed elsewhere."""
        inner = (block for block in blocks if block.buffer not in self._stored and self._reductions(block))
        return [block for block in inner if not set(self._users[block]) <= set(blocks)]

    def _with_other_results(self, blocks: list[Definition]) -> Stage | None:
        """One stage for all the results that come from its reductions by elementwise work."""
        waiting, reached = list[Definition](filter(self._is_reduction, blocks)), set[Block]()
        while waiting:
            reached.add(block := waiting.pop())
            for user in self._users[block] if block.buffer not in self._stored else ():
                if isinstance(user, Opaque) or (self._is_reduction(user) and user not in blocks):
                    return None
                waiting += [user] * (user not in reached)
        results = [b for b in self._graph.in_order(reached) if isinstance(b, Definition) and b.buffer in self._stored]
        everything = self._needed(results)
        if any(self._is_reduction(block) and block not in blocks for block in everything):
            return None
        try:
            stage = self._read(results, everything)
        except PatternError:
            return None
        return None if set(self._graph.behind(stage.reads)) & set(results) else stage

    def _store_apart(self, strangers: list[Definition], blocks: list[Definition]) -> None:
        """Stores these reductions, each after as much of its own elementwise work as all its uses have in common."""
        theirs = {b for b in blocks[:-1] if (own := self._reductions(b)) and (b in strangers or own <= set(strangers))}
        edge = {
            source for block in blocks if block not in theirs for source in self._sources(block) if source in theirs
        }
        while clashing := [
            a for a in blocks if a in edge and not a.summed
            and any(self._reductions(a) & self._reductions(b) for b in edge if b is not a)
        ]:  # fmt: skip
            edge = edge - {clashing[-1]} | theirs.intersection(self._sources(clashing[-1]))
        self._store(edge)

    def _store(self, blocks: Iterable[Block]) -> None:
        """A block that only moves or widens one array is left to its readers."""
        for block in list(blocks):
            while isinstance(block, Definition) and block.only_moves and len(block.reads) == 1:
                block = self._graph.writers[block.reads[0]]
            self._stored.update(block.writes)

    def _needed(self, results: list[Definition]) -> list[Definition]:
        blocks = self._graph.behind([each.buffer for each in results], self._stored.__contains__)
        return [block for block in blocks if isinstance(block, Definition)]

    def _sources(self, block: Block) -> list[Block]:
        return [self._graph.writers[each] for each in block.reads if each in self._graph.writers]

    def _reductions(self, block: Block) -> set[Definition]:
        """Those that are run to work it out from stored arrays."""
        return set(filter(self._is_reduction, self._needed([block]))) if isinstance(block, Definition) else set()


def _unrolled(block: Definition) -> Definition | None:
    if not (_is_plain_sum(block) and count_of(block.summed) <= _MOST_CHOICES):
        return None
    axes, points = [var for var, _ in block.summed], itertools.product(*(range(n) for _, n in block.summed))
    terms = (
        substitute(block.value.b, [(v, cast(dtype_of(v), n)) for v, n in zip(axes, at, strict=True)]) for at in points
    )
    return replace(block, value=functools.reduce(tirx.Add, terms), summed=(), init=None)


def _may_be_of_a_head(block: Block) -> bool:
    if not (isinstance(block, Definition) and _is_plain_sum(block)):
        return False
    return count_of(block.summed) % 8 == 0 and count_of(block.summed) <= WIDEST_HEAD


def _is_plain_sum(block: Definition) -> bool:
    if not (isinstance(block.value, tirx.Add) and block.summed):
        return False
    is_sum = isinstance(block.init, tirx.FloatImm) and block.init.value == 0 and dtype_of(block.buffer) == "float32"
    is_alone = sum(load.source.same_as(block.buffer) for load in find(block.value.b, tvm.ir.TensorLoad)) == 0
    return is_sum and is_alone and tvm_ffi.structural_equal(block.value.a, block.element)
