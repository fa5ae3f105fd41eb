"""Sequence-parallel attention: the gathered keys and values are a cache in pages, listed as they arrive."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import tvm
from tvm import te, tirx

from ..codegen.cta import Cta
from ..codegen.emit import new_buffer, tiles_of
from ..codegen.host import Host, Program, params_of
from ..dense.footprint import fused_footprint
from ..dense.kernels.fused import Softmax, fused_kernel
from ..dense.kernels.output import Output
from ..dense.plan import FusedPlan
from ..dense.sizes import ChainSize, gemm_size
from ..ir.expressions import cast
from ..ir.loops import Buffer, Expr
from ..ir.masks import band_of
from ..ir.operands import Matrix, Pages
from ..ir.stages import Contraction, Coordinates, Store
from .layout import Field, WorkspaceLayout
from .link import Link, Team
from .plan import Operation, TileOrder
from .primitives import consumer_tile_wait


@dataclass(frozen=True)
class Attending(Operation):
    """A gathered row is a key beside its value, and a shard has them head by head. A tile is a page.

    Under a causal mask a rank has an early chunk of the sequence and a late one, so that all have equal work.
    """

    heads: int = 1
    kv_heads: int = 1
    causal: bool = True
    scale: float = 1.0
    fills_gpu = True

    @property
    def chunks(self) -> int:
        return 1 + self.causal

    @property
    def page(self) -> int:
        """The tokens of a chunk."""
        return self.shard // (self.kv_heads * self.chunks)

    @property
    def keys(self) -> int:
        return self.tokens // self.kv_heads

    @cached_property
    def layout(self) -> WorkspaceLayout:
        return replace(super().layout, channels=self.tokens // self.page + 1)

    def chunk_number(self, rank: int, chunk: int) -> int:
        """Its place in the sequence."""
        return 2 * self.ranks - 1 - rank if chunk else rank

    def pages_seen(self, rank: int, head: int, chunk: int) -> list[int]:
        """By this rank's queries: its own, then as they arrive, and last the one that a mask cuts."""
        owners = [(rank - hop) % self.ranks for hop in range(self.ranks)]
        seen = [(owner, each) for each in range(self.chunks) for owner in owners]
        if self.causal:
            seen = [each for each in seen if self.chunk_number(*each) < self.chunk_number(rank, chunk)] + [
                (rank, chunk)
            ]
        kv_head = head // (self.heads // self.kv_heads)
        return [(owner * self.kv_heads + kv_head) * self.chunks + each for owner, each in seen]

    @cached_property
    def arrays(self) -> list[Buffer]:
        """The queries, the gathered rows, each chunk's pages, the keys before its own, and the output."""
        queries, batch = self.heads * self.chunks * self.page * self.out_width, self.heads * self.chunks
        sizes = {"Q": queries, "KV": self.tokens * self.width, "Pages": batch * self.keys // self.page}
        sizes |= {"Before": batch, "Y": queries}
        return [new_buffer(x, [n], "int32" if x in ("Pages", "Before") else self.dtype) for x, n in sizes.items()]

    @cached_property
    def stages(self) -> tuple[Contraction, Contraction]:
        """The two products of each chunk of each head. Their scores may be more than any array could hold."""
        (q, kv, table, before, y), width, page, keys = self.arrays, self.out_width, self.page, self.keys
        at, batch = Coordinates(*(tvm.ir.Var(name, "int32") for name in Coordinates._fields)), self.heads * self.chunks
        piece, dot, mix = tvm.ir.Var("piece", "int32"), tvm.ir.Var("dot", "float32"), tvm.ir.Var("mix", "float32")
        pages = Pages(
            table[at.batch * (keys // page) + piece], at.batch, piece, page, page * self.width, self.tokens // page
        )
        k = Matrix(kv, keys, width, self.width, batch=((batch, 0),) * (batch > 1), pages=pages)
        v = replace(k, rows=width, cols=keys, row_stride=1, col_stride=self.width, offset=width)
        queries = Matrix(q, page, width, width, batch=((batch, page * width),) * (batch > 1))
        weights = Matrix(new_buffer("weights", [1], self.dtype), page, keys, keys)
        scores, result = (
            Store(weights, self._score(dot, at.row, at.col, before[at.batch])),
            Store(replace(queries, buffer=y), cast(self.dtype, mix)),
        )
        return (
            Contraction((), at, page, (scores,), page, batch, queries, (k,), (dot,), ()),
            Contraction((), at, page, (result,), page, batch, weights, (v,), (mix,), ()),
        )

    @cached_property
    def chain_size(self) -> ChainSize:
        dots, mix = (replace(gemm_size(each, input_is_ours=True), seen=1 / self.chunks) for each in self.stages)
        return dots, replace(mix, softmax=True)

    def one_chunk(self) -> tvm.IRModule:
        """What a CPU runs for a chunk of a head. It takes that one's share of `arrays`, and all gathered rows."""
        width, page, keys = self.out_width, self.page, self.keys
        q, kv = te.placeholder((page, width), self.dtype), te.placeholder((self.tokens, self.width), self.dtype)
        table, before = te.placeholder((keys // page,), "int32"), te.placeholder((1,), "int32")
        seen = te.compute((keys, self.width), lambda j, c: kv[table[j // page] * page + j % page, c].astype("float32"))
        d, t = te.reduce_axis((0, width), "d"), te.reduce_axis((0, keys), "t")
        dots = te.compute((page, keys), lambda i, j: te.sum(q[i, d].astype("float32") * seen[j, d], d))
        scores = te.compute(dots.shape, lambda i, j: self._score(dots[i, j], i, j, before[0]))
        peak = te.compute((page,), lambda i: te.max(scores[i, t], t))
        weights = te.compute(dots.shape, lambda i, j: te.exp(scores[i, j] - peak[i]))
        total = te.compute((page,), lambda i: te.sum(weights[i, t], t))
        mix = te.compute(q.shape, lambda i, c: te.sum(weights[i, t] * seen[t, width + c], t))
        y = te.compute(q.shape, lambda i, c: (mix[i, c] / total[i]).astype(self.dtype))
        return tvm.IRModule({"main": te.create_prim_func([q, kv, table, before, y])})

    def _score(self, dot: Expr, row: Expr, col: Expr, before: Expr) -> Expr:
        score = dot * tirx.const(self.scale, "float32")
        return tirx.Select(col <= row + before, score, tirx.const(-math.inf, "float32")) if self.causal else score


@dataclass(frozen=True)
class OverlappedAttention:
    """The usual kernel, whose producers wait for each page. It takes `Attending.arrays`, and the ranks' table."""

    order: TileOrder

    def lower(self) -> Program:
        operation, plan = self.order.operation, self.order.plan.gemm
        assert isinstance(operation, Attending) and isinstance(plan, FusedPlan)
        host, (scores, mix) = Host(params_of(operation.arrays, operation.arrays[-1:])), operation.stages
        host.bind(operation.arrays, host.arrays)
        table, pages = (
            host.scratch("ranks", int(Field.PEERS) + operation.ranks, "int64"),
            scores.weights[0].parts[0].pages,
        )

        def await_pages(cta: Cta, first_key: Expr) -> None:
            """Those that start in this tile of keys."""
            assert pages and isinstance(operation, Attending) and isinstance(plan, FusedPlan)
            order, link = self.order, Link(operation.layout, table, Team(), cta)
            first = cta.let("first_page", tiles_of(first_key, operation.page))
            end = tirx.min(tiles_of(first_key + plan.hidden, operation.page), operation.keys // operation.page)
            with cta.loop_of(tirx.ForKind.SERIAL, "page", end - first) as i:
                entry = pages.page_of(cta.in_grid.get("batch", 0), (first + i) * operation.page)
                tile = cta.let("tile", host.element(entry, cta.zero_after_wait()))
                hop = cta.let("hop", (link.rank - 1 - order.shards.rank(tile)) % operation.ranks)
                with cta.when(hop < operation.ranks - 1):
                    consumer_tile_wait(link, order.arrived(link.rank), order.place(hop, tile % order.per_shard))
                    cta.ptx("fence.proxy.async.global")  # TMA is not ordered by the wait alone

        assert isinstance(scores.x, Matrix)
        parts = Output(host, mix, plan), plan, fused_footprint(operation.chain_size, plan), "overlapped_attention"
        softmax = Softmax(band_of(scores), -math.inf, -math.inf, await_pages)
        fused_kernel(host, (scores, mix), scores.x, (scores.weights, mix.weights), *parts, softmax)
        return host.program(starts_early=False)
