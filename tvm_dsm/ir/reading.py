"""Reads a TensorIR function, scheduled or not, as a graph of blocks."""

import tvm
from tvm import s_tir, tirx

from ..errors import PatternError
from .definitions import Block, Definition, Opaque, size_of
from .graph import MAX_ELEMENTS, Graph
from .loops import Buffer, contains, find, leaves, nests


def read_graph(func: tirx.PrimFunc) -> Graph:
    """Raises PatternError for a function whose shapes vary, or that changes an array after it has written it."""
    reader, body = _Reader(func), func.body.block.body
    blocks = [block for stmt in (body.seq if isinstance(body, tirx.SeqStmt) else [body]) for block in reader.read(stmt)]
    return Graph(reader.params, blocks, list(reader.nests.values()))


class _Reader:
    def __init__(self, func: tirx.PrimFunc) -> None:
        self.params: list[Buffer] = list(func.params)
        self.nests = {nest.realize: nest for nest in nests(func)}
        if not self.nests or func.body.block.match_buffers or find(func.body, tirx.Evaluate):
            raise PatternError("it has statements outside of blocks")
        if not all(map(tirx.is_buffer_var, self.params)):
            raise PatternError("it has a parameter that is not an array")
        self._buffers = dict.fromkeys([*self.params, *func.body.block.alloc_buffers])
        for buffer in self._buffers:
            _check_buffer(buffer)

    def read(self, stmt: tirx.Stmt) -> list[Block]:
        try:
            found = list(leaves(stmt))
            if not all(isinstance(leaf, s_tir.SBlockRealize) for leaf, _ in found):
                raise PatternError("it has statements outside of blocks")
            blocks = [Definition.of(self.nests[leaf]) for leaf, _ in found]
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
