"""A run of work on vectors as one parallel loop of a CPU."""

from tvm import tirx

from tvm_dsm.codegen.emit import equal
from tvm_dsm.codegen.host import Host, Program
from tvm_dsm.ir.expressions import bytes_of, cast
from tvm_dsm.ir.loops import Expr

from ..codegen.dots import Evaluator
from ..notation import program as notation
from ..notation.operations import ON_CPU
from ..notation.parser import Access, accesses
from ..notation.vector_runs import VectorRun
from .sums import Sums, total_of_parts

_LANES = 8
_FOR_A_THREAD = 1024  # elements; fewer take less time than a thread's start


def lower_vector_run_for_cpu(program: notation.Program, run: VectorRun, cores: int) -> Program:
    host = Host([program.param(name) for name in run.arrays], bytes_of(program.dtype))
    code, arrays = host.code, dict(zip(run.arrays, host.arrays, strict=True))
    dtype = program.sum_dtype
    known = {name: total_of_parts(code, arrays[name]) for name in run.totals}

    def evaluator(first: Expr, lanes: int) -> Evaluator:
        def load(x: Access, lane: Expr) -> Expr:
            return known[x.name] if x.name in known else arrays[x.name][first + cast("int64", lane) if x.indices else 0]

        return Evaluator(code, ON_CPU, dtype, load, lanes)

    def update(first: Expr, lanes: int) -> None:
        for each in run.updates:
            values = evaluator(first, lanes)(each.value)
            if each.output.indices:
                with code.loop_of(tirx.ForKind.VECTORIZED, "v", lanes) as v:
                    code.store(arrays[each.output.name], first + cast("int64", v), values(v))
            else:
                sums.add(run.sums.index(each), values, lanes)

    for each in run.scalars:
        code.store(arrays[each.output.name], 0, evaluator(0, 1)(each.value)(0))
    scalars = dict.fromkeys(x for each in run.updates for x in accesses(each.value) if not x.indices)
    known |= {x.name: code.let("scalar", evaluator(0, 1)(x)(0)) for x in scalars}
    if run.extent is not None:
        size, count = program.sizes.get(run.extent, run.extent), cast("int64", host.elements((run.extent,)))  # type: ignore[arg-type]
        threads = cores if isinstance(size, str) else max(1, min(cores, size // _FOR_A_THREAD))
        with code.loop_of(tirx.ForKind.PARALLEL, "thread", threads) as thread:
            sums = Sums(code, [arrays[each.output.name] for each in run.sums], _LANES)
            start, end = (code.let("bound", count // _LANES * cast("int64", thread + i) // threads) for i in (0, 1))
            with code.loop_of(tirx.ForKind.SERIAL, "step", end - start) as step:
                update((start + cast("int64", step)) * _LANES, _LANES)
            with code.when(equal(thread, threads - 1)), code.loop_of(tirx.ForKind.SERIAL, "last", count % _LANES) as i:
                update(end * _LANES + cast("int64", i), 1)
            sums.store(thread, threads)
    return host.program_for_cpu()
