"""8-bit floats by their bits. TVM's own conversions are wrong for zero, subnormals and NaN on a CPU."""

import ml_dtypes
import tvm
import tvm_ffi
from tvm import tirx

from ..ir.expressions import FLOAT8S, cast, dtype_of, numpy_dtype
from ..ir.loops import Buffer, Expr
from .emit import u32


def with_float8_as_bits(body: tirx.Stmt, temporaries: list[Buffer]) -> tirx.Stmt:
    """For code that converts them only from and to float32."""
    as_bytes = {each: tirx.decl_buffer(each.shape, "uint8", each.name, scope=each.scope()) for each in temporaries}
    types = {new: dtype_of(old) for old, new in as_bytes.items()}

    def load(op: Expr) -> Expr:
        return tirx.reinterpret(types[op.source], tirx.BufferLoad(op.source, op.indices)) if op.source in types else op

    def store(op: tirx.BufferStore) -> tirx.Stmt:
        value = op.value
        if isinstance(value, tirx.FloatImm) and dtype_of(value) in FLOAT8S:
            value = convert(tirx.Cast(dtype_of(value), tirx.const(value.value, "float32")))
        value = _bits(value) if op.buffer in types else value
        return op if value.same_as(op.value) else tirx.BufferStore(op.buffer, value, op.indices)

    def convert(op: Expr) -> Expr:
        if dtype_of(op) in FLOAT8S:
            return rounded(op.value, dtype_of(op))
        return _widened(_bits(op.value), dtype_of(op.value)) if dtype_of(op.value) in FLOAT8S else op

    if as_bytes:
        body = tvm_ffi.structural_map(body, (tvm.ir.Var, lambda var: as_bytes.get(var, var)))
    return tvm_ffi.structural_map(body, [(tvm.ir.TensorLoad, load), (tirx.BufferStore, store), (tirx.Cast, convert)])


def rounded(value: Expr, dtype: str) -> Expr:
    return tirx.reinterpret(dtype, rounded_bits(value, dtype))


def rounded_bits(value: Expr, dtype: str) -> Expr:
    """To the nearest even. Beyond the largest number e5m2 has infinity, and e4m3 only NaN."""
    info, bits = ml_dtypes.finfo(numpy_dtype(dtype)), tvm.ir.Var("bits", "uint32")
    size, dropped = bits & u32(0x7FFFFFFF), 23 - info.nmant
    normal = (size + u32((1 << dropped - 1) - 1) + (size >> u32(dropped) & u32(1))) >> u32(dropped)
    normal = tirx.min(normal - u32(126 + info.minexp << info.nmant), u32(0x7C if dtype == "float8_e5m2" else 0x7F))
    small = tirx.min(size, smallest_normal := u32(127 + info.minexp << 23))
    steps = tirx.nearbyint(tirx.reinterpret("float32", small) * tirx.const(1 / float(info.smallest_subnormal)))
    code = tirx.Select(size > u32(0x7F800000), u32(0x7F), tirx.Select(size < smallest_normal, u32(steps), normal))
    return tirx.Let(bits, tirx.reinterpret("uint32", value), cast("uint8", code | bits >> u32(24) & u32(0x80)))


def _widened(byte: Expr, dtype: str) -> Expr:
    """By way of the float16 with the same fields."""
    code = tvm.ir.Var("code", "uint32")
    if dtype == "float8_e5m2":
        fields, scale = code << u32(8), 1.0
    else:
        size = code & u32(0x7F)
        fields, scale = (code & u32(0x80)) << u32(8) | tirx.Select(size < u32(0x7F), size << u32(7), u32(0x7E00)), 256.0
    return tirx.Let(code, u32(byte), cast("float32", tirx.reinterpret("float16", cast("uint16", fields))) * scale)


def _bits(value: Expr) -> Expr:
    is_bits = isinstance(value, tvm.ir.Call) and dtype_of(value.args[-1]) == "uint8"
    return value.args[-1] if is_bits else tirx.reinterpret("uint8", value)
