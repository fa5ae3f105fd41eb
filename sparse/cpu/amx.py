"""A tile whose bfloat16 blocks Intel's AMX multiplies, with 32 gathered rows of the dense operand at a time."""

from collections.abc import Iterator
from contextlib import contextmanager

from tvm import tirx
from tvm.script import tirx as T

from tvm_dsm.codegen.emit import Code, equal
from tvm_dsm.ir.expressions import cast
from tvm_dsm.ir.loops import Expr

from ..codegen.function import Function
from ..codegen.row_tiles import RowTile, Share, Strip
from ..formats.blocks import AMX_ROWS, AMX_TERMS
from ..formats.plan import Part, mma_operand

_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA = 158, 0x1023, 18  # of Linux
_LINE = 64  # bytes in a row of a tile register
_BLOCKS, _GATHERED = 4, 6  # the first tile registers of each operand; the sums have those before

_IN_TURN = ", ".join(f"i32 {i // 2 + i % 2 * 16}" for i in range(32))
INTERLEAVE = f"""
define linkonce_odr void @interleave(ptr %to, ptr %even, ptr %odd) alwaysinline {{
  %a = load <16 x i16>, ptr %even, align 2
  %b = load <16 x i16>, ptr %odd, align 2
  %pairs = shufflevector <16 x i16> %a, <16 x i16> %b, <32 x i32> <{_IN_TURN}>
  store <32 x i16> %pairs, ptr %to, align 4
  ret void
}}
"""


def permission(code: Code) -> Expr:
    """Whether this process may use the tile registers. Where it may not, a tile takes its blocks with vectors."""
    request = (cast("int64", each) for each in (_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA))
    return code.let("has_amx", equal(tirx.call_extern("int64", "syscall", *request), 0))


@contextmanager
def configured(code: Code, is_allowed: Expr) -> Iterator[None]:
    """Around a thread's work. All eight registers get 16 rows of 64 bytes."""
    words = [1, 0, 0, 0, *[_LINE * 0x10001] * 4, 0, 0, 0, 0, *[AMX_ROWS * 0x01010101] * 2, 0, 0]
    with code.when(is_allowed):
        config = code.registers("config", len(words), "int32")
        for i, word in enumerate(words):
            code.store(config, i, word)
        _emit(code, "ldtilecfg", [], T.address_of(config[0]))
    yield
    with code.when(is_allowed):
        _emit(code, "tilerelease", [])


class AmxTile(RowTile):
    def __init__(self, function: Function, part: Part, number: int, tile: Expr, strip: Strip, is_allowed: Expr) -> None:
        super().__init__(function, function.host, part, number, tile, strip)
        self._is_allowed = is_allowed

    def walk_with_padding(self, share: Share) -> None:
        code, halves, repeat = self.code, range(self.plan.rows // AMX_ROWS), self.strip.repeat
        sums = [(half, u) for half in halves for u in range(repeat)]
        with code.when(self._is_allowed):
            pairs = code.registers("pairs", repeat * AMX_ROWS * AMX_ROWS, "int32")
            for half, u in sums:
                _emit(code, "tilezero", [2 * half + u])
            for group, _ in self.steps(self.start // AMX_TERMS, self.end // AMX_TERMS):
                with code.loop("pair", AMX_ROWS, unroll=True) as pair:
                    cols = [code.let("col", self.at("col0", group * AMX_TERMS + 2 * pair + i)) for i in (0, 1)]
                    for u in range(repeat):
                        line = T.address_of(pairs[(u * AMX_ROWS + pair) * AMX_ROWS])
                        code.do(tirx.call_extern("void", "interleave", line, *(self._dense(x, u) for x in cols)))
                for u in range(repeat):
                    _emit(code, "tileloadd64", [_GATHERED + u], T.address_of(pairs[u * AMX_ROWS * AMX_ROWS]), _LINE)
                for half in halves:
                    first = self.stored("values", (group * self.plan.rows + half * AMX_ROWS) * AMX_TERMS)
                    _emit(code, "tileloadd64", [_BLOCKS + half], T.address_of(first), _LINE)
                for half, u in sums:
                    _emit(code, "tdpbf16ps", [2 * half + u, _BLOCKS + half, _GATHERED + u])
            for half, u in sums:
                first = self.accumulator[(half * AMX_ROWS * repeat + u) * AMX_ROWS]
                _emit(code, "tilestored64", [2 * half + u], T.address_of(first), repeat * _LINE)
        with code.otherwise():
            super().walk_with_padding(share)

    def _dense(self, col: Expr, u: int) -> Expr:
        operand = mma_operand(self.product)
        assert operand
        return T.address_of(self.function.element(operand, {**self._place(0, u), self.product.col_indices[0]: col}))


def _emit(code: Code, name: str, registers: list[int], address: Expr = None, stride: int = 0) -> None:
    memory = [] if address is None else [address, *[cast("int64", stride)] * bool(stride)]
    code.do(tirx.call_llvm_intrin("void", f"llvm.x86.{name}", *(cast("uint8", each) for each in registers), *memory))
