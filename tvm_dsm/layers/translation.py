"""A model's graph as blocks. An operator that it does not understand only has arrays that it reads and writes."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import tvm
from tvm import tirx

from ..ir.definitions import Block, Definition, Opaque, Scatter, shape_of, size_of
from ..ir.expressions import cast, dtype_of, flatten, is_float, unflatten, with_loads
from ..ir.graph import Graph
from ..ir.loops import Buffer, Expr, contains
from .operators import PROBE, Operator, array

Order = tuple[int, ...]
"""A tensor's axes as they lie in memory, the slowest first. It is empty for the plain order."""
CHANNELS_LAST = (0, 2, 3, 1)


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor of the framework. If its leading extents vary, its buffer is a matrix."""

    buffer: Buffer
    origin: Any
    """What holds it in the framework's graph, if anything does."""
    shape: tuple[Any, ...]
    """An extent that is no int is known only at run time."""
    order: Order = ()

    @property
    def varies(self) -> bool:
        return not all(isinstance(extent, int) for extent in self.shape)

    @property
    def dtype(self) -> str:
        return dtype_of(self.buffer)

    @property
    def restoring(self) -> list[int]:
        """The permutation that takes its buffer's axes back to its own."""
        return sorted(range(len(self.order)), key=self.order.__getitem__)


class Translation:
    def __init__(self) -> None:
        self._blocks: list[Block] = []
        self._inputs: list[Buffer] = []
        self._images: dict[Value, Value] = {}
        self.values: dict[Buffer, Value] = {}
        self.products: dict[Buffer, Any] = {}
        """The origin of each product's sums."""
        self.with_rows: set[Buffer] = set()
        self.updated: dict[Buffer, Value] = {}
        """For the result of a write in place, the tensor that it is."""

    def opaque(self, reads: Sequence[Value], origin: Any, shape: Sequence[Any], dtype: str, order: Order = ()) -> Value:
        """What the framework computes. It need not be a tensor, and then has no `dtype`."""
        made = self._value(origin, shape, dtype or "uint8", order)
        if reads:
            sources = tuple(dict.fromkeys(each.buffer for each in reads))
            self._blocks.append(Opaque("other", None, sources, (made.buffer,), "it is not understood"))
        else:
            self._inputs.append(made.buffer)
        return made

    def number(self, number: float, dtype: str, origin: Any) -> Value:
        made = self._value(origin, (), dtype)
        self._blocks.append(Definition("number", made.buffer, [], [], tirx.const(number, dtype)))
        return made

    def table(self, numbers: np.ndarray, origin: Any) -> Value | None:
        """A few small integers, such as the shifts that unpack a word, as the fields of one number."""
        if numbers.dtype.kind != "i" or not 1 < numbers.size <= 8 or numbers.min() < 0 or numbers.max() > 63:
            return None
        made = self._value(origin, numbers.shape, numbers.dtype.name)
        axes = [(tvm.ir.Var("i", "int64"), extent) for extent in numbers.shape]
        at, fields = [var for var, _ in axes], sum(int(n) << 6 * i for i, n in enumerate(numbers.flat))
        value = cast("int64", fields) >> 6 * flatten(at, numbers.shape) & 63
        self._blocks.append(Definition("table", made.buffer, axes, at, cast(made.dtype, value)))
        return made

    def named(self, x: Value, origin: Any) -> Value:
        """One of an operator's several results, once the framework has a name for it."""
        if self.values[x.buffer].origin is None:
            self.values[x.buffer] = replace(x, origin=origin)
        return self.values[x.buffer]

    def view(self, x: Value, origin: Any, shape: Sequence[Any]) -> Value | None:
        """The same elements in the same order. Where the rows vary, the last axis must stay."""
        if x.varies == all(isinstance(extent, int) for extent in shape) or 0 in shape:
            return None
        if x.varies and not (isinstance(shape[-1], int) and isinstance(x.shape[-1], int) and shape[-1] == x.shape[-1]):
            return None
        made = self._value(origin, shape, x.dtype)
        extents = shape_of(made.buffer)
        axes = [(tvm.ir.Var("i", "int64"), extent) for extent in extents]
        at = [var for var, _ in axes]
        source = at if x.varies else _stored(_reshaped(at, extents, x.shape), x.order)
        self._blocks.append(Definition("view", made.buffer, axes, at, tirx.BufferLoad(x.buffer, source)))
        return made

    def apply(
        self,
        op: Operator,
        inputs: Sequence[Value],
        results: Sequence[tuple[Any, Sequence[Any]]],
        order: Order = (),
        of: Any = None,
    ) -> list[Value]:
        """`results` has the origin and the shape of each. Elementwise work on an image keeps its channels last.

        `of` is the origin of its products, if not that of its first result.
        """
        if any(each.order == CHANNELS_LAST and each.shape == tuple(results[0][1]) for each in inputs):
            order = CHANNELS_LAST
        made = [
            self._value(origin, shape, dtype_of(own), order if len(order) == len(shape) else ())
            for own, (origin, shape) in zip(op.outputs, results, strict=True)
        ]
        pairs = zip([*op.inputs, *op.outputs], [*inputs, *made], strict=True)
        known = {own: (value.buffer, value.order) for own, value in pairs}

        def element(own: Buffer, indices: Sequence[Expr]) -> Expr:
            if own not in known:
                inner = order if len(order) == len(own.shape) else ()
                known[own] = array(str(own.name), _stored(list(own.shape), inner), dtype_of(own)), inner
                self.with_rows.update([known[own][0]] * contains(op.with_rows, own))
            return tirx.BufferLoad(known[own][0], _stored(list(indices), known[own][1]))

        for block in op.blocks:
            own, value = (
                element(block.buffer, block.indices),
                with_loads(block.value, lambda x: element(x.source, x.indices)),
            )
            self._blocks.append(replace(block, buffer=own.source, indices=list(own.indices), value=value))
        self.products |= {known[own][0]: results[0][0] if of is None else of for own in op.products}
        return made

    def convolution(self, op: Operator, inputs: Sequence[Value], origin: Any, shape: Sequence[Any]) -> Value:
        """Of an NCHW image and OIHW weights. Both get their channels last, as do its terms and its result."""
        images = [self._as_image(each) for each in inputs[:2]]
        turn = int(images[0].shape[1] > 1)
        blocks = [replace(each, summed=[*each.summed[turn:], *each.summed[:turn]]) for each in op.blocks]
        return self.apply(replace(op, blocks=blocks), [*images, *inputs[2:]], [(origin, shape)], CHANNELS_LAST)[0]

    def scatter(self, old: Value, axis: int, places: Value, rows: Value, origin: Any) -> Value:
        """`old` with `rows` written in place. `places` broadcasts to them, and has their indices along the axis."""
        made, dense = self._value(origin, old.shape, old.dtype), array("rows", rows.shape, old.dtype)
        axes = [(tvm.ir.Var("i", "int64"), extent) for extent in rows.shape]
        at = [var for var, _ in axes]
        self._blocks.append(Definition("rows", dense, axes, at, rows.buffer[tuple(_stored(at, rows.order))]))
        own = [var if extent > 1 else cast("int64", 0) for var, extent in zip(at, places.shape, strict=True)]
        place = cast("int64", places.buffer[tuple(_stored(own, places.order))])
        self._blocks.append(Scatter.of("scatter", made.buffer, axes, [*at[:axis], place, *at[axis + 1 :]], dense))
        self.updated[made.buffer] = old
        return made

    def graph(self, outputs: Sequence[Value]) -> Graph:
        """What is opaque counts as an output too, since it may have effects."""
        needed = [each.buffer for each in outputs] + [b.writes[0] for b in self._blocks if isinstance(b, Opaque)]
        needed += self._shared_sums()
        end = Opaque("end", None, tuple(dict.fromkeys(needed)), (array("end", [1], "uint8"),), "it is the end")
        return Graph([*self._inputs, *end.writes], [*self._blocks, end])

    def _shared_sums(self) -> list[Buffer]:
        """Such as that of a model's embeddings. The framework makes it as it makes its terms, for all of its users."""
        definitions = [block for block in self._blocks if isinstance(block, Definition)]
        users, ours, found = Counter(each for block in definitions for each in block.reads), set[Buffer](), []
        terms: dict[Buffer, int] = {}
        for block in definitions:
            terms[block.buffer] = sum(terms.get(each, 1) for each in block.reads if size_of(each) > 1)
            if block.summed or not ours.isdisjoint(block.reads):
                ours.add(block.buffer)
            elif min(terms[block.buffer], users[block.buffer]) > 1 and is_float(dtype_of(block.buffer)):
                terms[block.buffer] = 1
                found += [block.buffer] * (block.buffer in self.values)
        return found

    def _as_image(self, x: Value) -> Value:
        if x.order != CHANNELS_LAST and x not in self._images:
            self._images[x] = self.opaque([x], x.origin, x.shape, x.dtype, CHANNELS_LAST)
        return self._images.get(x, x)

    def _value(self, origin: Any, shape: Sequence[Any], dtype: str, order: Order = ()) -> Value:
        if varies := not all(isinstance(extent, int) for extent in shape):
            order = ()
        extents = [PROBE, shape[-1] if isinstance(shape[-1], int) else 1] if varies else _stored(list(shape), order)
        made = Value(array("array", extents, dtype), origin, tuple(shape), order)
        self.values[made.buffer] = made
        self.with_rows.update([made.buffer] * varies)
        return made


def _stored(items: list[Any], order: Order) -> list[Any]:
    return [items[axis] for axis in order] if order else items


def _reshaped(at: list[Expr], shape: Sequence[int], source: Sequence[int]) -> list[Expr]:
    """Axes that both shapes end with keep their indices, so that runs of views stay simple."""
    if shape and source and shape[-1] == source[-1]:
        return [*_reshaped(at[:-1], shape[:-1], source[:-1]), at[-1]]
    if math.prod(source) == 1:
        return [cast("int64", 0)] * len(source)
    return unflatten(cast("int64", flatten(at, shape)), source)
