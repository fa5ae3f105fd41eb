"""A statement with several sparse operands as a sum of terms, each a product of entries and of dense factors."""

import itertools
import math
from collections.abc import Collection
from dataclasses import dataclass

from .parser import Access, Apply, IndexReduction, Node, Number, accesses, free_indices, mistake, walk
from .program import product_of

_MOST_TERMS = 32


@dataclass(frozen=True)
class Term:
    sparse: tuple[Access, ...] = ()
    dense: tuple[Node, ...] = ()
    divisors: tuple[Node, ...] = ()

    def __mul__(self, other: "Term") -> "Term":
        return Term(self.sparse + other.sparse, self.dense + other.dense, self.divisors + other.divisors)

    @property
    def stored(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(index for each in self.sparse for index in each.indices))

    @property
    def dense_indices(self) -> tuple[str, ...]:
        return free_indices(Apply("*", self.dense + self.divisors))

    def value(self, *entries: Node) -> Node:
        """With these in the place of its sparse factors."""
        node = product_of([*entries, *self.dense])
        return Apply("/", (node, product_of(self.divisors))) if self.divisors else node


def terms_of(text: str, output: Access, value: Node, sparse: Collection[str]) -> list[Term]:
    """An index that the left side lacks is summed in each term on its own."""

    def expanded(node: Node) -> list[Term]:
        if not any(each.name in sparse for each in accesses(node)):
            return [Term(dense=(node,))]
        if isinstance(node, Access):
            return [Term((node,))]
        assert not isinstance(node, Number)
        if isinstance(node, IndexReduction) or node.op not in ("+", "-", "*", "/", "neg"):
            raise mistake(
                text, node.at, f"Several sparse operands have only + - and *. Take {node.op} in a statement of its own."
            )
        parts, minus = [expanded(each) for each in node.args], Term(dense=(Number(-1.0),))
        if node.op == "/":
            if any(each.sparse for each in parts[1]):
                raise mistake(text, node.at, "A division by a sparse operand would divide by its zeros.")
            parts[1] = [Term(divisors=node.args[1:])]
        if node.op in "*/":
            products = itertools.islice(itertools.product(*parts), _MOST_TERMS + 1)
            found = [math.prod(each, start=Term()) for each in products]
        else:
            found = [*itertools.chain(*parts[:-1]), *(x if node.op == "+" else x * minus for x in parts[-1])]
        if len(found) > _MOST_TERMS:
            raise mistake(text, node.at, f"This has over {_MOST_TERMS} terms. Name a part of it with let.")
        return found

    for term in (terms := expanded(value)):
        for access in (output, *term.sparse):
            if len(set(access.indices)) < len(access.indices):
                raise mistake(text, access.at, f"{access.name} repeats an index, which only a dense operand may do.")
        known = {*term.stored, *output.indices}
        for node in walk(Apply("*", term.dense + term.divisors)):
            if isinstance(node, IndexReduction) or (isinstance(node, Access) and set(node.indices) - known):
                raise mistake(
                    text, node.at, "Beside several sparse operands, a dense sum needs a statement of its own."
                )
    return terms
