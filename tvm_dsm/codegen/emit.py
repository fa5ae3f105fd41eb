"""Writes TIRx statements from plain Python, so that the parts of a kernel can be ordinary objects."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import tvm
from tvm import tirx
from tvm.script import tirx as T

from ..ir.expressions import cast, dtype_of
from ..ir.loops import Buffer, Expr

# TIRx has no working way to say that a register has changed, which pins the code around it in place.
_TOUCH = '__forceinline__ __device__ void {name}({type}& x) {{ asm volatile("" : "+{letter}"(x) :: "memory"); }}\n'
_REGISTER_CLASSES = {"float32": ("float", "f"), "int32": ("int", "r"), "uint32": ("unsigned", "r")}


def u32(value: Expr | int) -> Expr:
    return cast("uint32", value)


def widened(value: Expr) -> Expr:
    """A bfloat16 as a float32, by its bits."""
    return tirx.reinterpret("float32", tirx.Cast("uint32", tirx.reinterpret("uint16", value)) << u32(16))


def tiles_of(count: Expr | int, tile: int) -> Expr | int:
    """How many tiles cover a count that is not negative."""
    return (count + tile - 1) // tile if isinstance(count, int) else tirx.truncdiv(count + (tile - 1), tile)


def new_buffer(name: str, shape: Sequence[Any], dtype: str, **options: Any) -> Buffer:
    return tirx.decl_buffer(tuple(shape), dtype, name, layout=None, **options)


class Code:
    """A body of statements that grows at its end."""

    def __init__(self) -> None:
        self._scopes: list[list[tirx.Stmt]] = [[]]

    def add(self, stmt: tirx.Stmt, *, at: int | None = None) -> None:
        """With `at`, it becomes that statement of the outermost scope."""
        if at is None:
            self._scopes[-1].append(stmt)
        else:
            self._scopes[0].insert(at, stmt)

    def do(self, call: Expr) -> None:
        self.add(tirx.Evaluate(call))

    def ptx(self, instruction: str, *operands: Any, pred: Expr = None) -> None:
        self.do(T.ptx[instruction](*operands, pred=pred))

    def store(self, buffer: Buffer, index: Expr | int, value: Expr | int) -> None:
        index = tirx.const(index) if isinstance(index, int) else index
        self.add(tirx.BufferStore(buffer, cast(dtype_of(buffer), value), [index]))

    def let(self, name: str, value: Expr | int) -> Expr:
        if isinstance(value, int):
            return value
        var = tvm.ir.Var(name, value.ty)
        self.add(tirx.Bind(var, value))
        return var

    def choose(self, condition: Expr, value: Expr, other: Expr | int) -> Expr:
        """Inside a Select, TVM drops the value's clamps that the condition implies, and may yet load outside of it."""
        return tirx.Select(condition, self.let("value", value), cast(dtype_of(value), other))

    def registers(self, name: str, count: int, dtype: str = "float32") -> Buffer:
        """A thread's own array. It stays in registers as long as only unrolled loops index it."""
        buffer = new_buffer(name, [count], dtype, scope="local")
        # Without this, TVM would take it from the heap on a CPU.
        self.add(tirx.AllocBuffer(buffer, annotations={"disable_lower_builtin": tirx.const(1)}))
        return buffer

    def sum_of(self, count: Expr | int, term: Callable[[Expr], Expr]) -> Expr:
        """Of so many integers or truth values, by one thread."""
        total = self.registers("total", 1, "int32")
        self.store(total, 0, 0)
        with self.loop_of(tirx.ForKind.SERIAL, "i", count) as i:
            self.store(total, 0, total[0] + cast("int32", term(cast("int32", i))))
        return total[0]

    def touch(self, register: Expr) -> None:
        """The compiler may move no use of this register across this point."""
        kind, letter = _REGISTER_CLASSES[dtype_of(register)]
        source = _TOUCH.format(name=f"touch_{kind}", type=kind, letter=letter)
        self.do(T.cuda.func_call(f"touch_{kind}", register, source_code=source))

    @contextmanager
    def when(self, condition: Expr | bool) -> Iterator[None]:
        with self.scope() as body:
            yield
        if not isinstance(condition, bool):
            self.add(tirx.IfThenElse(condition, sequence(body), None))
        elif condition:
            self._scopes[-1] += body

    @contextmanager
    def otherwise(self) -> Iterator[None]:
        """The other branch of the `when` just before, whose condition must be an expression."""
        with self.scope() as body:
            yield
        branch = self._scopes[-1].pop()
        self.add(tirx.IfThenElse(branch.condition, branch.then_case, sequence(body)))

    @contextmanager
    def loop(self, name: str, count: int, *, start: int = 0, unroll: bool = False) -> Iterator[Expr]:
        """A loop over [start, count). One of a single iteration yields a plain integer."""
        kind = tirx.ForKind.UNROLLED if unroll else tirx.ForKind.SERIAL
        with self.loop_of(kind, name, count - start, start) as var:
            yield var

    @contextmanager
    def loop_of(self, kind: tirx.ForKind, name: str, count: Expr | int, start: Expr | int = 0) -> Iterator[Expr]:
        """`count` iterations, which may be known only at run time. Such a loop is never unrolled."""
        known = isinstance(count, int)
        var = start if known and count == 1 else tvm.ir.Var(name, "int32")
        with self.scope() as body:
            yield var
        if var is start:
            self._scopes[-1] += body
        elif not known or count > 0:
            annotations = {} if known else {"disable_unroll": True}
            bounds = cast("int32", start), cast("int32", count)
            self.add(tirx.For(var, *bounds, kind, sequence(body), None, annotations))

    @contextmanager
    def while_(self, condition: Expr) -> Iterator[None]:
        with self.scope() as body:
            yield
        self.add(tirx.While(condition, sequence(body)))

    @contextmanager
    def scope(self) -> Iterator[list[tirx.Stmt]]:
        self._scopes.append([])
        yield self._scopes[-1]
        self._scopes.pop()

    def body(self) -> tirx.Stmt:
        return sequence(self._scopes[0])


def sequence(stmts: list[tirx.Stmt]) -> tirx.Stmt:
    return tirx.SeqStmt(stmts) if len(stmts) > 1 else stmts[0] if stmts else tirx.Evaluate(tirx.const(0))


def all_of(*conditions: Expr | bool) -> Expr | bool:
    """The conjunction, with the conditions that Python already knows folded away."""
    if any(condition is False for condition in conditions):
        return False
    unknown = [condition for condition in conditions if condition is not True]
    return tirx.all(*unknown) if unknown else True


def equal(a: Expr | int, b: Expr | int) -> Expr | bool:
    if isinstance(a, int) and isinstance(b, int):
        return a == b
    return tirx.EQ(cast("int32", a), cast("int32", b))
