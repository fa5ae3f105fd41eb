"""What converters emit with. Tensors are Relax expressions, and extents are Python's integers or TVM's."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import tvm
import tvm_ffi
from tvm import relax, te, tirx

from ...ir.expressions import FLOAT8S
from .constants import constant, dtype_name
from .extents import Extents
from .refusal import Refusal

Tensor = Any
Shape = Sequence[Any]


def is_tensor(value: Any) -> bool:
    return isinstance(getattr(value, "ty", None), relax.TensorType)


def shape_of(x: Tensor) -> list[Any]:
    return [plain(extent) for extent in x.ty.shape.values]


def dtype_of(x: Tensor) -> str:
    return str(x.ty.dtype.dtype)


def plain(extent: Any) -> Any:
    return extent.value if isinstance(extent, tirx.IntImm) else extent


def index(number: Any) -> Any:
    return tirx.IntImm("int64", number) if isinstance(number, int) else number


def equal(a: Any, b: Any) -> bool:
    """Whether two extents are known to be equal."""
    if isinstance(a, int) and isinstance(b, int):
        return a == b
    return bool(tvm.sym.Analyzer().can_prove_equal(index(a), index(b)))


def same_shape(a: Shape, b: Shape) -> bool:
    return len(a) == len(b) and all(map(equal, a, b))


def is_empty(shape: Shape) -> bool:
    return any(isinstance(extent, int) and extent == 0 for extent in shape)


def is_float(dtype: str) -> bool:
    return "float" in dtype


def wide(dtype: str) -> str:
    """The type in which PyTorch computes with this one."""
    return "float32" if dtype in ("float16", "bfloat16") else dtype


def broadcast(*shapes: Shape) -> list[Any]:
    rank = max(map(len, shapes))
    columns = zip(*([1] * (rank - len(shape)) + list(shape) for shape in shapes), strict=True)
    return [next((extent for extent in column if not equal(extent, 1)), 1) for column in columns]


def at(x: te.Tensor, position: Sequence[Any]) -> Any:
    """The element that broadcasting puts at a position."""
    own = position[len(position) - x.ndim :]
    return x(*(index(0) if equal(plain(extent), 1) else i for extent, i in zip(x.shape, own, strict=True)))


def replaced(items: Sequence[Any], axis: int, *new: Any) -> list[Any]:
    return [*items[:axis], *new, *items[axis + 1 :]]


def literal(number: Any, dtype: str) -> Any:
    """A Python or symbolic number as a TensorIR value."""
    if not isinstance(number, bool | int | float):
        return number.astype(dtype)
    return tirx.const(_rounded(number, dtype).item(), dtype)


def _rounded(number: Any, dtype: str) -> Any:
    exact = torch.float64 if isinstance(number, float) else torch.int64
    return torch.tensor(number, dtype=exact, device="cpu").to(getattr(torch, dtype))


class Builder:
    def __init__(self, blocks: relax.BlockBuilder, extents: Extents) -> None:
        self.blocks, self.extents = blocks, extents
        self.checks: list[tuple[Tensor, str]] = []
        self.values: dict[Tensor, Any] = {}
        """PyTorch's tensor for each constant that may be computed with at import."""
        self.node: Any = None
        self.place = ""
        """The operator that is being converted and the user's line, in words."""

    def described(self, value: Any) -> tuple[list[Any], str]:
        """The shape and the type of one of PyTorch's fake tensors."""
        return [self.extents.value(extent) for extent in value.shape], dtype_name(value.dtype)

    @property
    def shape(self) -> list[Any]:
        """Of the operator's first result, as is `dtype`."""
        return self._result[0]

    @property
    def dtype(self) -> str:
        return self._result[1]

    @property
    def _result(self) -> tuple[list[Any], str]:
        value = self.node.meta["val"]
        return self.described(value[0] if isinstance(value, tuple | list) else value)

    def emit(self, expr: relax.Expr) -> Tensor:
        return self.blocks.emit(expr)

    def known(self, tensor: Any) -> Tensor:
        self.values[made := constant(tensor)] = tensor.detach().contiguous()
        return made

    def cast(self, x: Any, dtype: str) -> Tensor:
        """Of a tensor, or of a number."""
        if isinstance(x, bool | int | float):
            return self.known(_rounded(x, dtype))
        if not is_tensor(x):
            return self.compute("number", (), lambda _: x.astype(dtype))
        if dtype_of(x) == dtype:
            return x
        if x in self.values:
            return self.known(self.values[x].to(getattr(torch, dtype)))
        if dtype in FLOAT8S:
            raise Refusal("it rounds to an 8-bit float, which PyTorch's versions do in different ways")
        return self.emit(relax.op.astype(x, dtype))

    def widened(self, x: Tensor) -> Tensor:
        return self.cast(x, wide(dtype_of(x)))

    def reshape(self, x: Tensor, shape: Shape) -> Tensor:
        if same_shape(shape_of(x), shape):
            return x
        if x in self.values and all(isinstance(extent, int) for extent in shape):
            return self.known(self.values[x].reshape(shape))
        if all(isinstance(extent, int) for extent in (*shape, *shape_of(x))) or equal(
            math.prod(shape), math.prod(shape_of(x))
        ):
            return self.emit(relax.op.reshape(x, relax.ShapeExpr(list(map(index, shape)))))
        flat = self.retyped(self.reshape(x, [math.prod(shape_of(x))]), [math.prod(shape)])
        return self.reshape(flat, shape)

    def retyped(self, x: Tensor, shape: Shape) -> Tensor:
        """The same tensor with its extents spelled another way. What TVM cannot prove, it checks at each call."""
        ty = relax.TensorType(list(map(index, shape)), dtype_of(x))
        return x if tvm_ffi.structural_equal(x.ty, ty) else self.blocks.match_cast(x, ty)

    def permute(self, x: Tensor, axes: Sequence[int]) -> Tensor:
        return x if list(axes) == sorted(axes) else self.emit(relax.op.permute_dims(x, list(axes)))

    def expand(self, x: Tensor, shape: Shape) -> Tensor:
        x = self.aligned(x, shape)
        if equal(math.prod(shape_of(x)), math.prod(shape)):
            return self.reshape(x, shape)
        return self.emit(relax.op.broadcast_to(x, relax.ShapeExpr(list(map(index, shape)))))

    def aligned(self, x: Tensor, shape: Shape) -> Tensor:
        """With its extents spelled as those of the shape that it broadcasts to."""
        pairs = zip(shape_of(x), shape[len(shape) - x.ty.ndim :], strict=True)
        return self.retyped(x, [1 if equal(own, 1) else extent for own, extent in pairs])

    def full(self, shape: Shape, number: Any, dtype: str) -> Tensor:
        if is_empty(shape) and all(isinstance(extent, int) for extent in shape):
            return self.known(torch.empty(shape, dtype=getattr(torch, dtype), device="cpu"))
        # The value is read from memory, since TVM would fold a zero into its users as if there were no NaN.
        return self.compute("full", shape, lambda _, value: value(), self.cast(number, dtype))

    def map(self, name: str, function: Callable[..., Any], *operands: Tensor) -> Tensor:
        """Elementwise, with broadcasting."""
        shape = broadcast(*map(shape_of, operands))
        return self.compute(name, shape, lambda i, *xs: function(*(at(x, i) for x in xs)), *operands)

    def compute(self, name: str, shape: Shape, element: Callable[..., Any], *operands: Tensor) -> Tensor:
        """`element` takes a position and the operands. Unlike `emit_te`'s function, it may close over extents."""
        inputs = [te.placeholder(list(map(index, shape_of(x))), dtype_of(x), "operand") for x in operands]
        out = te.compute(list(map(index, shape)), lambda *i: element(list(i), *inputs), name)
        given = {extent for x in (*inputs, out) for extent in x.shape if isinstance(extent, tvm.ir.Var)}
        used: dict[Any, None] = {}
        domains = [bound for axis in out.op.reduce_axis for bound in (axis.dom.min, axis.dom.extent)]
        for expr in (*out.op.body, *domains, *(extent for x in (*inputs, out) for extent in x.shape)):
            tvm_ffi.structural_walk(expr, (tvm.ir.Var, used.setdefault), order="post")
        scalars = [var for var in used if var in self.extents.variables and var not in given]
        func = tvm.s_tir.renew_defs(te.create_prim_func([*inputs, *scalars, out], "int64"))
        called = self.blocks.add_func(func.without_attr("global_symbol"), f"torch_{name}")
        return self.emit(relax.call_tir(called, [*operands, *scalars], relax.TensorType(out.shape, out.dtype)))

    def refuse_where(self, wrong: Tensor, problem: str) -> None:
        """Where any of these booleans is true PyTorch raises, and so does a call on a CPU."""
        if wrong in self.values and self.values[wrong].any():
            raise Refusal(problem)
        if wrong not in self.values and not is_empty(shape_of(wrong)):
            found = self.emit(relax.op.max(self.cast(wrong, "int32")))
            self.checks.append((self.cast(found, "bool"), f"In {self.place}, {problem}."))
