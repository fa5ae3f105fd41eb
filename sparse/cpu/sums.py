"""The sums that a CPU kernel's threads share."""

from collections.abc import Sequence

from tvm import tirx

from tvm_dsm.codegen.emit import Code, equal
from tvm_dsm.ir.expressions import cast
from tvm_dsm.ir.loops import Buffer, Expr

from ..codegen.dots import Lanes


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
