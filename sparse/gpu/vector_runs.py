"""The kernel of a run of work on vectors, and the sums that it shares with an SpMV."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tvm import tirx
from tvm.script import tirx as T

from tvm_dsm.codegen.cta import Cta
from tvm_dsm.codegen.emit import Code, equal, tiles_of, u32
from tvm_dsm.codegen.host import Host, Program
from tvm_dsm.ir.expressions import cast, dtype_of
from tvm_dsm.ir.loops import Buffer, Expr
from tvm_dsm.runtime.device import current_gpu

from ..codegen.function import At, Function
from ..formats.plan import WARP
from ..notation import program as notation
from ..notation.operations import ON_GPU, literal
from ..notation.parser import Access, Apply, Node, Number
from ..notation.vector_runs import VectorRun
from .reductions import across_warp

_THREADS = 1024


def lower_vector_run(program: notation.Program, run: VectorRun) -> Program:
    host, dtype = (
        Host([program.param(name) for name in run.arrays]),
        "float64" if program.dtype == "float64" else "float32",
    )
    arrays, count = dict(zip(run.arrays, host.arrays, strict=True)), host.elements((run.extent or 1,))
    ctas = cast("int32", tirx.max(1, tirx.min(tiles_of(cast("int64", count), _THREADS), current_gpu().sms)))
    with host.launch("vectors" if run.updates else "scalars", {"all": ctas}, {}, _THREADS) as cta:
        cta.wait_for_previous_launch()
        cta.release_next_launch()
        zero, number, known = cta.zero_after_wait(), cta.in_grid["all"], dict[str, Expr]()

        def load(i: Expr) -> Callable[[Access], Expr]:
            return lambda x: known[x.name] if x.name in known else arrays[x.name][(i if x.indices else 0) + zero]

        known |= {name: _total_of_parts(cta, arrays[name], zero) for name in run.totals}
        for each in run.scalars:
            value = cast(dtype_of(arrays[each.output.name]), evaluated(cta, each.value, load(0), dtype))
            known[each.output.name] = cta.let("scalar", value)
        with cta.when(equal(number + cta.thread, 0)):
            for name in dict.fromkeys(each.output.name for each in run.scalars):
                cta.store(arrays[name], 0, known[name])
        sums, first = Sums(cta, [arrays[each.output.name] for each in run.sums]), number * _THREADS + cta.thread
        steps = cast("int32", tiles_of(cast("int64", count) - first, ctas * _THREADS)) if run.updates else 0
        with cta.loop_of(tirx.ForKind.SERIAL, "step", steps) as step:
            i = cta.let("i", first + step * ctas * _THREADS)
            for each in run.updates:
                value = evaluated(cta, each.value, load(i), dtype)
                if each.output.indices:
                    cta.store(arrays[each.output.name], i + zero, value)
                else:
                    sums.add(run.sums.index(each), value)
        sums.store(_THREADS, number, ctas)
    return host.program()


def evaluated(code: Code, node: Node, load: Callable[[Access], Expr], dtype: str) -> Expr:
    """Each step is held in a register, where TVM cannot simplify `x - x` to 0, which is wrong for a NaN."""
    if isinstance(node, Number):
        return literal(node.value, dtype)
    held = code.registers("value", 1, dtype)
    if isinstance(node, Apply):
        code.store(held, 0, ON_GPU[node.op](*(evaluated(code, each, load, dtype) for each in node.args)))
    else:
        assert isinstance(node, Access)
        code.store(held, 0, load(node))
    return held[0]


class Sums:
    """Each array gets the number of CTAs, as an integer in its first place, and then a part from each."""

    def __init__(self, cta: Cta, arrays: Sequence[Buffer]) -> None:
        self._cta, self._arrays = cta, arrays
        self._own = [cta.registers("sum", 1, dtype_of(each)) for each in arrays]
        self._memory = [cta.allocate(8 * WARP, 8) for _ in arrays]
        for each in self._own:
            cta.store(each, 0, 0)

    def add(self, index: int, term: Expr) -> None:
        self._cta.store(self._own[index], 0, self._own[index][0] + term)

    def store(self, threads: int, number: Expr, ctas: Expr) -> None:
        """Every thread of the CTA calls it."""
        cta = self._cta
        for array, own, memory in zip(self._arrays, self._own, self._memory, strict=True):
            _across_cta(cta, own, memory, threads)
            with cta.when(equal(cta.thread, 0)):
                cta.store(array, 1 + number, own[0])
                with cta.when(equal(number, 0)):
                    cta.ptx("st.global.s32", T.address_of(array[0]), cast("int32", ctas))


@dataclass(frozen=True, eq=False)
class Dots:
    """A run of nothing but sums over the rows of the SpMV before it, whose threads add their own rows' terms."""

    program: notation.Program
    run: VectorRun
    output: str

    @property
    def arrays(self) -> tuple[str, ...]:
        """Those that follow the product's own."""
        return tuple(name for name in self.run.arrays if name != self.output)

    def attach(self, function: Function, cta: Cta) -> Sums:
        product = function.product
        arrays = {name: function.declare_more(self.program.param(name)) for name in self.arrays}
        arrays[self.output] = function.arrays[product.output.name]
        sums = Sums(cta, [arrays[each.output.name] for each in self.run.sums])

        def add(at: At) -> None:
            def load(x: Access) -> Expr:
                return arrays[x.name][function.offset(product.output.indices if x.indices else (), at)]

            for i, each in enumerate(self.run.sums):
                sums.add(i, evaluated(cta, each.value, load, product.sum_dtype))

        function.after_store = add
        return sums


def _total_of_parts(cta: Cta, parts: Buffer, zero: Expr) -> Expr:
    count, total = cta.registers("count", 1, "int32"), cta.registers("total", 1, dtype_of(parts))
    cta.ptx("ld.global.s32", count[0], T.address_of(parts[zero]))
    cta.store(total, 0, 0)
    steps = cta.let("steps", tiles_of(count[0] - cta.thread, 4 * _THREADS))
    with cta.loop_of(tirx.ForKind.SERIAL, "step", steps) as step:
        places = [(4 * step + i) * _THREADS + cta.thread for i in range(4)]
        loaded = [cta.let("part", parts[1 + tirx.min(each, count[0] - 1) + zero]) for each in places]
        for place, each in zip(places, loaded, strict=True):
            cta.store(total, 0, tirx.Select(place < count[0], total[0] + each, total[0]))
    _across_cta(cta, total, cta.allocate(8 * WARP, 8), _THREADS)
    return total[0]


def _across_cta(cta: Cta, total: Buffer, memory: Expr, threads: int) -> None:
    """Every thread ends with the same bits."""
    kind = dtype_of(total).replace("loat", "")
    across_warp(cta, total, operator.add, 1, WARP)
    with cta.when(equal(cta.lane, 0)):
        cta.ptx(f"st.shared.{kind}", u32(memory + 8 * cta.warp), total[0])
    cta.do(T.cuda.cta_sync())
    cta.ptx(f"ld.shared.{kind}", total[0], u32(memory + 8 * (cta.lane % (threads // WARP))))
    across_warp(cta, total, operator.add, 1, threads // WARP)
