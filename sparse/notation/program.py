"""Several statements over one pattern, with each reduction explicit."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from tvm_dsm.errors import ExpressionError
from tvm_dsm.runtime.signature import Param, Shape

from .parser import Access, Apply, Node, accesses, free_accesses, free_indices, parse, spelled
from .product import ENTRIES, EntryOrder, SparseProduct, extents_of


@dataclass(frozen=True)
class Statement:
    """An array over the entries is read as `on(A, array)`, so whatever depends on the pattern holds the matrix."""

    output: Access
    value: Node

    def __str__(self) -> str:
        return f"{spelled(self.output)} = {spelled(self.value)}"


@dataclass(eq=False)
class Program:
    """An extent that is one of the sparse operand's is named `axis0`, `axis1` and so on."""

    sparse_name: str
    dtype: str
    entry_order: EntryOrder
    sparse_shape: tuple[int, ...]
    shapes: dict[str, Shape] = field(default_factory=dict)
    """With an extent for each index."""
    entry_axes: dict[str, int] = field(default_factory=dict)
    """Where the sparse operand's indices start, in each array that has one axis over the entries for them."""
    params: list[tuple[str, str]] = field(default_factory=list)
    """The name and the role of each."""
    exact: list[str] = field(default_factory=list)
    """The intermediates that are stored as they were worked out, so that they can be compared."""
    statements: list[Statement] = field(default_factory=list)
    is_linear = False

    @staticmethod
    def of(product: SparseProduct) -> "Program":
        program = Program(product.sparse_name, product.dtype, product.entry_order, product.sparse_shape)
        extents: dict[str, int | str] = {**product.extents, **product.varying}
        output = product.output
        for each in (product.sparse, *product.dense_operands, output):
            program.shapes[each.name] = tuple(extents[index] for index in each.indices)
        program.entry_axes = {output.name: product.output_axes().index(None)} if product.shows_entries else {}
        program.params = [*((each.name, "input") for each in product.dense_operands), (output.name, "output")]
        program.statements = [Statement(output, product.value)]
        program.name_sparse_axes()
        return program

    def copy(self) -> "Program":
        """With no statements."""
        tables = dict(self.shapes), dict(self.entry_axes), list(self.params), list(self.exact)
        return Program(self.sparse_name, self.dtype, self.entry_order, self.sparse_shape, *tables)

    @property
    def text(self) -> str:
        return "; ".join(map(str, self.statements))

    @property
    def sizes(self) -> dict[str, int]:
        return {f"axis{i}": extent for i, extent in enumerate(self.sparse_shape)}

    @property
    def sum_dtype(self) -> str:
        return "float64" if self.dtype == "float64" else "float32"

    @property
    def shows_entries(self) -> bool:
        return any(name in self.entry_axes for name, _ in self.params)

    @property
    def sums_repeats(self) -> bool:
        return self.entry_order != "apart"

    def named(self, *roles: str) -> list[str]:
        return [name for name, role in self.params if role in roles]

    def array_shape(self, name: str) -> Shape:
        shape, at = self.shapes[name], self.entry_axes.get(name)
        return shape if at is None else (*shape[:at], ENTRIES, *shape[at + len(self.sparse_shape) :])

    def dtype_of(self, name: str) -> str:
        """An intermediate is rounded only if it is a matrix, as a product or a gather would read it again and again."""
        is_wide = name in self.entry_axes or name in self.exact or len(self.shapes[name]) < 2
        is_ours = name != self.sparse_name and name not in dict(self.params)
        return "float32" if is_wide and is_ours and self.dtype != "float64" else self.dtype

    def param(self, name: str) -> Param:
        return Param(name, self.array_shape(name), self.dtype_of(name), dict(self.params).get(name, "output"))  # type: ignore[arg-type]

    def extents(self, *nodes: Node) -> dict[str, int | str]:
        return extents_of("", [each for node in nodes for each in accesses(node)], self.shapes)

    def pattern_of(self, node: Node) -> Access | None:
        """The use of the sparse operand that gives the expression one value at each entry."""
        uses = (x for x, bound in free_accesses(node) if x.name == self.sparse_name and bound.isdisjoint(x.indices))
        return next(uses, None)

    def read(self, access: Access) -> Node:
        if (at := self.entry_axes.get(access.name)) is None:
            return access
        stored = access.indices[at : at + len(self.sparse_shape)]
        return Apply("on", (replace(access, name=self.sparse_name, indices=stored), access), access.at)

    def fresh(self, hint: str) -> str:
        return next(name for n in range(len(self.shapes) + 1) if (name := hint + f"_{n}" * bool(n)) not in self.shapes)

    def like(self, hint: str, other: str) -> str:
        """Declares an array of the same shape."""
        self.shapes[name := self.fresh(hint)] = self.shapes[other]
        self.entry_axes |= {name: self.entry_axes[other]} if other in self.entry_axes else {}
        return name

    def let(self, hint: str, value: Node, *, exact: bool = False) -> Node:
        """Adds a statement for an intermediate, and gives its use. The sparse operand's indices come first."""
        name, pattern, extents = self.fresh(hint), self.pattern_of(value), self.extents(value)
        first = [each.indices for each in accesses(value) if each.name == self.sparse_name][:1]
        stored = [i for each in ([pattern.indices] if pattern else first) for i in each if i in free_indices(value)]
        indices = tuple(dict.fromkeys([*stored, *free_indices(value)]))
        self.shapes[name] = tuple(extents[index] for index in indices)
        self.entry_axes |= {name: 0} if pattern else {}
        self.exact += [name] * exact
        self.statements.append(Statement(Access(name, indices), value))
        return self.read(Access(name, indices))

    def name_sparse_axes(self) -> None:
        """Each axis that shares an index with one of the sparse operand's takes its name."""
        names = {(self.sparse_name, i): name for i, name in enumerate(self.sizes)}
        uses = [[each.output, *accesses(each.value)] for each in self.statements]
        groups = [
            [(each.name, i) for each in own for i, other in enumerate(each.indices) if other == index]
            for own in uses
            for index in {i for each in own for i in each.indices}
        ]
        before: dict[tuple[str, int], str] = {}
        while before != names:
            before = dict(names)
            for group in (each for each in groups if not names.keys().isdisjoint(each)):
                names |= dict.fromkeys(group, min(names[axis] for axis in group if axis in names))
        for name, shape in self.shapes.items():
            self.shapes[name] = tuple(names.get((name, i), extent) for i, extent in enumerate(shape))

    def only_needed(self) -> "Program":
        """Without the statements that no result needs."""
        kept, needed = self.copy(), set(self.named("output", "inout"))
        for statement in reversed(self.statements):
            if statement.output.name in needed:
                kept.statements.insert(0, statement)
                needed.update(each.name for each in accesses(statement.value))
        return kept

    def with_sparse_shape(self, shape: tuple[int, ...]) -> "Program":
        resized = replace(self, sparse_shape=shape)
        if tuple(resized.sizes[str(name)] for name in self.shapes[self.sparse_name]) != shape:
            raise ExpressionError(f"The program needs a square matrix, and this one is {shape}.")
        return resized

    def to_json(self) -> str:
        return json.dumps(vars(self) | {"statements": list(map(str, self.statements))})

    @staticmethod
    def from_json(text: str) -> "Program":
        fields = json.loads(text)
        fields["sparse_shape"], fields["params"] = tuple(fields["sparse_shape"]), list(map(tuple, fields["params"]))
        fields["shapes"] = {name: tuple(shape) for name, shape in fields["shapes"].items()}
        fields["statements"] = [Statement(*parse(each, is_ours=True)) for each in fields["statements"]]
        return Program(**fields)


def differs_by_entry(node: Node, pattern: Access) -> bool:
    """Whether an array of its values would be as large as the matrix, were that dense."""
    return len(set(pattern.indices) & set(free_indices(node))) >= min(2, len(pattern.indices))


def is_load(node: Node) -> bool:
    return isinstance(node, Access) or (isinstance(node, Apply) and node.op == "on" and is_load(node.args[1]))


def product_of(factors: Iterable[Node]) -> Node:
    flat = [x for each in factors for x in (each.args if isinstance(each, Apply) and each.op == "*" else [each])]
    return Apply("*", tuple(flat)) if flat[1:] else flat[0]


def factors_of(node: Node) -> Sequence[Node]:
    return node.args if isinstance(node, Apply) and node.op == "*" else [node]
