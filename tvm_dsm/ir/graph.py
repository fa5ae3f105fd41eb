"""What a function computes, whatever its loops: one writer for each array."""

from collections.abc import Callable, Iterable

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from ..errors import PatternError
from .definitions import Block, Definition, Opaque, size_of
from .loops import Buffer, Expr, contains, find, leaves, nests

MAX_ELEMENTS = 2**31 - 1  # kernels index with 32 bits


class Graph:
    """Raises PatternError for a function whose shapes vary, or that changes an array after it has written it."""

    def __init__(self, func: tirx.PrimFunc) -> None:
        self.params: list[Buffer] = list(func.params)
        self.nests = nests(func)
        if not self.nests or func.body.block.match_buffers or find(func.body, tirx.Evaluate):
            raise PatternError("it has statements outside of blocks")
        if not all(map(tirx.is_buffer_var, self.params)):
            raise PatternError("it has a parameter that is not an array")
        self._buffers = dict.fromkeys([*self.params, *func.body.block.alloc_buffers])
        for buffer in self._buffers:
            _check_buffer(buffer)
        body, self._nest_of = func.body.block.body, {nest.realize: nest for nest in self.nests}
        self.blocks = [b for stmt in (body.seq if isinstance(body, tirx.SeqStmt) else [body]) for b in self._read(stmt)]
        """In program order."""
        self.writers: dict[Buffer, Block] = {}
        written = {buffer for block in self.blocks for buffer in block.writes}
        for block in self.blocks:
            for buffer in block.reads:
                if buffer not in self.writers and (buffer in written or not contains(self.params, buffer)):
                    raise PatternError(f"block {block.name} reads {buffer.name} before it is written")
            for buffer in block.writes:
                if self.writers.setdefault(buffer, block) is not block:
                    raise PatternError(f"two blocks write {buffer.name}")
        self.outputs = [param for param in self.params if param in self.writers]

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
        return [block for block in self.blocks if block in found]

    def replace(self, old: Block, *new: Definition) -> None:
        at = self.blocks.index(old)
        self.blocks[at : at + 1] = new
        self.writers |= {block.buffer: block for block in new}

    def _read(self, stmt: tirx.Stmt) -> list[Block]:
        try:
            found = list(leaves(stmt))
            if not all(isinstance(leaf, s_tir.SBlockRealize) for leaf, _ in found):
                raise PatternError("it has statements outside of blocks")
            blocks = [Definition.of(self._nest_of[leaf]) for leaf, _ in found]
            for block in blocks:
                self._check_whole_sums(block, blocks)
            return list(blocks)
        except PatternError as error:
            return [self._opaque(stmt, str(error))]

    def _check_whole_sums(self, reader: Definition, blocks: list[Definition]) -> None:
        if not all(buffer in self._buffers for buffer in (*reader.reads, reader.buffer)):
            raise PatternError(f"block {reader.name} uses an array that belongs to one of its loops")
        for nest in (each.nest for each in blocks if each.nest and contains(reader.reads, each.buffer)):
            summing = (loop for loop in nest.loops_over(nest.reduced) if int(loop.extent) > 1)
            if reader.nest and any(map(reader.nest.is_under, summing)):
                raise PatternError(f"block {reader.name} reads {nest.name} before its reduction has ended")

    def _opaque(self, stmt: tirx.Stmt, reason: str) -> Opaque:
        blocks = find(stmt, s_tir.SBlock)
        aliased = {match.source.source for block in blocks for match in block.match_buffers}
        written = {store.buffer for store in find(stmt, tirx.BufferStore)}
        written |= {region.source for block in blocks for region in block.writes}
        used = dict.fromkeys(var for var in find(stmt, tvm.ir.Var) if var in self._buffers)
        writes = tuple(buffer for buffer in used if buffer in written)
        updated = (each for each in writes if contains(self.params, each) and not _starts_afresh(stmt, each))
        if aliased or not writes or next(updated, None) is not None:
            raise PatternError(reason)
        name = str(blocks[-1].name_hint if blocks else writes[0].name)
        return Opaque(name, stmt, tuple(buffer for buffer in used if buffer not in written), writes, reason)


def _starts_afresh(stmt: tirx.Stmt, buffer: Buffer) -> bool:
    """Whether the statement cannot depend on what the array held before."""
    inits = (block.init for block in find(stmt, s_tir.SBlock) if block.init is not None)
    is_started = any(store.buffer.same_as(buffer) for init in inits for store in find(init, tirx.BufferStore))
    return is_started or not any(load.source.same_as(buffer) for load in find(stmt, tvm.ir.TensorLoad))


def _check_buffer(buffer: Buffer) -> None:
    if not all(isinstance(extent, tirx.IntImm) for extent in buffer.shape):
        raise PatternError(f"the shape of {buffer.name} is not constant")
    if len(buffer.strides) or not isinstance(buffer.elem_offset, tirx.IntImm) or int(buffer.elem_offset):
        raise PatternError(f"{buffer.name} declares its own strides or offset")
    if not 0 < size_of(buffer) <= MAX_ELEMENTS:
        raise PatternError(f"{buffer.name} is empty, or has 2**31 elements or more")
