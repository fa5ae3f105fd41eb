"""The parts of a translated graph that get a function of their own."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from ..codegen.stock.numerics import in_float32
from ..dense.names import in_words
from ..dense.partition import Part, partition
from ..dense.recognition import stages_of, too_large
from ..errors import PatternError
from ..ir.definitions import Block, Definition, Opaque, function_of, shape_of, size_of
from ..ir.expressions import cast, dtype_of, with_loads
from ..ir.loops import Buffer, Expr
from ..ir.reading import SETTLED, read_graph
from ..ir.stages import Contraction
from .operators import PROBE, array
from .translation import Translation, Value


@dataclass(frozen=True, eq=False)
class Layer:
    name: str
    func: tirx.PrimFunc
    """It takes the inputs and then the outputs, perhaps in other shapes. Rows that vary are its variable."""
    inputs: list[Value]
    outputs: list[Value]
    part: Part
    products: list[Any]
    """Their origins."""
    updated: dict[Value, Value]
    """The outputs that it writes in place, each with the tensor that it is."""

    @property
    def weights(self) -> list[Value]:
        return [each for each in self.inputs if each.buffer in _weights(self.part)]

    def __str__(self) -> str:
        return self.name


def find_layers(translation: Translation, outputs: Sequence[Value], is_settled: Callable[[Value], bool]) -> list[Layer]:
    """In order: the parts that our kernels take, other products, and what uses arrays that the framework lacks.

    Weights that no layer writes, and that the framework says are settled, are loaded while the launch before runs.
    """
    graph = translation.graph(outputs)
    if not any(isinstance(block, Definition) and block.summed for block in graph.writers.values()):
        return []
    found, functions, made = [], dict[Any, tirx.PrimFunc](), set[Buffer]()
    large = too_large(stages := stages_of(graph))
    for part in partition(stages, _stored_elements):
        blocks = [block for stage in part.stages for block in stage.blocks]
        if isinstance(blocks[0], Opaque) or any(each in large for each in part.stages):
            continue
        products = [translation.products[b.writes[0]] for b in blocks if b.writes[0] in translation.products]
        ends = [*part.stages[0].reads, *part.stages[-1].writes]
        if part.reason and not products and all(_value(translation, each).origin is not None for each in ends):
            continue
        values, count = [_value(translation, each) for each in part.arrays], len(part.stages[-1].writes)
        with_rows, weights = tuple(each in translation.with_rows for each in part.arrays), _weights(part) - made
        settled = tuple(i for i, each in enumerate(values) if each.buffer in weights and is_settled(each))
        try:
            if (key := (tvm_ffi.structural_hash(part.func), with_rows, settled)) not in functions:
                func = _function(part, with_rows, translation)
                functions[key] = func.with_attr(SETTLED, settled) if settled and not any(with_rows) else func
        except PatternError:
            continue
        made.update(part.stages[-1].writes)
        inputs, results, name = values[:-count], values[-count:], _name(part, bool(products), any(with_rows))
        updated = {each: translation.updated[each.buffer] for each in results if each.buffer in translation.updated}
        found.append(Layer(name, functions[key], inputs, results, part, list(dict.fromkeys(products)), updated))
    return found


def runnable(layers: Sequence[Layer]) -> list[Layer]:
    """Those whose inputs the framework or another of them gives."""
    kept, made = list[Layer](), set[Buffer]()
    for layer in layers:
        if all(each.origin is not None or each.buffer in made for each in layer.inputs):
            kept.append(layer)
            made.update(each.buffer for each in layer.outputs)
    return kept


def _weights(part: Part) -> set[Buffer]:
    stages = [stage for stage in part.stages if isinstance(stage, Contraction)]
    return {matrix.buffer for stage in stages for each in stage.weights for matrix in each.parts}


def _value(translation: Translation, buffer: Buffer) -> Value:
    shape = (None, *shape_of(buffer)[1:]) if buffer in translation.with_rows else shape_of(buffer)
    return translation.values.get(buffer) or Value(buffer, None, shape)


def _stored_elements(func: tirx.PrimFunc) -> float:
    """Where a run of products can be cut in several ways, the widest results stay inside a chain."""
    return size_of(func.params[-1])


def _name(part: Part, has_product: bool, varies: bool) -> str:
    if part.reason:
        sums = [block for block in part.stages[0].blocks if isinstance(block, Definition) and block.summed]
        out = (sums[-1] if sums else part.stages[0].blocks[-1]).writes[0]
        shape = ", ".join(["any", *map(str, shape_of(out)[1:])] if varies else map(str, shape_of(out)))
        return f"{'product' if has_product else 'work'} that gives {dtype_of(part.arrays[-1])} [{shape}]"
    words = in_words(part.stages).rpartition(": ")[2]
    products = [stage for stage in part.stages if isinstance(stage, Contraction)]
    dtype = products[0].x.dtype if products else dtype_of(part.arrays[-1])
    return f"{words.replace(f', {PROBE} rows', ', any rows') if varies else words}, {dtype}"


def _function(part: Part, with_rows: Sequence[bool], translation: Translation) -> tirx.PrimFunc:
    """Raises PatternError if its rows vary, and are not the first axis of all that has them."""
    blocks: list[Any]
    if part.reason:
        params, blocks = list(part.arrays), list(part.stages[0].blocks)
        varying = translation.with_rows
    else:
        graph = read_graph(part.func)
        params, blocks = graph.params, list(graph.writers.values())
        varying = {param for param, flag in zip(params, with_rows, strict=True) if flag}
        varying |= {block.buffer for block in blocks if varying}
        if products := [stage for stage in part.stages if isinstance(stage, Contraction)]:
            blocks = [_unrounded(block, products[0].x.dtype) for block in blocks]
    if any(with_rows):
        params, blocks = _with_any_rows(params, blocks, varying)
    return function_of(params, blocks).with_attr(dict(part.func.attrs))


def _unrounded(block: Block, dtype: str) -> Block:
    """A framework rounds after each operator. A layer rounds only what it stores, and casts to other types."""

    def keep(outer: Expr) -> Expr:
        inner = outer.value
        is_round_trip = isinstance(inner, tirx.Cast) and dtype_of(inner) == dtype
        return cast(dtype_of(outer), inner.value) if is_round_trip else outer

    if not isinstance(block, Definition) or block.summed or block.only_moves:
        return block
    value = tvm_ffi.structural_map(in_float32(block.value), (tirx.Cast, keep))
    return replace(block, value=cast(dtype_of(block.buffer), value))


def _with_any_rows(params: list[Buffer], blocks: list[Definition], varying: set[Buffer]) -> tuple[list, list]:
    rows, used = tvm.ir.Var("rows", "int64"), [*params, *(block.buffer for block in blocks)]
    new = {each: array(str(each.name), [rows, *shape_of(each)[1:]], dtype_of(each)) for each in used if each in varying}
    firsts = [shape_of(each)[0] for each in new] + [
        block.axes[0][1] if block.axes else 0 for block in blocks if block.buffer in new
    ]
    if set(firsts) != {PROBE} or any(b.buffer not in new and not new.keys().isdisjoint(b.reads) for b in blocks):
        raise PatternError("its rows vary, and it does not treat them alike")

    def moved(block: Definition) -> Definition:
        value = with_loads(block.value, lambda x: tirx.BufferLoad(new.get(x.source, x.source), list(x.indices)))
        return replace(block, buffer=new[block.buffer], axes=[(block.axes[0][0], rows), *block.axes[1:]], value=value)

    return [new.get(each, each) for each in params], [moved(b) if b.buffer in new else b for b in blocks]
