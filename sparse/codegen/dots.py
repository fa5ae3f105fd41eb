"""Work on vectors, as either device evaluates it, and the sums that join the SpMV before them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

from tvm import tirx

from tvm_dsm.codegen.emit import Code
from tvm_dsm.ir.loops import Buffer, Expr

from ..notation.operations import literal
from ..notation.parser import Access, Apply, Node, Number
from ..notation.program import Program
from ..notation.vector_runs import VectorRun
from .function import At, Function

Lanes = Callable[[Expr], Expr]
"""The value in each lane of a CPU's vector. A GPU's thread has lane 0 alone."""


@dataclass(frozen=True)
class Evaluator:
    code: Code
    operations: Mapping[str, Callable[..., Expr]]
    dtype: str
    load: Callable[[Access, Expr], Expr]
    """An operand's value in a lane."""
    lanes: int = 1

    def __call__(self, node: Node) -> Lanes:
        """Each step is held in a register, where TVM cannot simplify `x - x` to 0, which is wrong for a NaN."""
        if isinstance(node, Number):
            return lambda _: literal(node.value, self.dtype)
        held = self.code.registers("value", self.lanes, self.dtype)
        args = list(map(self, node.args)) if isinstance(node, Apply) else []
        with self.code.loop_of(tirx.ForKind.VECTORIZED, "v", self.lanes) as v:
            if isinstance(node, Apply):
                self.code.store(held, v, self.operations[node.op](*(each(v) for each in args)))
            else:
                assert isinstance(node, Access)
                self.code.store(held, v, self.load(node, v))
        return held.__getitem__


class Adder(Protocol):
    def add(self, index: int, terms: Lanes, lanes: int) -> None: ...


_Adder = TypeVar("_Adder", bound=Adder)


@dataclass(frozen=True, eq=False)
class Dots:
    """A run of nothing but sums over the rows of the SpMV before it, whose threads add their own rows' terms."""

    program: Program
    run: VectorRun
    output: str

    @property
    def arrays(self) -> tuple[str, ...]:
        """Those that follow the product's own."""
        return tuple(name for name in self.run.arrays if name != self.output)

    def attach(self, function: Function, code: Code, new_sums: Callable[[Sequence[Buffer]], _Adder]) -> _Adder:
        """`new_sums` takes the arrays for the parts."""
        product = function.product
        arrays = {name: function.declare_more(self.program.param(name)) for name in self.arrays}
        arrays[self.output] = function.arrays[product.output.name]
        sums = new_sums([arrays[each.output.name] for each in self.run.sums])

        def add(place: Callable[[Expr], At], lanes: int) -> None:
            def load(x: Access, lane: Expr) -> Expr:
                return arrays[x.name][function.offset(product.output.indices if x.indices else (), place(lane))]

            evaluated = Evaluator(code, function.operations, product.sum_dtype, load, lanes)
            for i, each in enumerate(self.run.sums):
                sums.add(i, evaluated(each.value), lanes)

        function.after_store = add
        return sums
