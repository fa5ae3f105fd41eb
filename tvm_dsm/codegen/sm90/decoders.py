"""Turns the codes of two neighbouring weights into a word of the tensor cores' left operand, as the program says."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import tvm
import tvm_ffi
from tvm import tirx

from ...ir.expressions import HALVES, bytes_of, cast, dtype_of, evaluate, is_float, replaced, substitute, unwidened
from ...ir.loops import Expr, find, uses
from ...ir.operands import Decoding
from ..cta import Cta
from ..elementwise import before_rounding, in_float32
from ..emit import u32
from .mainloop import PTX_TYPES
from .runs import pack_pair

Place = Callable[[Expr, int], Expr]
"""Puts an expression of a decoder at the first or the second weight of a pair, given its code."""

# A number whose last bit is worth 1, and its bits. An integer of 7 bits can be OR-ed into it.
_MAGIC = {"bfloat16": (128, 0x4300), "float16": (1024, 0x6400)}
_MAGIC_FLOAT, _MAGIC_FLOAT_BITS = 1.5 * 2**23, 0x4B400000
_E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
# A product and a mask put its sign and its other three bits in place, and a power of two then mends the exponent.
_FROM_E2M1 = {"bfloat16": (0x1040, 0x81C0, 0x7E80), "float16": (0x1200, 0x8E00, 0x7400)}
_PAIR_TYPES = {"float8_e4m3fn": "e4m3x2", "float8_e5m2": "e5m2x2"}


@dataclass(frozen=True, eq=False)
class Scaled:
    """`(integer + offset) * scale`, where 16-bit arithmetic on two at once rounds just as the program does."""

    integer: Expr
    """From 0 to 127, and of the code alone."""
    offset: Expr
    scale: Expr
    is_nibble: bool
    """Whether the integers are the code's 4-bit fields in order, the lowest first."""
    is_e2m1: bool = False
    """Whether the nibble is a 4-bit float in place of an integer, as in MXFP4. It has no offset."""


@dataclass(frozen=True, eq=False)
class Decoder:
    decoding: Decoding
    code: Expr
    """A variable for the element that holds a weight's code. It is float32 for an 8-bit float."""
    value: Expr
    scaled: Scaled | None

    def pair(self, cta: Cta, word: Expr, codes: Sequence[Expr], place: Place, apart: bool = False) -> None:
        """`codes` has the bits of each weight's element, or of both in one if they are two bytes.

        With `apart` they are the lowest nibbles of a word's two halves.
        """
        dtype, stored = dtype_of(self.value), dtype_of(self.decoding.code)
        if is_float(stored):
            elements = _floats(cta, codes[0] if len(codes) == 1 else codes[0] | codes[1] << u32(8), stored)
        else:
            elements = [cast(stored, each) for each in (codes if codes[1:] else (codes[0], codes[0] >> u32(8)))]

        def of(expr: Expr, i: int) -> Expr:
            return substitute(place(expr, i), [(self.code, elements[i])])

        if not (scaled := self.scaled):
            value = _with_quick_floats(before_rounding(self.value))
            pack_pair(cta, word, *(cast("float32", of(value, i)) for i in range(2)), dtype)  # type: ignore[call-arg]
            return
        (magic, bits), kind, words = _MAGIC[dtype], f"{PTX_TYPES[dtype]}x2", cta.registers("words", 3, "uint32")
        bits *= not scaled.is_e2m1
        if scaled.is_nibble:
            byte = codes[0]
            if bytes_of(stored) == 4 and not apart:
                cta.ptx("prmt.b32", words[0], byte, u32(0), u32(0x4440 + cta.lane % 4))
                byte = words[0]
            # The product, which has the high nibble again from bit 16, spares the integer pipe a shift.
            cta.ptx(
                "lop3.b32", words[0], byte if apart else byte * u32(0x1001), u32(0x000F000F), u32(bits * 0x10001), 0xEA
            )
        else:
            low, high = (u32(of(scaled.integer, i)) for i in range(2))
            cta.store(words, 0, low | high << u32(16) | u32(bits * 0x10001))
        scale = _with_quick_floats(scaled.scale) if scaled.is_e2m1 else scaled.scale
        for i, value in enumerate((magic - cast("float32", scaled.offset), cast("float32", scale)), 1):
            _rounded_pair(cta, words, i, [place(value, n) for n in range(2)], dtype)
        if scaled.is_e2m1:
            spread, mask, power = _FROM_E2M1[dtype]
            cta.ptx(f"mul.rn.{kind}", words[0], words[0] * u32(spread) & u32(mask * 0x10001), u32(power * 0x10001))
        else:
            cta.ptx(f"sub.rn.{kind}", words[0], words[0], words[1])
        cta.ptx(f"mul.rn.{kind}", word, words[0], words[2])


@functools.lru_cache(maxsize=64)
def decoder_of(decoding: Decoding) -> Decoder:
    stored = dtype_of(decoding.code)
    code = tvm.ir.Var("code", "float32" if is_float(stored) else stored)

    def widened(node: Expr) -> Expr:
        return cast(dtype_of(node), code) if tvm_ffi.structural_equal(node.value, decoding.code) else node

    value = replaced(tvm_ffi.structural_map(decoding.value, (tirx.Cast, widened)), decoding.code, code)
    return Decoder(decoding, code, value, None if is_float(stored) else _scaled(decoding, code, value))


def instructions_of(decoding: Decoding) -> int:
    """For a pair, with its loads."""
    decoder = decoder_of(decoding)
    if decoder.scaled:
        return 6 + 2 * decoder.scaled.is_e2m1 if decoder.scaled.is_nibble else 11
    steps = [each for each in find(decoder.value, tvm.ir.Expr) if uses(each, decoder.code)]
    return 3 + 2 * sum(not isinstance(each, tirx.Cast) for each in steps)


def _scaled(decoding: Decoding, code: Expr, value: Expr) -> Scaled | None:
    dtype, product = dtype_of(value), before_rounding(value)
    if not isinstance(product, tirx.Mul):
        return None
    whole, scale = sorted((product.a, product.b), key=lambda each: not uses(each, code))
    if uses(scale, code) or not _is_exact(scale, dtype):
        return None
    if nibble := _e2m1_field(decoding, code, whole):
        return Scaled(nibble[0], cast("int32", 0), scale, True, True)
    terms = _integer_terms(whole, 1)
    own = [(sign, each) for sign, each in terms or () if uses(each, code)]
    if not terms or len(own) != 1 or own[0][0] < 0 or find(integer := own[0][1], tvm.ir.TensorLoad):
        return None
    bounds = [_bounds(each) for _, each in terms]
    if _bounds(integer)[0] < 0 or sum(max(-low, high) for low, high in bounds) > 127:
        return None
    offset = sum((sign * cast("int32", each) for sign, each in terms if each is not integer), cast("int32", 0))
    return Scaled(integer, offset, scale, _is_nibble(decoding, code, integer))


def _is_exact(scale: Expr, dtype: str) -> bool:
    """Whether this type holds each value that it can have. One that comes from a byte is tried with every byte."""
    if isinstance(unwidened(scale), tvm.ir.TensorLoad) and dtype_of(unwidened(scale)) == dtype:
        return True
    loads, byte = find(scale, tvm.ir.TensorLoad), tvm.ir.Var("byte", "uint8")
    if len(loads) != 1 or dtype_of(loads[0]) != "uint8":
        return False
    if not all(map(byte.same_as, find(scale := replaced(scale, loads[0], byte), tvm.ir.Var))):
        return False
    own, rounded = (evaluate(each, {byte: np.arange(256)}) for each in (scale, cast(dtype, scale)))
    return bool(((own == rounded) | (np.abs(own) > np.finfo(np.float32).max)).all())


def _e2m1_field(decoding: Decoding, code: Expr, value: Expr) -> list[Expr]:
    """The nibble, if there is one of which `value` is the 4-bit float, bit for bit."""
    fields = [each for each in find(value, tirx.BitwiseAnd) if _is_nibble(decoding, code, each)][:1]
    if not fields or find(value, tvm.ir.TensorLoad):
        return []
    value = replaced(value, fields[0], nibble := tvm.ir.Var("nibble", dtype_of(fields[0])))
    if not all(map(nibble.same_as, find(value, tvm.ir.Var))):
        return []
    return fields * (evaluate(value, {nibble: np.arange(16)}).astype(float).tobytes() == _E2M1.tobytes())


def _integer_terms(value: Expr, sign: int) -> list[tuple[int, Expr]] | None:
    """Of a sum of integers, in any type that holds small ones exactly."""
    is_exact = not dtype_of(value).startswith("uint") and dtype_of(value) != "bool"
    if isinstance(value, tirx.Cast) and is_exact:
        return _integer_terms(value.value, sign)
    if isinstance(value, tirx.Add | tirx.Sub) and is_exact:
        a, b = _integer_terms(value.a, sign), _integer_terms(value.b, sign if isinstance(value, tirx.Add) else -sign)
        return a + b if a and b else None
    if isinstance(value, tirx.FloatImm) and value.value.is_integer() and abs(value.value) < 128:
        return [(sign, cast("int32", int(value.value)))]
    return None if is_float(dtype_of(value)) else [(sign, value)]


def _bounds(value: Expr) -> tuple[int, int]:
    if isinstance(value, tirx.IntImm):
        return int(value), int(value)
    if isinstance(value, tirx.BitwiseAnd) and isinstance(value.b, tirx.IntImm) and int(value.b) >= 0:
        return 0, int(value.b)
    if isinstance(value, tirx.FloorMod) and isinstance(value.b, tirx.IntImm) and int(value.b) > 0:
        return 0, int(value.b) - 1
    limits = np.iinfo("int8" if dtype_of(value) == "bool" else dtype_of(value))
    if isinstance(value, tirx.Cast) and not is_float(dtype_of(value.value)):
        low, high = _bounds(value.value)
    elif isinstance(value, tirx.Add | tirx.Sub):
        (a, b), (c, d) = _bounds(value.a), _bounds(value.b)
        low, high = (a + c, b + d) if isinstance(value, tirx.Add) else (a - d, b - c)
    else:
        return limits.min, limits.max
    return (low, high) if limits.min <= low and high <= limits.max else (limits.min, limits.max)


def _is_nibble(decoding: Decoding, code: Expr, integer: Expr) -> bool:
    """Whether it is `(code >> shift) & 15`, with the shifts 0, 4, 8 and so on along the terms."""
    count, term, lines = decoding.packed[1], decoding.at[2], decoding.lines
    field = integer.a if isinstance(integer, tirx.BitwiseAnd) and _bounds(integer) == (0, 15) else None
    field = field.value if isinstance(field, tirx.Cast) and "int" in dtype_of(field.value) else field
    if not (isinstance(field, tirx.RShift) and decoding.packed in ((1, 2), (1, 8))):
        return False
    shifted = field.a.value if isinstance(field.a, tirx.Cast) and dtype_of(field.a) in ("int32", "int64") else field.a
    if not shifted.same_as(code) or not all(map(term.same_as, find(field.b, tvm.ir.Var))):
        return False
    terms = np.arange(lines.cols * 16 // decoding.bits if decoding.along_terms else lines.rows * count)
    return bool((evaluate(field.b, {term: terms}) == terms % count * 4).all())


def _with_quick_floats(value: Expr) -> Expr:
    """A conversion from an integer has an eighth of the rate of an addition."""

    def convert(node: Expr) -> Expr:
        if not is_float(dtype_of(node)) or is_float(dtype_of(node.value)) or max(map(abs, _bounds(node.value))) >> 22:
            return node
        whole = tirx.call_pure_extern("float32", "__int_as_float", cast("int32", node.value) + _MAGIC_FLOAT_BITS)
        return cast(dtype_of(node), tirx.call_pure_extern("float32", "__fadd_rn", whole, -_MAGIC_FLOAT))

    return tvm_ffi.structural_map(in_float32(value, lambda load: load, approximate=False), (tirx.Cast, convert))


def _floats(cta: Cta, both: Expr, dtype: str) -> list[Expr]:
    halves = cta.registers("halves", 1, "uint32")
    cta.ptx(f"cvt.rn.f16x2.{_PAIR_TYPES[dtype]}", halves[0], cast("uint16", both))
    bits = (cast("uint16", halves[0] >> u32(shift)) for shift in (0, 16))
    return [cast("float32", tirx.call_pure_extern("float16", "__ushort_as_half", each)) for each in bits]


def _rounded_pair(cta: Cta, words: Expr, index: int, values: Sequence[Expr], dtype: str) -> None:
    """Not by `pack_pair`, as the compiler does not share an `asm volatile` among the pairs of a group."""
    assert dtype in HALVES
    bits = {"float16": "__half_as_ushort", "bfloat16": "__bfloat16_as_ushort"}[dtype]
    low, high = (u32(tirx.call_pure_extern("uint16", bits, cast(dtype, each))) for each in values)
    cta.store(words, index, low | high << u32(16))
