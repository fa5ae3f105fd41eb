"""The function that runs: its arrays, its run-time numbers, and the expression's value inside it."""

import json
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from typing import Any

import tvm
from tvm import tirx

from tvm_dsm.codegen.emit import Code, new_buffer
from tvm_dsm.codegen.host import VECTOR_PIPELINE, Program
from tvm_dsm.ir.expressions import cast
from tvm_dsm.ir.loops import Buffer, Expr
from tvm_dsm.runtime.signature import Param, Signature

from ..formats.plan import SparsePlan
from ..notation.operations import IDENTITIES, ON_CPU, ON_GPU, literal
from ..notation.parser import Access, Apply, IndexReduction, Node, Number, accesses
from ..notation.product import ENTRIES, SparseProduct

At = Mapping[Any, Expr]
"""The value of each index. None is the position among the stored entries."""


@dataclass(frozen=True)
class Recipe:
    """How to make the hidden arguments, which come first: these numbers, the index array and the values."""

    plan: SparsePlan
    numbers: tuple[str, ...]

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @staticmethod
    def from_json(text: str) -> "Recipe":
        fields = json.loads(text)
        return Recipe(SparsePlan(**fields["plan"]), tuple(fields["numbers"]))


def extent_name(product: SparseProduct, index: str | None) -> str | int:
    """A sparse axis is a run-time number, so that one function serves every matrix."""
    if index is None:
        return ENTRIES
    if index in product.sparse.indices:
        return f"axis{product.sparse.indices.index(index)}"
    return product.varying.get(index, product.extents[index])


class Function:
    def __init__(
        self,
        product: SparseProduct,
        plan: SparsePlan,
        architecture: str | None,
        host: Code | None = None,
        held: str | None = None,
    ) -> None:
        """Products may share a `host`. The array that is `held` on chip is no parameter."""
        self.product, self.plan, self.architecture = product, plan, architecture
        self._alignment = 16 if architecture else product.itemsize
        self.operations = ON_GPU if architecture else ON_CPU
        self.host, self._held_name = host or Code(), held
        self.after_wait: Expr = 0
        """A zero in every dense offset, which keeps a GPU's loads behind its wait for the launch ahead."""
        self.copies: dict[Node, Callable[[At], Expr]] = {}
        """Operands that are being read from a copy."""
        self.after_store: Callable[[Callable[[Expr], At], int], None] = lambda place, lanes: None
        """More work on the elements of the output that a thread has stored, given each lane's place."""
        self._vector_loop: tuple[Expr, int, Code] | None = None
        """While one is open on a CPU: its variable, its width, and the code before it."""
        self._numbers: dict[str, Expr] = {}
        self._varying = {name: tvm.ir.Var(f"extent{i}", "int32") for i, name in enumerate(product.varying.values())}
        self.buffers: list[Buffer] = []
        self._params: list[Param] = []
        self.arrays: dict[str, Buffer] = {}
        for access in product.dense_operands:
            self._declare(access.name, product.axes(access), False)
        self._declare(product.output.name, product.output_axes(), True)
        self.index, self.values = (
            new_buffer(name, [tvm.ir.Var(f"{name}_size", "int32")], dtype)
            for name, dtype in (("index", "int32"), ("values", product.dtype))
        )

    def declare_more(self, param: Param) -> Buffer:
        """A further parameter, after the output. An axis of it that has a name is the output's."""
        shape = [self.extent(self.product.output.indices[0]) if isinstance(n, str) else n for n in param.shape or ()]
        self._params.append(param)
        return self._flat(shape, param.dtype)

    def number(self, name: str) -> Expr:
        if name not in self._numbers:
            self._numbers[name] = tvm.ir.Var("n_" + name.replace(".", "_"), "int32")
        return self._numbers[name]

    def extent(self, index: str | None) -> Expr:
        name = extent_name(self.product, index)
        return name if isinstance(name, int) else self._varying[name] if name in self._varying else self.number(name)

    @property
    def width(self) -> Expr:
        return self.extent(self.product.lane_index) if self.product.lane_index else 1

    @property
    def batches(self) -> Expr:
        return math.prod(map(self.extent, self.product.batch_indices))

    def offset(self, indices: tuple[str | None, ...], at: At) -> Expr:
        flat = cast("int64", 0)
        for index in indices:
            flat = flat * cast("int64", self.extent(index)) + cast("int64", at[index])
        return flat + cast("int64", self.after_wait) * 8

    def hold(self, strip: Buffer, first: Expr, pitch: int) -> None:
        """From here on, the held array's columns from `first` are in `strip`."""
        self.arrays[self._held_name or ""], self._strip = strip, (first, pitch)

    def offset_in(self, array: Access, at: At) -> Expr:
        if array.name == self._held_name:
            (row, col), (first, pitch) = array.indices, self._strip
            return cast("int64", at[row] * pitch + (at[col] - first))
        return self.offset(array.indices if array == self.product.output else self.product.axes(array), at)

    def element(self, operand: Access, at: At) -> Expr:
        return self.arrays[operand.name][self.offset_in(operand, at)]

    def unflatten(self, flat: Expr, indices: tuple[str, ...]) -> dict[Any, Expr]:
        at: dict[Any, Expr] = {}
        for index in reversed(indices[1:]):
            at[index], flat = flat % self.extent(index), flat // self.extent(index)
        return at | {index: flat for index in indices[:1]}

    def constant(self, value: float) -> Expr:
        return tirx.const(value, self.product.sum_dtype)

    def value(self, code: Code, node: Node, at: At, known: Mapping[Node, Expr]) -> Expr:
        """An inner reduction becomes a loop at the end of `code`."""
        if node in known:
            return cast(self.product.sum_dtype, known[node])
        if isinstance(node, Number):
            return literal(node.value, self.product.sum_dtype)
        if node in self.copies:
            return cast(self.product.sum_dtype, self.copies[node](at))
        if isinstance(node, Access):
            return cast(self.product.sum_dtype, self.element(node, at))
        if isinstance(node, Apply) and node.op == "on":
            return self.value(code, node.args[1], at, known)
        if isinstance(node, Apply):
            args = [self.value(code, arg, at, known) for arg in node.args]
            return self.operations[node.op](*(arg if node.op in ("+", "*") else self._held(code, arg) for arg in args))
        total = code.registers("inner", 1, self.product.sum_dtype)
        code.store(total, 0, self.constant(IDENTITIES[node.op]))
        with ExitStack() as loops:
            inner: At = {
                i: loops.enter_context(code.loop_of(tirx.ForKind.SERIAL, "i", self.extent(i))) for i in node.indices
            }
            code.store(
                total, 0, self.operations[node.op](total[0], self.value(code, node.body, {**at, **inner}, known))
            )
        return total[0]

    def output(self, code: Code, at: At, known: Mapping[Node, Expr]) -> Expr:
        value = self.value(code, self.product.value, at, known)
        if (self.architecture, self.product.dtype_of(self.product.output.name)) != ("sm_75", "bfloat16"):
            return value
        # There TVM rounds by adding to the bits, which carries out of the GPU's own NaN and leaves a zero.
        return tirx.Select(tirx.isnan(value := self._held(code, value)), literal(math.nan, "float32"), value)

    def load_vectors(
        self, code: Code, node: Node, at: At, width: int, skip: Node | None = None, along: str | None = None
    ) -> dict[Node, Buffer]:
        """On a GPU, loads each operand of `node` that can be with one instruction. A CPU needs no such help."""
        staged: dict[Node, Buffer] = {}
        for access in _accesses_outside(node, skip) if self.architecture and width > 1 else ():
            is_loaded = access != self.product.sparse and access.name not in self.product.wide
            if is_loaded and self.product.along_lanes(self.product.axes(access), along) and access not in staged:
                staged[access] = code.registers("vector", width, self.product.dtype)
                first = self.offset_in(access, at)
                with code.loop_of(tirx.ForKind.VECTORIZED, "v", width) as v:
                    code.store(staged[access], v, self.arrays[access.name][first + cast("int64", v)])
        return staged

    def store_entry(self, code: Code, at: At, known: Mapping[Node, Expr]) -> None:
        """Works out and stores the output of one entry, where each has its own."""
        product, value = self.product, self.output(code, at, known)
        code.store(self.arrays[product.output.name], self.offset(product.output_axes(), at), value)

    def store_vector(self, code: Code, vector: Buffer, offset: Expr) -> None:
        """To the output, with one instruction."""
        with code.loop_of(tirx.ForKind.VECTORIZED, "v", int(vector.shape[0])) as v:
            code.store(self.arrays[self.product.output.name], offset + cast("int64", v), vector[v])

    @contextmanager
    def each_lane(self, code: Code, width: int, name: str = "v") -> Iterator[Expr]:
        if self.architecture or width == 1:
            with code.loop(name, width, unroll=True) as v:
                yield v
            return
        before = Code()
        with code.scope() as loop, before.scope() as registers, code.loop_of(tirx.ForKind.VECTORIZED, name, width) as v:
            self._vector_loop = v, width, before
            yield v
        self._vector_loop = None
        for statement in (*registers, *loop):
            code.add(statement)

    def shifted(self, at: At, lanes: Expr) -> At:
        index = self.product.lane_index
        return {**at, index: at[index] + lanes} if index else at

    @property
    def hidden(self) -> list[Any]:
        """The numbers go first, so that TVM checks each array's shape against them."""
        return [*self._numbers.values(), self.index, self.values]

    def program(self, attrs: Mapping[str, object]) -> Program:
        func = tirx.PrimFunc([*self.hidden, *self.buffers], self.host.body()).with_attr(
            {"global_symbol": "main", **attrs}
        )
        recipe = Recipe(self.plan, tuple(self._numbers)).to_json()
        signature = Signature(tuple(self._params), (), self.architecture, self._alignment, recipe)
        return Program(func, VECTOR_PIPELINE, signature, f"{self.product.kind} {self.plan.format}")

    def _held(self, code: Code, value: Expr) -> Expr:
        """In a register. It is then worked out once, and TVM cannot simplify `x - x` to 0, which is wrong for a NaN."""
        lane, width, outside = self._vector_loop or (0, 1, code)
        register = outside.registers("operand", width, self.product.sum_dtype)
        code.store(register, lane, value)
        return register[lane]

    def _declare(self, name: str, indices: tuple[str | None, ...], is_output: bool) -> None:
        if name == self._held_name:
            return
        self.arrays[name] = self._flat([self.extent(index) for index in indices], dtype := self.product.dtype_of(name))
        extents = tuple(extent_name(self.product, index) for index in indices)
        self._params.append(Param(name, extents, dtype, "output" if is_output else "input"))

    def _flat(self, shape: list[Expr], dtype: str) -> Buffer:
        label = f"array{len(self.buffers)}"
        size = math.prod((cast("int64", extent) for extent in shape), start=cast("int64", 1))
        self.buffers.append(new_buffer(label, shape, dtype, data_alignment=self._alignment))
        flat = new_buffer(f"{label}_flat", [size], dtype, data_alignment=self._alignment)
        self.host.add(tirx.DeclBuffer(flat, data=self.buffers[-1].data))
        return flat


def _accesses_outside(node: Node, skip: Node | None) -> list[Access]:
    inside = [id(access) for access in accesses(skip)] if isinstance(skip, IndexReduction) else []
    return [access for access in accesses(node) if id(access) not in inside]
