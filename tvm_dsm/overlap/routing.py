"""Turns a call's routing into tables, on its device and with no wait for the host, so that a graph can hold it.

It is a counting sort by expert, and then by the place of the token's tile. Choices that agree in both come in any
order, which changes no bit of the result, as a row's sums depend on no other row.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from tvm import tirx
from tvm.script import tirx as T

from ..codegen.emit import all_of, equal
from ..codegen.host import Program
from ..ir.arithmetic import ceil_div
from ..ir.expressions import cast
from ..ir.loops import Expr
from .instructions import array_at
from .kernels import KernelBuilder, flat
from .plan import OverlapPlan, TileOrder

EXPERT, TABLE_COLUMNS = 5, 6
"""The table of blocks has the columns of a TableMapping, and then the block's expert."""
_FIRST_PLACE, _PLACES = 3, 4
_THREADS = 256


class Tables(NamedTuple):
    """Flat arrays of int32, which start as zeros. Those after `needed` are the sort's own."""

    blocks: Any
    """For each block of the sorted tokens, in the order in which a gather can fill them, or a scatter needs them."""
    sources: Any
    """The row of the input that each sorted row is: a token's in a gather, and a choice's in a scatter."""
    rows: Any
    """The sorted row of each choice of each token. That of no expert is one past the last."""
    needed: Any
    """For each place of a scatter, how many blocks the places before it need."""
    groups: Any
    counts: Any
    starts: Any
    first_blocks: Any
    by_expert: Any
    """As `blocks`, in the experts' order."""


@dataclass(frozen=True)
class Route:
    """It takes the tables, and reads every rank's choices in the workspace."""

    order: TileOrder
    block: int

    @staticmethod
    def of(order: TileOrder) -> "Route":
        """With only the decisions that it depends on, so that plans share it."""
        plan = order.plan
        return Route(
            replace(order, plan=OverlapPlan(plan.tile, plan.interleaved, False, False, 1, None, 1)), plan.block
        )

    @property
    def sizes(self) -> Tables:
        operation, groups = self.order.operation, self.order.operation.experts * (self.order.count + 2)
        count, choices = operation.blocks(self.block), operation.tokens * operation.top_k
        blocks, needed = count * TABLE_COLUMNS, self.order.count + 1
        return Tables(blocks, count * self.block, choices, needed, choices, groups, groups, operation.experts, blocks)

    def lower(self) -> Program:
        tables = Tables(*(flat(name, size, "int32") for name, size in self.sizes._asdict().items()))
        sizes, blocks = self.sizes, self.order.operation.blocks(self.block)
        launch = KernelBuilder(self.order.operation.layout, tables, ceil_div(sizes.rows, _THREADS), _THREADS)
        (sort := _Sort(self, tables, launch)).count()
        steps = (
            (sort.add_up, sizes.starts),
            (sort.cut, blocks),
            (sort.put_in_turn, blocks),
            (sort.place_rows, sizes.rows),
        )
        for step, items in steps:
            launch.next_launch(ceil_div(items, _THREADS), _THREADS)
            step()
        return launch.program("route tokens")


class _Sort:
    """Each step is a launch. An expert has a group for each place, after one for the tokens that a gather has."""

    def __init__(self, route: Route, tables: Tables, launch: KernelBuilder) -> None:
        self._order, self._operation, self._size, self._tables = route.order, route.order.operation, route.block, tables
        self._pitch, self._blocks, self._launch = route.order.count + 2, self._operation.blocks(route.block), launch

    def count(self) -> None:
        """Only this step reads the routing, which a peer that does not wait may change at any time."""
        order, operation, tables = self._order, self._operation, self._tables
        code, link, each_rank = self._launch.code, self._launch.link, operation.shard * operation.top_k
        with self._launch.each("choice", operation.tokens * operation.top_k) as choice:
            owner, tile = choice // each_rank, choice % each_rank // operation.top_k // order.plan.tile
            choices = array_at(code, link.row_address("routing", owner * (2 - operation.gathers)), "int32")
            expert, ranks = code.let("expert", choices[choice % each_rank]), operation.ranks
            hop = ((link.rank - owner if operation.gathers else owner - link.rank) + ranks - 1) % ranks
            # Our own tokens are there from a gather's start, and are the last of a scatter.
            own = -1 if operation.gathers else order.remote + tile
            place = code.choose(tirx.NE(owner, link.rank), order.place(hop, tile), own)
            with code.when(all_of(expert >= 0, expert < operation.experts)), link.within_gpu().writing() as (_, do):
                code.store(tables.groups, choice, group := code.let("group", expert * self._pitch + place + 1))
                code.store(tables.rows, choice, do.count(T.address_of(tables.counts[group])))
            with code.otherwise():
                code.store(tables.groups, choice, -1)

    def add_up(self) -> None:
        code, counts, pitch = self._launch.code, self._tables.counts, self._pitch
        with self._launch.each("group", self._operation.experts * pitch) as group:
            own = group % pitch
            before = code.sum_of(pitch, lambda i: cast("int32", i < own) * counts[group - own + i])
            code.store(self._tables.starts, group, before)

    def cut(self) -> None:
        tables, size, pitch, experts = self._tables, self._size, self._pitch, self._operation.experts

        def total(expert: Expr) -> Expr:
            return tables.starts[expert * pitch + pitch - 1]

        with self._launch.each("block", self._blocks) as block:
            code = self._launch.code
            found = code.registers("found", 3, "int32")  # the blocks so far, and this one's expert and first row there
            for i in range(3):
                code.store(found, i, 0)
            with code.loop("expert", experts) as expert:
                with code.when(equal(block, 0)):
                    code.store(tables.first_blocks, expert, found[0])
                with code.when(found[0] <= block):
                    code.store(found, 1, expert)
                    code.store(found, 2, (block - found[0]) * size)
                code.store(found, 0, found[0] + (total(expert) + (size - 1)) // size)
            filled = code.let("filled", tirx.max(0, tirx.min(size, total(found[1]) - found[2])))
            first, last = (
                code.sum_of(pitch, lambda i, row=row: tables.starts[found[1] * pitch + i] <= row) - 2  # type: ignore[misc]
                for row in (found[2], found[2] + filled - 1)
            )
            if self._operation.gathers:
                first, last = code.choose(filled > 0, tirx.max(first, 0), 0), code.choose(filled > 0, last, -1)
            sender = self._order.sender(self._launch.link.rank, tirx.max(0, tirx.min(last, self._order.count - 1)))
            for column, value in enumerate((filled, sender, first, last + 1 - first, found[1]), 1):
                code.store(tables.by_expert, block * TABLE_COLUMNS + column, value)

    def put_in_turn(self) -> None:
        tables, size = self._tables, self._size

        def at(block: Expr, column: int) -> Expr:
            return tables.by_expert[block * TABLE_COLUMNS + column]

        def key(block: Expr) -> Expr:
            """A gather can start on a block after its last tile, and a scatter needs it by its first."""
            return at(block, _FIRST_PLACE) + (at(block, _PLACES) if self._operation.gathers else 0)

        with self._launch.each("block", self._blocks) as block:
            code = self._launch.code
            own = code.let("own", key(block))
            turn = code.sum_of(self._blocks, lambda i: key(i) < own + cast("int32", i < block))
            code.store(tables.by_expert, block * TABLE_COLUMNS, turn * size)
            for column in range(TABLE_COLUMNS):
                code.store(tables.blocks, turn * TABLE_COLUMNS + column, at(block, column))
        with self._launch.each("place", self._order.count + 1) as place:
            code.store(tables.needed, place, code.sum_of(self._blocks, lambda i: at(i, _FIRST_PLACE) < place))

    def place_rows(self) -> None:
        tables, size, operation = self._tables, self._size, self._operation
        with self._launch.each("choice", operation.tokens * operation.top_k) as choice:
            code = self._launch.code
            with code.when((group := code.let("group", tables.groups[choice])) >= 0):
                within = code.let("within", tables.starts[group] + tables.rows[choice])
                block = tables.first_blocks[group // self._pitch] + within // size
                code.store(
                    tables.rows, choice, row := code.let("row", tables.by_expert[block * TABLE_COLUMNS] + within % size)
                )
                code.store(tables.sources, row, choice // operation.top_k if operation.gathers else choice)
                code.store(tables.counts, group, 0)  # for the next call
            with code.otherwise():
                code.store(tables.rows, choice, operation.rows)
