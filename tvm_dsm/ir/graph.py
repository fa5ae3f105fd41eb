"""What a program computes, whatever its loops: one writer for each array."""

from collections.abc import Callable, Iterable, Sequence

import tvm
import tvm_ffi

from ..errors import PatternError
from .definitions import Block, Definition, Scatter
from .loops import Buffer, Expr, Nest

MAX_ELEMENTS = 2**31 - 1  # kernels index with 32 bits


class Graph:
    def __init__(
        self,
        params: Sequence[Buffer],
        blocks: Sequence[Block],
        nests: Sequence[Nest] = (),
        settled: Sequence[Buffer] = (),
    ) -> None:
        """The outputs are the parameters that a block writes. Raises PatternError if it changes an array twice."""
        self.params, self.nests, self.settled = list(params), nests, settled
        self.writers: dict[Buffer, Block] = {}
        inputs = set(params) - {buffer for block in blocks for buffer in block.writes}
        for block in blocks:
            if early := [buffer for buffer in block.reads if buffer not in self.writers and buffer not in inputs]:
                raise PatternError(f"block {block.name} reads {early[0].name} before it is written")
            for buffer in block.writes:
                if self.writers.setdefault(buffer, block) is not block:
                    raise PatternError(f"two blocks write {buffer.name}")
        self.outputs = [param for param in params if param in self.writers]
        self.updated = [param for param in self.outputs if isinstance(self.writers[param], Scatter)]
        """The outputs that keep a part of what they held."""
        self._places: dict[Block, tuple[int, ...]] = {block: (i,) for i, block in enumerate(blocks)}

    def definition(self, buffer: Buffer) -> Definition | None:
        writer = self.writers.get(buffer)
        return writer if isinstance(writer, Definition) else None

    def expand(self, expr: Expr, keep: Callable[[Definition], bool]) -> Expr:
        """Inlines elementwise blocks, until only inputs, reductions and the blocks to `keep` are loaded."""

        def inline(load: Expr) -> Expr:
            block = self.definition(load.source)
            if block is None or block.summed or keep(block):
                return load
            return self.expand(block.value_at(load.indices), keep)

        return tvm_ffi.structural_map(expr, (tvm.ir.TensorLoad, inline))

    def behind(self, buffers: Iterable[Buffer], stops: Callable[[Buffer], bool] = lambda buffer: False) -> list[Block]:
        """The blocks that write these arrays and all that they need, in order, up to the arrays where it `stops`."""
        waiting, found = [self.writers[each] for each in buffers if each in self.writers], set[Block]()
        while waiting:
            if (block := waiting.pop()) not in found:
                found.add(block)
                waiting += [self.writers[each] for each in block.reads if each in self.writers and not stops(each)]
        return self.in_order(found)

    def in_order(self, blocks: Iterable[Block]) -> list[Block]:
        return sorted(blocks, key=self._places.__getitem__)

    def replace(self, old: Block, *new: Block) -> None:
        self._places |= {block: (*self._places[old], i) for i, block in enumerate(new)}
        self.writers |= {buffer: block for block in new for buffer in block.writes}
