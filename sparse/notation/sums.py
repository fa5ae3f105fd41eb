"""Where the sums that an expression leaves implicit go, and what they may hold."""

from dataclasses import replace

from .parser import (
    Access,
    Apply,
    IndexReduction,
    Node,
    accesses,
    children,
    free_accesses,
    free_indices,
    mapped,
    mistake,
    rebuilt,
    walk,
)

_KEEP_ZERO = ("neg", "abs", "gelu", "leaky_relu", "relu", "silu", "sqrt", "tanh")


def vanishes(node: Node, sparse: Access, *, at_zeros: bool = False) -> bool:
    """Whether the expression is zero wherever the sparse operand has no entry, or also where an entry is zero."""
    if not isinstance(node, Apply):
        return node == sparse
    zero = [vanishes(arg, sparse, at_zeros=at_zeros) for arg in node.args]
    if node.op == "on":
        return zero[1] or (zero[0] and not at_zeros)
    return any(zero) if node.op == "*" else zero[0] if node.op in ("/", *_KEEP_ZERO) else len(zero) == 2 and all(zero)


def is_linear(node: Node, sparse: Access) -> bool:
    """Whether its value for a sum of two matrices is the sum of its values."""
    if not isinstance(node, Apply):
        return node == sparse
    holders = [arg for arg in node.args if sparse in accesses(arg)]
    allowed = {"*": holders[:1], "/": node.args[:1], "neg": node.args, "+": node.args, "-": node.args}.get(node.op, ())
    return bool(holders) and holders == list(allowed) and all(is_linear(each, sparse) for each in holders)


def _holds(node: Node, sparse: Access) -> bool:
    """Outside of any reduction over its entries."""
    return any(access == sparse and bound.isdisjoint(sparse.indices) for access, bound in free_accesses(node))


def _uses(node: Node, indices: tuple[str, ...]) -> int:
    return sum(
        index in indices for access, bound in free_accesses(node) for index in access.indices if index not in bound
    )


class ImplicitSums:
    """Puts each missing index on the smallest subexpression that holds all its uses, or on an explicit reduction."""

    def __init__(self, text: str, output: Access, sparse: Access, value: Node) -> None:
        self._text, self._sparse, self._value = text, sparse, value
        self._missing = [index for index in free_indices(value) if index not in output.indices]

    def placed(self) -> Node:
        stored = tuple(index for index in self._sparse.indices if index in self._missing)
        value = mapped(self._value, self._with_own_indices)
        for group in [(index,) for index in self._missing if index not in stored] + [stored] * bool(stored):
            value = self._place(value, group, group == stored) if _uses(value, group) else value
        for node in walk(value):
            if isinstance(node, IndexReduction) and not node.indices:
                raise mistake(self._text, node.at, f"{node.op} has no index to reduce: none is used only inside it.")
        return value

    def _with_own_indices(self, node: Node) -> Node:
        """One of the sparse operand runs over its entries. Another takes all that it uses, if none is its alone."""
        if not isinstance(node, IndexReduction) or node.indices:
            return node
        own = [index for index in self._missing if _uses(node, (index,))]
        if self._sparse in accesses(node):
            return replace(node, indices=tuple(index for index in self._sparse.indices if index in own))
        is_shared = all(_uses(node, (index,)) < _uses(self._value, (index,)) for index in own)
        return replace(node, indices=tuple(own)) if is_shared else node

    def _place(self, node: Node, group: tuple[str, ...], stored: bool) -> Node:
        parts = list(children(node))
        holders = [i for i, part in enumerate(parts) if _uses(part, group)]
        if isinstance(node, IndexReduction) and node.at and not stored and self._sparse not in accesses(node):
            if not any(
                isinstance(x, IndexReduction) and x.at and _uses(x, group) == _uses(node, group)
                for x in walk(node.body)
            ):
                return replace(node, indices=node.indices + group)
        if len(holders) == 1 and not (isinstance(node, Apply) and node.op == "on"):
            parts[holders[0]] = self._place(parts[holders[0]], group, stored)
            return rebuilt(node, parts)
        others: list[Node] = []
        if isinstance(node, Apply) and node.op == "*":
            others = [part for i, part in enumerate(parts) if i not in holders]
            node = replace(node, args=tuple(parts[i] for i in holders))
        if stored:
            self._check_sum(node, group)
        return (
            Apply("*", (IndexReduction("sum", node, group), *others)) if others else IndexReduction("sum", node, group)
        )

    def _check_sum(self, body: Node, group: tuple[str, ...]) -> None:
        name, at = self._sparse.name, self._sparse.at
        if not vanishes(body, self._sparse):
            raise mistake(
                self._text,
                at,
                f"The sum over {', '.join(group)} has terms where {name} stores nothing. Multiply them by {name}, "
                "or write sum(...) to take only the stored entries.",
            )
        for index in group:
            # The indices are summed together, which is the same only across factors.
            node = body
            while len(holders := [part for part in children(node) if _uses(part, (index,))]) == 1:
                linear = isinstance(node, Apply) and node.op in ("*", "neg", "/")
                if not linear or (isinstance(node, Apply) and node.op == "/" and holders[0] is not node.args[0]):
                    raise mistake(
                        self._text, at, f"The indices of {name} are summed at different places. Use two steps."
                    )
                node = holders[0]


def refuse_crossing(text: str, reduction: IndexReduction, sparse: Access) -> None:
    """Across these, an implicit sum over the entries could as well be meant as two."""
    for node in walk(reduction.body):
        holders = [part for part in children(node) if _holds(part, sparse)]
        if not isinstance(node, Apply) or not holders or node.op in ("+", "-", "neg", "on"):
            continue
        if node.op == "*":
            brackets = {access.bracket for access in accesses(node) if access == sparse}
            crossed = f"brackets that each hold {sparse.name}" if len(holders) > 1 and len(brackets) > 1 else None
        elif node.op == "/":
            crossed = f"a division by {sparse.name}" if _holds(node.args[1], sparse) else None
        else:
            crossed = f"{node.op} of {sparse.name}"
        if crossed:
            raise mistake(
                text,
                node.at,
                f"The sum over {', '.join(reduction.indices)} would cross {crossed}. Write sum(...) round the whole "
                "term for one sum over the entries, or use two steps for two sums.",
            )
