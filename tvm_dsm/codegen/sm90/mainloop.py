"""Accumulators in registers, and the wgmma loop that fills one from a ring."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from ...ir.expressions import cast
from ...ir.loops import Buffer, Expr
from ..cta import Cta
from ..emit import equal, u32
from .pipeline import Pipeline
from .resources import MMA_ROWS
from .roles import Consumers
from .tile import Tile

PTX_TYPES = {"float16": "f16", "bfloat16": "bf16"}
HALVES_OF = (0x5410, 0x7632)
"""The selectors of `prmt` for the low halves of two words, and for the high ones."""
_SHALLOW_RING = 4
_MOST_UNROLLED_TERMS = 1536


@dataclass(frozen=True)
class Accumulator:
    """A thread's float32 sums: four for each group of 8 columns of each branch."""

    registers: Buffer
    groups: int
    branches: int = 1

    @staticmethod
    def new(cta: Cta, name: str, groups: int, branches: int = 1) -> "Accumulator":
        return Accumulator(cta.registers(name, 4 * groups * branches), groups, branches)

    @property
    def count(self) -> int:
        return 4 * self.groups * self.branches

    def quad(self, group: Expr, branch: Expr = 0) -> list[Expr]:
        return [self.registers[(branch * self.groups + group) * 4 + i] for i in range(4)]

    def clear(self, cta: Cta) -> None:
        with cta.loop("i", self.count, unroll=True) as i:
            cta.store(self.registers, i, 0)


Left = Callable[[Expr], Callable[[int], list[Expr]]]
"""The left operand at a step, as the wgmma operands for the 16 terms from a given one."""
Right = Callable[[int], Expr]
"""The descriptor of the right operand's 16 terms from a given one."""


def overread_bytes(rows: int) -> int:
    """Room after the last tile, into which wgmma reads the rows that a short left operand lacks."""
    return -rows % MMA_ROWS * 128


def left_in_shared(consumers: Consumers, tile: Tile, address: Callable[[Expr], Expr]) -> Left:
    def at_step(step: Expr) -> Callable[[int], list[Expr]]:
        at = descriptor(consumers.cta, tile, address(step) + tile.offset(0, consumers.first_mma_row))
        return lambda term: [at(term)]

    return at_step


def left_in_registers(cta: Cta, words: Buffer) -> Left:
    """An accumulator's layout, packed in pairs, is also that of wgmma's register operand."""
    with cta.loop("i", int(words.shape[0]), unroll=True) as i:
        cta.touch(words[i])
    return lambda step: lambda term: [words[term // 4 + i] for i in range(4)]


def accumulate(
    cta: Cta, sums: Accumulator, left: Left, ring: Pipeline, first: Expr, steps: int, dtype: str, pieces: int = 1
) -> None:
    """Adds `steps` steps of the ring, from `first`. The weights are the ring's last operand.

    Each wgmma takes one of so many `pieces` of the columns: ptxas fits it in the registers that the launch began with.
    """
    tile = ring.operands[-1].tile
    with streaming(cta, [sums], ring, first, steps) as k:
        a, address = left(k), ring.tile_address(len(ring.operands) - 1, first + k)
        rights = [
            descriptor(cta, tile, address + tile.offset(0, i * tile.rows) if i else address) for i in range(pieces)
        ]
        ring.wait(first + k)
        multiply(cta, sums, a, rights, tile, dtype)


def pass_over(cta: Cta, ring: Pipeline, first: Expr, steps: int) -> None:
    """In place of `accumulate`, for a warpgroup that has no rows."""
    with cta.when(equal(cta.lane, 0)), cta.loop("k", steps) as k:
        ring.wait(first + k)
        ring.release(first + k)
    cta.sync_warp()


@contextmanager
def streaming(cta: Cta, sums: Sequence[Accumulator], ring: Pipeline, first: Expr, steps: int) -> Iterator[Expr]:
    """A loop whose body waits for a step of the ring, and starts one group of products with it."""
    # Overlapping two steps holds a stage for longer, which a shallow ring cannot afford.
    lag = int(ring.size.stages > _SHALLOW_RING)
    for each in sums:
        pin(cta, each)
    # NVRTC would unroll even a long loop, and spill the descriptors that recur in it.
    is_long = isinstance(steps, int) and steps * ring.operands[-1].tile.depth > _MOST_UNROLLED_TERMS
    with cta.loop("k", cast("int32", steps) if is_long else steps) as k:
        yield k
        if ring.refills:
            cta.ptx("wgmma.wait_group.sync.aligned", lag)
            with cta.when(not lag or k > 0):
                ring.release(first + k - lag)
    cta.ptx("wgmma.wait_group.sync.aligned", 0)
    for each in sums:
        pin(cta, each)
    if lag:
        ring.release(first + steps - 1)


def multiply(
    cta: Cta, sums: Accumulator, left: Callable[[int], list[Expr]], rights: Sequence[Right], tile: Tile, dtype: str
) -> None:
    """Starts the products with all the terms of the right operand's tile, which may be in pieces, as one group."""
    with one_group(cta):
        for term in range(0, tile.depth, 16):
            for i, right in enumerate(rights):
                wgmma(cta, sums, left(term), right(term), tile.transposed, dtype, (i, len(rights)))


@contextmanager
def one_group(cta: Cta) -> Iterator[None]:
    cta.ptx("wgmma.fence.sync.aligned")
    yield
    cta.ptx("wgmma.commit_group.sync.aligned")


def wgmma(
    cta: Cta,
    sums: Accumulator,
    left: list[Expr],
    right: Expr,
    transposed: bool,
    dtype: str,
    piece: tuple[int, int] = (0, 1),
) -> None:
    kind, count = PTX_TYPES[dtype], sums.count // piece[1]
    accumulator = [sums.registers[piece[0] * count + i] for i in range(count)]
    instruction = f"wgmma.mma_async.sync.aligned.m64n{2 * count}k16.f32.{kind}.{kind}"
    transposes = [0] * (len(left) == 1) + [int(transposed)]
    cta.ptx(instruction, *accumulator, *left, right, cast("bool", 1), 1, 1, *transposes)


def pin(cta: Cta, sums: Accumulator) -> None:
    with cta.loop("i", sums.count, unroll=True) as i:
        cta.touch(sums.registers[i])


def descriptor(cta: Cta, tile: Tile, address: Expr) -> Right:
    low, high = tile.descriptor_bits
    start = cta.let("descriptor", u32(((address & 0x3FFFF) >> 4) + low))

    def at(term: int) -> Expr:
        whole = cta.registers("matrix", 1, "uint64")
        cta.ptx("mov.b64", whole[0], start + u32(tile.offset(term) >> 4), u32(high))
        return whole[0]

    return at
