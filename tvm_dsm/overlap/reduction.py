"""The last kernel of a scatter: it adds up the parts of this rank's rows as they arrive."""

from dataclasses import dataclass

from tvm import tirx

from ..codegen.host import Program
from ..ir.expressions import cast, numpy_dtype
from .instructions import array_at
from .kernels import KernelBuilder, flat
from .layout import VECTOR
from .plan import TileOrder
from .primitives import consumer_tile_wait

_THREADS = 1024


@dataclass(frozen=True)
class ReduceParts:
    """In float32 and in a fixed order, so that every run gives the same bits."""

    order: TileOrder

    def lower(self) -> Program:
        order, operation = self.order, self.order.operation
        dtype, width = operation.dtype, VECTOR // numpy_dtype(operation.dtype).itemsize
        out = flat("out", operation.shard * operation.out_width, dtype)
        launch = KernelBuilder(operation.layout, [out], order.plan.gemm_ctas, _THREADS)
        code, link, me = launch.code, launch.link, launch.link.rank
        senders = [order.sender(me, order.place(hop, 0)) for hop in range(operation.ranks - 1)]
        places = [("partial", me), *(("inbox", sender) for sender in senders)]
        parts = [array_at(code, link.row_address(name, rank * operation.shard), dtype) for name, rank in places]
        with code.loop_of(tirx.ForKind.SERIAL, "tile", order.per_shard) as tile:
            with code.loop_of(tirx.ForKind.SERIAL, "hop", operation.ranks - 1) as hop:
                consumer_tile_wait(link, order.arrived(me), order.place(hop, tile))
            first, rows = order.shards.rows(tile)
            with launch.each("vector", rows * (operation.out_width // width)) as vector:
                start = (first * (operation.out_width // width) + vector) * width
                loaded = [code.registers("part", width, dtype) for _ in parts]
                for registers, part in zip(loaded, parts, strict=True):
                    with code.loop_of(tirx.ForKind.VECTORIZED, "v", width) as v:
                        code.store(registers, v, part[start + v])
                with code.loop("v", width, unroll=True) as v:
                    first_term, *terms = (cast("float32", registers[v]) for registers in loaded)
                    code.store(loaded[0], v, sum(terms, first_term))
                with code.loop_of(tirx.ForKind.VECTORIZED, "v", width) as v:
                    code.store(out, start + v, loaded[0][v])
        return launch.program("reduce parts")
