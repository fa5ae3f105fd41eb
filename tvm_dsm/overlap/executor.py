"""One call of an operator under one plan: its kernels, in order and side by side."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from ..runtime.kernel import Kernel
from ..tuning import tune
from .attending import Attending, OverlappedAttention
from .dispatch import BlockSignal, Combine, Dispatch, blocks_ahead
from .exchange import Exchange
from .kernels import Finish, KernelSpec, built
from .plan import Operation, TileOrder
from .products import OverlappedGemm
from .reduction import ReduceParts
from .relay import Relay
from .routing import EXPERT, TABLE_COLUMNS, Route, Tables
from .transfers import AwaitMovers, Mover, Publish, Signal, Transfer
from .workspace import Workspace, rank_copy_data


def kernels_of(order: TileOrder) -> dict[str, KernelSpec]:
    operation, plan, layout = order.operation, order.plan, order.operation.layout
    gathers, mixes, on_gpu = operation.gathers, bool(operation.experts), operation.on_gpu
    host_waits = (plan.by_copy_engine or layout.spans_hosts) and (plan.pull or not gathers)
    wanted: dict[str, tuple[bool, KernelSpec]] = {
        "publish": (gathers and plan.pull, Publish(layout)),
        "move": (not plan.by_copy_engine, Mover(order)),
        "started": (on_gpu and operation.fills_gpu, AwaitMovers(order)),
        "ready": (host_waits, Signal(order, "ready")),
        "moved": (plan.by_copy_engine, Signal(order, "moved")),
        "lead": (bool(plan.lead), OverlappedGemm(order, leads=True)),
        "product": (on_gpu, (OverlappedAttention if isinstance(operation, Attending) else OverlappedGemm)(order)),
        "arrived": (not on_gpu and gathers, BlockSignal(order) if mixes else Signal(order, "arrived")),
        "computed": (not on_gpu and not gathers, BlockSignal(order) if mixes else Signal(order, "computed")),
        "reduce": (not gathers, ReduceParts(order)),
        "route": (mixes, Route.of(order)),
        "dispatch": (mixes and (gathers or on_gpu), Dispatch(order)),
        "combine": (mixes and not gathers, Combine(order, False)),
        "combine own": (mixes and not gathers, Combine(order, True)),
        "finish": (True, Finish(layout, operation.dtype)),
    }
    return {name: kernel for name, (is_needed, kernel) in wanted.items() if is_needed}


def executor_of(workspace: Workspace, order: TileOrder) -> "Executor":
    kind = _Attention if isinstance(order.operation, Attending) else _Mixture if order.operation.experts else _Product
    return kind(workspace, order)


@functools.cache
def _on_cpu(operation: Operation) -> Kernel:
    return tune(
        operation.one_chunk() if isinstance(operation, Attending) else operation.product("rows"), "llvm"
    ).build()


class Executor:
    def __init__(self, workspace: Workspace, order: TileOrder) -> None:
        self._workspace, self._order, self._operation = workspace, order, order.operation
        ranks, self._table, self._relay = workspace.ranks, workspace.table, Relay.of_tiles(workspace, order)
        self._kernels = {name: built(kernel, ranks.target) for name, kernel in kernels_of(order).items()}
        self._matrices = {region.name: workspace[region.name] for region in workspace.layout.regions}
        self._rank, self._product = ranks.rank, None if ranks.on_gpu else _on_cpu(order.operation)
        self._near_runs = [run for run in order.runs if ranks.is_near(order.receiver(ranks.rank, run[0]))]

    def __call__(self, *arrays: torch.Tensor) -> None:
        """It takes the operator's parameters."""
        self._workspace.begin()
        self._call(*arrays)
        self._run("finish", arrays[-1].view(-1))

    def _call(self, *arrays: torch.Tensor) -> None:
        raise NotImplementedError

    @property
    def _shard(self) -> torch.Tensor:
        return self._matrices["gathered"].chunk(self._operation.ranks)[self._rank]

    @contextlib.contextmanager
    def _moving(self, *others: Callable[[], None]) -> Iterator[None]:
        """Beside the body the tiles move, and the other tasks run. Streams may share a queue, so producers go first."""
        self._run("publish")
        with self._relay.beside(lambda place: self._run("ready", place, 1)):
            with self._workspace.beside([self._move, *others] if self._operation.gathers else [*others, self._move]):
                yield

    def _move(self) -> None:
        if not self._order.plan.by_copy_engine:
            self._run("move")
            return
        stages = [functools.partial(self._run, "ready")] * ("ready" in self._kernels)
        self._workspace.staged([*stages, self._copy, functools.partial(self._run, "moved")], self._near_runs)

    def _copy(self, place: int, length: int) -> None:
        transfer, shards = Transfer(self._order, self._rank, place), self._order.shards
        (source, _), (target, _) = map(shards.rows, transfer.tiles)
        names, rows = transfer.names, sum(shards.rows(transfer.tiles[0] + length - 1)) - source
        rank_copy_data(
            self._workspace, (names[0], source, transfer.sender), (names[1], target, transfer.receiver), rows
        )

    def _run(self, name: str, *args: Any) -> None:
        """A kernel that the plan lacks is skipped."""
        kernel: Callable[..., Any] | None = self._kernels.get(name)
        if kernel:
            kernel(self._table, *args)


class _Product(Executor):
    def _call(self, *arrays: torch.Tensor) -> None:
        x, *weights, out = arrays
        if self._operation.gathers:
            self._shard.copy_(x)
        with self._moving():
            self._multiply(x, weights, out)
            self._run("reduce", out.view(-1))

    def _multiply(self, x: torch.Tensor, weights: Sequence[torch.Tensor], out: torch.Tensor) -> None:
        order, gathers = self._order, self._operation.gathers
        x, y = (self._matrices["gathered"], out) if gathers else (x, self._matrices["partial"])
        if self._product is None:
            for name in filter(self._kernels.__contains__, ("lead", "product")):
                self._kernels[name](x, *weights, y, self._table)
            return
        for turn in range(order.count):
            place = (turn + order.remote) % order.count if gathers else turn
            owner = order.sender(self._rank, place) if gathers else order.receiver(self._rank, place)
            first, count = order.shards.rows(order.tile(owner, place))
            if place < order.remote:
                self._run("arrived", place, 1)
            self._product(x[first : first + count], *weights, y[first : first + count])
            if place < order.remote:
                self._run("computed", place, 1)


class _Mixture(Executor):
    def __init__(self, workspace: Workspace, order: TileOrder) -> None:
        super().__init__(workspace, order)
        self._exchange, device = Exchange(workspace, "routing"), workspace.ranks.device
        self._tables = Tables(*(torch.zeros(n, dtype=torch.int32, device=device) for n in Route.of(order).sizes))
        if order.operation.gathers:  # with a last row of zeros, for the choices of no expert
            self._matrices["results"] = self._shard.new_zeros(order.operation.rows + 1, order.operation.out_width)

    def _call(self, *arrays: torch.Tensor) -> None:
        x, *rest, out = arrays
        shared, weights = rest[: len(self._exchange.mine)], rest[len(self._exchange.mine) :]
        for row, each in zip(self._exchange.mine, shared, strict=True):
            row[: each.numel()].copy_(each.view(torch.int32).view(-1))
        self._exchange()
        self._run("route", *(tables := self._tables))
        source = self._matrices["gathered"] if self._operation.gathers else x.flatten(0, 1)
        blocks = tables.blocks.view(-1, TABLE_COLUMNS)
        dispatch = functools.partial(self._run, "dispatch", blocks, tables.sources, source.data_ptr())
        if self._operation.gathers:
            self._shard.copy_(x)
            with self._moving(dispatch):
                self._multiply(blocks, weights)
            torch.index_select(self._matrices["results"], 0, tables.rows, out=out.flatten(0, 1))
            return
        ahead = blocks_ahead(self._order) * self._order.plan.block
        torch.index_select(source, 0, tables.sources[:ahead], out=self._matrices["sorted"][:ahead])
        with self._moving(lambda: self._run("combine", tables.rows, tables.needed)):
            with self._workspace.beside([dispatch], "dispatch"):
                self._multiply(blocks, weights)
            self._run("combine own", tables.rows, tables.needed)
            self._run("reduce", out.view(-1))

    def _multiply(self, blocks: torch.Tensor, stacks: Sequence[torch.Tensor]) -> None:
        x, y = self._matrices["sorted"], self._matrices["results"][: self._operation.rows]
        if self._product is None:
            self._kernels["product"](x, *(each.flatten(0, 1) for each in stacks), y, self._table, blocks.view(-1))
            return
        for block, entry in enumerate(blocks.tolist()):
            rows = slice(entry[0], entry[0] + entry[1])
            self._run("arrived", block)
            self._product(x[rows], *(each[entry[EXPERT]] for each in stacks), y[rows])
            self._run("computed", block)


class _Attention(Executor):
    _operation: Attending

    def __init__(self, workspace: Workspace, order: TileOrder) -> None:
        super().__init__(workspace, order)
        operation, device = self._operation, workspace.ranks.device
        chunks = [(head, chunk) for head in range(operation.heads) for chunk in range(operation.chunks)]
        self._seen = [operation.pages_seen(self._rank, *each) for each in chunks]
        # What a tile has of hidden pages must be there, so those are the queries' own.
        pages = [each + each[-1:] * (operation.keys // operation.page - len(each)) for each in self._seen]
        before = [(len(each) - 1) * operation.page for each in self._seen]
        self._pages, self._before = (torch.tensor(each, dtype=torch.int32, device=device) for each in (pages, before))

    def _call(self, *arrays: torch.Tensor) -> None:
        (q, *keys_and_values, out), order, gathered = arrays, self._order, self._matrices["gathered"]
        for half, each in zip(self._shard.chunk(2, 1), keys_and_values, strict=True):
            half.copy_(each.flatten(0, 1))
        with self._moving():
            if self._product is None:
                self._run("started")
                self._kernels["product"](
                    *(x.view(-1) for x in (q, gathered, self._pages, self._before, out)), self._table
                )
                return
            queries, results = (each.view(len(self._seen), -1, q.shape[-1]) for each in (q, out))
            for i, tiles in enumerate(self._seen):
                for owner, tile in (divmod(each, order.per_shard) for each in tiles):
                    if owner != self._rank:
                        self._run("arrived", order.place((self._rank - 1 - owner) % self._operation.ranks, tile), 1)
                self._product(queries[i], gathered, self._pages[i], self._before[i : i + 1], results[i])
