"""A function seen as a list of blocks, each with the loops around it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import tvm
import tvm_ffi
from tvm import s_tir, tirx

Expr: TypeAlias = Any
Buffer: TypeAlias = Any


def find(node: Any, kind: type | tuple[type, ...]) -> list[Any]:
    """Every node of one kind in an expression or a statement."""
    found: list[Any] = []
    tvm_ffi.structural_walk(node, (kind, found.append))
    return found


def uses(expr: Expr, var: Expr) -> bool:
    return any(var.same_as(other) for other in find(expr, tvm.ir.Var))


def mark(node: Any, key: str, default: Any = None) -> Any:
    """An annotation of a loop or a block, as a Python value."""
    value = node.annotations.get(key, default)
    return value.value if isinstance(value, tirx.IntImm | tvm.ir.StringImm) else value


def thread_tag(loop: tirx.For) -> str:
    return str(loop.thread_binding.thread_tag) if loop.thread_binding is not None else ""


def contains(nodes: Any, node: Any) -> bool:
    return any(node.same_as(other) for other in nodes)


@dataclass(frozen=True, eq=False)
class Nest:
    realize: s_tir.SBlockRealize
    loops: tuple[tirx.For, ...]

    @property
    def block(self) -> s_tir.SBlock:
        return self.realize.block

    @property
    def name(self) -> str:
        return str(self.block.name_hint)

    @property
    def spatial(self) -> list[tirx.IterVar]:
        return [axis for axis in self.block.iter_vars if axis.iter_type == tirx.IterVar.DataPar]

    @property
    def reduced(self) -> list[tirx.IterVar]:
        return [axis for axis in self.block.iter_vars if axis.iter_type == tirx.IterVar.CommReduce]

    def loops_over(self, axes: list[tirx.IterVar]) -> list[tirx.For]:
        """The loops that move any of these axes, outermost first."""
        bindings = zip(self.block.iter_vars, self.realize.iter_values, strict=True)
        moved = [var for axis, value in bindings if contains(axes, axis) for var in find(value, tvm.ir.Var)]
        return [loop for loop in self.loops if contains(moved, loop.loop_var)]

    def is_under(self, loop: tirx.For) -> bool:
        return any(loop.loop_var.same_as(other.loop_var) for other in self.loops)

    def reads_from(self, other: "Nest") -> bool:
        written = [region.source for region in other.block.writes]
        return other is not self and any(contains(written, region.source) for region in self.block.reads)


def nests(func: tirx.PrimFunc) -> list[Nest]:
    """The blocks directly under the root, in program order."""
    if not isinstance(func.body, s_tir.SBlockRealize):
        return []
    return [Nest(*leaf) for leaf in leaves(func.body.block.body) if isinstance(leaf[0], s_tir.SBlockRealize)]


def leaves(stmt: tirx.Stmt, loops: tuple[tirx.For, ...] = ()) -> Iterator[tuple[Any, tuple[tirx.For, ...]]]:
    """The statements that are neither a loop nor a sequence."""
    if isinstance(stmt, tirx.SeqStmt):
        for part in stmt.seq:
            yield from leaves(part, loops)
    elif isinstance(stmt, tirx.For):
        yield from leaves(stmt.body, (*loops, stmt))
    else:
        yield stmt, loops


def entry(mod: tvm.IRModule) -> tirx.PrimFunc:
    """The module's "main", or else its only function."""
    functions = {var.name_hint: func for var, func in mod.functions.items()}
    return functions["main"] if "main" in functions else next(iter(functions.values()))


def params_in_words(func: tirx.PrimFunc) -> str:
    def shape(param: Any) -> str:
        return ", ".join(str(int(e) if isinstance(e, tirx.IntImm) else e) for e in param.shape)

    return ", ".join(f"{p.name} [{shape(p)}]" if tirx.is_buffer_var(p) else str(p.name) for p in func.params)


def private_copy(mod: tvm.IRModule) -> tvm.IRModule:
    """A module that is safe to schedule: in some orders, a Schedule edits the module that it was given."""
    return tvm.IRModule({"main": s_tir.renew_defs(entry(mod))})
