"""Decides which arrays are stored, so that each stage between them is one that a kernel can take.

It works back from the outputs. A result takes in all the elementwise work before it, and the last reduction. What a
stage cannot take, or another stage also needs, is stored and becomes a result in turn. So no reduction runs twice.
"""

import graphlib
import heapq
from collections.abc import Iterable, Sequence

import tvm
from tvm import tirx

from ...errors import PatternError
from ...ir.definitions import Block, Definition, Opaque
from ...ir.expressions import dtype_of
from ...ir.graph import Graph
from ...ir.loops import Buffer, find
from ...ir.reading import read_graph
from ...ir.stages import Coordinates, OtherStage, Stage, StageGraph
from .contractions import have_one_input, read_contraction
from .factors import Factored, Factoring
from .rows import read_rows, rows_of

_MOST_NODES = 4000  # of an expression, once every shared value is spelled out


def read_stages(func: tirx.PrimFunc) -> StageGraph:
    """Raises PatternError, with the reason, for a function that is no graph of blocks."""
    return stages_of(read_graph(func))


def stages_of(graph: Graph) -> StageGraph:
    """It uses the graph up."""
    if not graph.outputs:
        raise PatternError("it writes none of its parameters")
    return StageGraph(graph.params, in_order(_Cutter(graph).stages()[::-1]), graph.nests)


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
        reductions = [block for block in blocks if block.summed]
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
            if reductions and not result.summed and self._is_ours(reductions[-1]):
                self._store(each for each in self._sources(result) if each in blocks and self._reductions(each))
            elif reductions[1:]:
                self._store_apart(reductions[:-1], blocks)
            else:
                inside = {block.buffer for block in blocks}
                reads = tuple(dict.fromkeys(each for block in blocks for each in block.reads if each not in inside))
                return OtherStage(tuple(blocks), reads, result.writes, str(error))
            return None

    def _is_ours(self, reduction: Definition) -> bool:
        """Whether one of our kernels could take it, if none of the work after it came along."""
        blocks = self._needed([reduction])
        try:
            return bool(self._strangers([each for each in blocks if each.summed]) or self._read([reduction], blocks))
        except PatternError:
            return False

    def _read(self, results: list[Definition], blocks: list[Definition]) -> Stage:
        reductions = [block.buffer for block in blocks if block.summed]
        if reason := next(filter(None, map(self._refused.get, reductions)), None):
            raise PatternError(reason)
        if not any(each in self._products for each in reductions):
            return read_rows(self._graph, results, blocks, self._stored.__contains__, self._at)
        values = {
            each: each.element if each.summed else self._graph.expand(each.value, lambda b: b.buffer in self._stored)
            for each in results
        }
        return read_contraction(values, {each: self._products[each] for each in reductions}, blocks, self._at)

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
        waiting, reached = [block for block in blocks if block.summed], set[Block]()
        while waiting:
            reached.add(block := waiting.pop())
            for user in self._users[block] if block.buffer not in self._stored else ():
                if isinstance(user, Opaque) or (user.summed and user not in blocks):
                    return None
                waiting += [user] * (user not in reached)
        results = [b for b in self._graph.in_order(reached) if isinstance(b, Definition) and b.buffer in self._stored]
        everything = self._needed(results)
        if any(block.summed and block not in blocks for block in everything):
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
        return {each for each in self._needed([block]) if each.summed} if isinstance(block, Definition) else set()
