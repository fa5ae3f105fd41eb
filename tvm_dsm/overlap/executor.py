"""One call of an operator under one plan: its kernels, in order and side by side."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..runtime.kernel import Kernel
from ..tuning import tune
from .dispatch import EXPERT, AwaitBlock, Dispatch, ShareRouting
from .kernels import Finish, KernelSpec, built
from .plan import Operation, TileOrder
from .products import OverlappedGemm
from .reduction import ReduceParts
from .routing import Router
from .transfers import Mover, Publish, Signal, Transfer
from .workspace import Workspace, rank_copy_data


def kernels_of(order: TileOrder) -> dict[str, KernelSpec]:
    operation, plan, layout = order.operation, order.plan, order.operation.layout
    gathers, mixes, on_gpu = operation.gathers, bool(operation.experts), operation.on_gpu
    wanted: dict[str, tuple[bool, KernelSpec]] = {
        "publish": (gathers and plan.pull, Publish(layout)),
        "move": (not plan.by_copy_engine, Mover(order)),
        "ready": (plan.by_copy_engine and (plan.pull or not gathers), Signal(order, "ready")),
        "moved": (plan.by_copy_engine, Signal(order, "moved")),
        "product": (on_gpu, OverlappedGemm(order)),
        "arrived": (not on_gpu and gathers, AwaitBlock(order) if mixes else Signal(order, "arrived")),
        "computed": (not on_gpu and not gathers, Signal(order, "computed")),
        "reduce": (not gathers, ReduceParts(order)),
        "share": (mixes, ShareRouting(layout)),
        "dispatch": (mixes, Dispatch(order)),
        "finish": (True, Finish(layout, operation.dtype)),
    }
    return {name: kernel for name, (is_needed, kernel) in wanted.items() if is_needed}


@functools.cache
def _on_cpu(operation: Operation) -> Kernel:
    return tune(operation.product("rows"), "llvm").build()


class Executor:
    def __init__(self, workspace: Workspace, order: TileOrder) -> None:
        self._workspace, self._order, self._operation = workspace, order, order.operation
        ranks, self._table = workspace.ranks, workspace.table
        self._kernels = {name: built(kernel, ranks.target) for name, kernel in kernels_of(order).items()}
        self._matrices = {region.name: workspace[region.name] for region in workspace.layout.regions}
        self._rank, self._mine = ranks.rank, slice(ranks.rank * order.operation.shard, None)
        self._product: Any = None if ranks.on_gpu else _on_cpu(order.operation)
        if order.operation.experts:
            self._router = Router(order, ranks.rank, ranks.device)
            self._results = self._matrices["sorted"].new_zeros(order.operation.rows + 1, order.operation.out_width)

    def __call__(self, x: torch.Tensor, *rest: torch.Tensor) -> None:
        """`rest` is a mixture's routing, the weights, and the output."""
        operation, (*weights, out) = self._operation, rest
        self._workspace.begin()
        if operation.gathers:
            self._matrices["gathered"][self._mine][: operation.shard].copy_(x)
            self._run("publish")
        if operation.experts:
            self._mix(weights[0], [each.flatten(0, 1) for each in weights[1:]], out)
        else:
            with self._workspace.beside([self.move]):
                self.multiply(x, weights, out)
                self._run("reduce", out.view(-1))
        self._run("finish", out.view(-1))

    def move(self) -> None:
        if not self._order.plan.by_copy_engine:
            self._run("move")
            return
        stages = [functools.partial(self._run, "ready")] * ("ready" in self._kernels)
        self._workspace.staged([*stages, self._copy, functools.partial(self._run, "moved")], self._order.runs)

    def multiply(self, x: torch.Tensor, weights: Sequence[torch.Tensor], out: torch.Tensor) -> None:
        order, gathers = self._order, self._operation.gathers
        x, y = (self._matrices["gathered"], out) if gathers else (x, self._matrices["partial"])
        if self._product is None:
            self._kernels["product"](x, *weights, y, self._table)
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

    def _mix(self, routing: torch.Tensor, weights: Sequence[torch.Tensor], out: torch.Tensor) -> None:
        choices, width = self._matrices["routing"][:, : routing.numel()], self._operation.out_width
        choices[self._rank].copy_(routing.view(-1))
        self._run("share")
        tables, x = self._router(choices.reshape(-1)), self._matrices["sorted"]
        with self._workspace.beside([self.move, lambda: self._run("dispatch", tables.blocks, tables.tokens)]):
            if self._product is None:
                self._kernels["product"](x, *weights, self._results[:-1], self._table, tables.blocks.view(-1))
            for block, entry in enumerate(tables.blocks.tolist() if self._product else ()):
                rows, first = slice(entry[0], entry[0] + entry[1]), entry[EXPERT] * width
                self._run("arrived", block)
                self._product(x[rows], *(each[first : first + width] for each in weights), self._results[rows])
        torch.index_select(self._results, 0, tables.rows, out=out.view(-1, width))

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
