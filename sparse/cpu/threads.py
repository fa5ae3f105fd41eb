"""A CPU kernel's threads, and the sums that they share."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tvm import tirx
from tvm.script import tirx as T

from tvm_dsm.codegen.emit import Code, equal
from tvm_dsm.ir.expressions import cast
from tvm_dsm.ir.loops import Buffer, Expr

from ..codegen.dots import Lanes

_MASK_WORDS = 32  # of a cpu_set_t


@contextmanager
def on_each_thread(code: Code, threads: int) -> Iterator[Expr]:
    """Some Linux schedulers leave a spinning worker on its caller's core. A worker that finds itself there leaves;
    the caller's own affinity is never touched."""
    moves = threads > 1 and sys.platform == "linux"
    whereabouts = (("int32", "sched_getcpu"), ("int64", "pthread_self"))
    core, caller = (code.let("caller", tirx.call_extern(*each) if moves else 0) for each in whereabouts)
    with code.loop_of(tirx.ForKind.PARALLEL, "thread", threads) as thread:
        if moves:
            here, me = (code.let("worker", tirx.call_extern(*each)) for each in whereabouts)
            with code.when(tirx.all(tirx.EQ(here, core), tirx.NE(me, caller), core >= 0, core < 32 * _MASK_WORDS)):
                mask, size = code.registers("cores", _MASK_WORDS, "int32"), cast("int64", 4 * _MASK_WORDS)
                process, address = tirx.call_extern("int32", "getpid"), T.address_of(mask[0])
                with code.when(equal(tirx.call_extern("int32", "sched_getaffinity", process, size, address), 0)):
                    code.store(mask, core // 32, mask[core // 32] & ~(1 << core % 32))
                    code.do(tirx.call_extern("int32", "sched_setaffinity", 0, size, address))
        yield thread


class Sums:
    """Each array gets the number of threads, and then a part from each. A lane may add millions, and so has 64 bits."""

    def __init__(self, code: Code, arrays: Sequence[Buffer], lanes: int) -> None:
        """Single terms have a sum of their own, or LLVM would take the vector apart."""
        self._code, self._arrays = code, arrays
        self._own = [{n: code.registers("sum", n, "float64") for n in sorted({1, lanes})} for _ in arrays]
        for n, each in (pair for own in self._own for pair in own.items()):
            with code.loop_of(tirx.ForKind.VECTORIZED, "v", n) as v:
                code.store(each, v, 0)

    def add(self, index: int, terms: Lanes, lanes: int) -> None:
        own = self._own[index][lanes]
        with self._code.loop_of(tirx.ForKind.VECTORIZED, "v", lanes) as v:
            self._code.store(own, v, own[v] + cast("float64", terms(v)))

    def store(self, thread: Expr, threads: int) -> None:
        for array, own in zip(self._arrays, self._own, strict=True):
            first, *others = (each[v] for n, each in own.items() for v in range(n))
            self._code.store(array, 1 + thread, sum(others, first))
            with self._code.when(equal(thread, 0)):
                self._code.store(array, 0, threads)


def total_of_parts(code: Code, parts: Buffer) -> Expr:
    code.store(total := code.registers("total", 1, "float64"), 0, 0)
    with code.loop_of(tirx.ForKind.SERIAL, "thread", cast("int32", parts[0])) as thread:
        code.store(total, 0, total[0] + cast("float64", parts[1 + thread]))
    return code.let("total", total[0])
