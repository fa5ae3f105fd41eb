"""Reads a TensorIR function, scheduled or not, as a graph of blocks."""

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from ..errors import PatternError
from .coverage import check_coverage
from .definitions import Block, Definition, Opaque, Scatter, guarded, size_of
from .expressions import dtype_of
from .graph import MAX_ELEMENTS, Graph
from .loops import Buffer, Nest, contains, find, leaves, nests

SETTLED = "tvm_dsm.settled"
"""An attribute of a model's layer: the positions of `StageGraph.settled`."""


def read_graph(func: tirx.PrimFunc) -> Graph:
    """Raises PatternError for a function whose shapes vary, or that changes an array after it has written it."""
    reader, body = _Reader(func), func.body.block.body
    blocks = [block for stmt in (body.seq if isinstance(body, tirx.SeqStmt) else [body]) for block in reader.read(stmt)]
    settled = [reader.params[int(i)] for i in func.attrs.get(SETTLED, ())]
    return Graph(reader.params, blocks, list(reader.nests.values()), settled)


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
        self._is_large = max(map(size_of, self._buffers)) > MAX_ELEMENTS

    def read(self, stmt: tirx.Stmt) -> list[Block]:
        try:
            found = list(leaves(stmt))
            if not all(isinstance(leaf, s_tir.SBlockRealize) for leaf, _ in found):
                raise PatternError("it has statements outside of blocks")
            if not found[1:] and (scatter := self._scatter(self.nests[found[0][0]])):
                return scatter
            blocks = [Definition.of(self.nests[leaf], self._is_large) for leaf, _ in found]
            for block in blocks:
                self._check_whole_sums(block, blocks)
            return list(blocks)
        except PatternError as error:
            return [self._opaque(stmt, str(error))]

    def _scatter(self, nest: Nest) -> list[Block]:
        """If the block puts what the function has worked out at places that an array names, in a parameter."""
        body = nest.block.body
        store = body.then_case if isinstance(body, tirx.IfThenElse) else body
        if not isinstance(store, tirx.BufferStore) or nest.reduced or nest.block.match_buffers:
            return []
        indices, out, axes = list(store.indices), store.buffer, [(each.var, each.dom.extent) for each in nest.spatial]
        sources = [load.source for load in find([store.value, *indices], tvm.ir.TensorLoad)]
        is_plain = body.same_as(store) or tvm_ffi.structural_equal(body, guarded(out, indices, store.value))
        is_closed = all(var in self._buffers or contains(dict(axes), var) for var in find(store, tvm.ir.Var))
        is_update = find(indices, tvm.ir.TensorLoad) and contains(self.params, out) and not contains(sources, out)
        if not (is_plain and is_closed and is_update and axes) or all(contains(self.params, each) for each in sources):
            return []
        check_coverage(nest)
        axes = [(var, int(extent)) for var, extent in axes]
        values = tirx.decl_buffer([each.dom.extent for each in nest.spatial], dtype_of(out), out.name, layout=None)
        dense = Definition(f"{nest.name}_values", values, axes, [var for var, _ in axes], store.value)
        return [dense, Scatter.of(nest.name, out, axes, indices, values)]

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
    if not size_of(buffer):
        raise PatternError(f"{buffer.name} is empty")
