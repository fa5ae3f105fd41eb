"""A GPU's kernel for a run of work on vectors, and the sums that its CTAs share."""

import operator
from collections.abc import Sequence

from tvm import tirx
from tvm.script import tirx as T

from tvm_dsm.codegen.cta import Cta
from tvm_dsm.codegen.emit import equal, tiles_of, u32
from tvm_dsm.codegen.host import Host, Program
from tvm_dsm.ir.expressions import cast, dtype_of
from tvm_dsm.ir.loops import Buffer, Expr
from tvm_dsm.runtime.device import current_gpu

from ..codegen.dots import Evaluator, Lanes
from ..formats.plan import WARP
from ..notation import program as notation
from ..notation.operations import ON_GPU
from ..notation.parser import Access, Node
from ..notation.vector_runs import VectorRun
from .reductions import across_warp

_THREADS = 1024


def lower_vector_run_for_gpu(program: notation.Program, run: VectorRun) -> Program:
    host, dtype = Host([program.param(name) for name in run.arrays]), program.sum_dtype
    arrays, count = dict(zip(run.arrays, host.arrays, strict=True)), host.elements((run.extent or 1,))
    ctas = cast("int32", tirx.max(1, tirx.min(tiles_of(cast("int64", count), _THREADS), current_gpu().sms)))
    with host.launch("vectors" if run.updates else "scalars", {"all": ctas}, {}, _THREADS) as cta:
        cta.wait_for_previous_launch()
        cta.release_next_launch()
        zero, number, known = cta.zero_after_wait(), cta.in_grid["all"], dict[str, Expr]()

        def evaluated(node: Node, i: Expr) -> Lanes:
            def load(x: Access, _: Expr) -> Expr:
                return known[x.name] if x.name in known else arrays[x.name][(i if x.indices else 0) + zero]

            return Evaluator(cta, ON_GPU, dtype, load)(node)

        known |= {name: _total_of_parts(cta, arrays[name], zero) for name in run.totals}
        for each in run.scalars:
            value = cast(dtype_of(arrays[each.output.name]), evaluated(each.value, 0)(0))
            known[each.output.name] = cta.let("scalar", value)
        with cta.when(equal(number + cta.thread, 0)):
            for name in dict.fromkeys(each.output.name for each in run.scalars):
                cta.store(arrays[name], 0, known[name])
        sums, first = Sums(cta, [arrays[each.output.name] for each in run.sums]), number * _THREADS + cta.thread
        steps = cast("int32", tiles_of(cast("int64", count) - first, ctas * _THREADS)) if run.updates else 0
        with cta.loop_of(tirx.ForKind.SERIAL, "step", steps) as step:
            i = cta.let("i", first + step * ctas * _THREADS)
            for each in run.updates:
                values = evaluated(each.value, i)
                if each.output.indices:
                    cta.store(arrays[each.output.name], i + zero, values(0))
                else:
                    sums.add(run.sums.index(each), values)
        sums.store(_THREADS, number, ctas)
    return host.program()


class Sums:
    """Each array gets the number of CTAs, as an integer in its first place, and then a part from each."""

    def __init__(self, cta: Cta, arrays: Sequence[Buffer]) -> None:
        self._cta, self._arrays = cta, arrays
        self._own = [cta.registers("sum", 1, dtype_of(each)) for each in arrays]
        self._memory = [cta.allocate(8 * WARP, 8) for _ in arrays]
        for each in self._own:
            cta.store(each, 0, 0)

    def add(self, index: int, terms: Lanes, lanes: int = 1) -> None:
        self._cta.store(self._own[index], 0, self._own[index][0] + terms(0))

    def store(self, threads: int, number: Expr, ctas: Expr) -> None:
        """Every thread of the CTA calls it."""
        cta = self._cta
        for array, own, memory in zip(self._arrays, self._own, self._memory, strict=True):
            _across_cta(cta, own, memory, threads)
            with cta.when(equal(cta.thread, 0)):
                cta.store(array, 1 + number, own[0])
                with cta.when(equal(number, 0)):
                    cta.ptx("st.global.s32", T.address_of(array[0]), cast("int32", ctas))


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
