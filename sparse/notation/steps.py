"""Cuts a program into steps, each of which is one sparse product or one dense statement.

An intermediate is first put in the place of its one use, where that repeats no work. Then whatever one kernel cannot
do, or would do again and again, becomes an intermediate.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from .parser import (
    Access,
    Apply,
    IndexReduction,
    Node,
    accesses,
    children,
    free_indices,
    mapped,
    outermost,
    rebuilt,
    walk,
)
from .product import USUAL_EXTENT, SparseProduct, analyze, is_over_entries
from .program import Program, Statement, differs_by_entry, factors_of, is_load, product_of
from .sums import vanishes


@dataclass(frozen=True, eq=False)
class Step:
    statement: Statement
    arrays: tuple[str, ...]
    """The program's array for each parameter. The output may also be an input, which is read where it is written."""
    product: SparseProduct | None


def cut(program: Program, on_chip: Callable[[SparseProduct], bool] | None = None) -> tuple[Program, list[Step]]:
    """The program that it gives has the steps' intermediates too.

    With `on_chip`, a sparse product and the matrix product of its rows are one step wherever that accepts it.
    """
    whole = _inlined(_without_softmax(program.only_needed()), bool(on_chip))
    cutter = _Cutter(whole.copy(), on_chip)
    for statement in whole.statements:
        cutter.add(statement)
    return cutter.program, [_step(cutter.program, each) for each in cutter.program.statements]


def needs_steps(program: Program) -> bool:
    """Whether its one statement is more than a sparse product: it may have dense sums, but no matrix product."""
    (statement, *others), name = program.statements, program.sparse_name
    if others or program.named("inout") or not program.entry_axes.keys().isdisjoint(program.named("input")):
        return True
    reductions = [each for each in walk(statement.value) if isinstance(each, IndexReduction)]
    holders = [each for each in reductions if name in _names(each)]
    if holders[1:] or (holders and not is_over_entries(holders[0], name)):
        return True
    stored = {index for each in accesses(statement.value) if each.name == name for index in each.indices}
    dense = [set(free_indices(each)) for each in reductions if each not in holders]
    return any(own - stored and own & stored and not own >= stored for own in dense)


def _names(node: Node) -> list[str]:
    return [each.name for each in accesses(node)]


def _is_reduction(node: Node, *ops: str) -> bool:
    return isinstance(node, IndexReduction) and (not ops or node.op in ops)


def _without_softmax(old: Program) -> Program:
    """It joins the sum that is its one use. Otherwise each row's peak and total are passes of their own."""
    new, waiting = old.copy(), list(old.statements)
    while waiting:
        statement = waiting.pop(0)
        if not (isinstance(softmax := statement.value, IndexReduction) and softmax.op == "softmax"):
            new.statements.append(statement)
            continue
        users = [i for i, each in enumerate(waiting) for name in _names(each.value) if name == statement.output.name]
        is_let = statement.output.name not in dict(new.params)
        if is_let and len(users) == 1 and (mixed := _mixed(new, statement, waiting[users[0]])):
            waiting[users[0]] = mixed
            continue
        peak = new.let("peak", replace(softmax, op="max"), exact=True)
        power = Apply("exp", (Apply("-", (softmax.body, peak)),))
        total = new.let("total", replace(softmax, op="sum", body=power), exact=True)
        new.statements.append(Statement(statement.output, Apply("/", (power, total))))
    return new


def _mixed(program: Program, weights: Statement, user: Statement) -> Statement | None:
    (use,) = (each for each in accesses(user.value) if each.name == weights.output.name)
    own = _renamed(weights.value, dict(zip(weights.output.indices, use.indices, strict=True)))

    def joined(node: Node) -> Node:
        if not (isinstance(node, IndexReduction) and isinstance(own, IndexReduction) and node.op == "sum"):
            return node
        rest, stored = [x for x in factors_of(node.body) if x != program.read(use)], program.pattern_of(own.body)
        fits = rest and len(rest) < len(factors_of(node.body)) and set(node.indices) == set(own.indices)
        lanes = [i for i in user.output.indices if stored and i not in stored.indices][-1:]
        if not (fits and lanes and lanes[0] not in use.indices) or any(_is_reduction(x) for r in rest for x in walk(r)):
            return node
        return replace(node, op="mix", body=Apply("weighted", (own.body, product_of(rest))))

    value = mapped(user.value, joined)
    is_whole = any(_is_reduction(x, "mix") and set(free_indices(x)) == set(user.output.indices) for x in walk(value))
    return Statement(user.output, value) if is_whole and value != user.value else None


def _renamed(node: Node, names: dict[str, str]) -> Node:
    def rename(part: Node) -> Node:
        if isinstance(part, Access | IndexReduction):
            return replace(part, indices=tuple(names.get(index, index) for index in part.indices))
        return part

    return mapped(node, rename)


def _uses(node: Node, name: str, space: frozenset[str]) -> Iterator[tuple[Access, frozenset[str]]]:
    """Each with the indices for whose every value it is read. A softmax's score serves all of a row's columns."""
    if isinstance(node, Access) and node.name == name:
        yield node, space
    inner = space.union(node.indices) if isinstance(node, IndexReduction) else space
    for i, child in enumerate(children(node)):
        is_score = isinstance(node, Apply) and node.op == "weighted" and not i
        yield from _uses(child, name, frozenset(free_indices(child)) if is_score else inner)


def _inlined(program: Program, on_chip: bool) -> Program:
    """With `on_chip`, aggregated rows go into a matrix product too. Unless that is one step, they are cut out again."""
    statements, kept = list(program.statements), program.copy()
    while statements:
        first = statements.pop(0)
        name, reads = first.output.name, set(_names(first.value))
        uses = [
            (i, *use) for i, x in enumerate(statements) for use in _uses(x.value, name, frozenset(x.output.indices))
        ]
        is_number = not any(isinstance(x, IndexReduction) or getattr(x, "indices", ()) for x in walk(first.value))
        is_once = len(uses) == 1 and Counter(uses[0][1].indices) == Counter(uses[0][2])
        is_once |= on_chip and len(uses) == 1 and _is_aggregation(program, first, statements[uses[0][0]])
        is_whole = set(free_indices(first.value)) == set(first.output.indices)
        is_stale = not reads.isdisjoint(each.output.name for each in statements[: uses[-1][0] if uses else 0])
        if (
            name in (*dict(program.params), *program.exact)
            or is_stale
            or not (is_whole and (is_number or is_once or is_load(first.value)))
        ):
            kept.statements.append(first)
            continue
        for i, use, _ in uses:
            statements[i] = _with_value(statements[i], use, first)
    return kept


def _is_aggregation(program: Program, statement: Statement, user: Statement) -> bool:
    """Whether it reduces entries and nothing else, for a dense statement."""
    sums, name = [each for each in walk(statement.value) if _is_reduction(each)], program.sparse_name
    return bool(sums) and all(is_over_entries(each, name) for each in sums) and name not in _names(user.value)


def _with_value(user: Statement, use: Access, definition: Statement) -> Statement:
    taken = {index for each in (user.output, *accesses(user.value)) for index in each.indices}
    names = dict(zip(definition.output.indices, use.indices, strict=True))
    for index in dict.fromkeys(i for each in accesses(definition.value) for i in each.indices if i not in names):
        names[index] = next(new for n in range(len(taken) + 1) if (new := index + str(n) * bool(n)) not in taken)
        taken.add(names[index])
    value = _renamed(definition.value, names)
    return Statement(user.output, mapped(user.value, lambda node: value if node == use else node))


class _Cutter:
    def __init__(self, program: Program, on_chip: Callable[[SparseProduct], bool] | None) -> None:
        self.program, self._name, self._on_chip = program, program.sparse_name, on_chip

    def add(self, statement: Statement) -> None:
        output, program = statement.output, self.program
        if self._on_chip and self._added_whole(statement):
            return
        value = mapped(statement.value, self._in_best_order)
        over_entries = [each for each in outermost(value) if is_over_entries(each, self._name)]
        fitting = [each for each in over_entries if set(free_indices(each)) == set(output.indices)]
        if program.pattern_of(value):
            value = self._at_entries(value)
        elif fitting and (own := self._row_by_row(fitting[0])) == fitting[0]:
            value = self._epilogue(value, own)
        else:
            value = self._dense(value)
        is_read_elsewhere = any(
            use != output or space != set(output.indices)
            for use, space in _uses(value, output.name, frozenset(output.indices))
        )
        if is_read_elsewhere:
            program.statements.append(Statement(new := replace(output, name=program.like("new", output.name)), value))
            value = program.read(new)
        program.statements.append(Statement(output, value))

    def _added_whole(self, statement: Statement) -> bool:
        """Whether it is a layer that `on_chip` takes. Its other reductions are then steps before it."""
        value, trial = mapped(statement.value, self._gathering_first), _Cutter(self.program.copy(), None)
        layers = [each for each in outermost(value) if not is_over_entries(each, self._name)]
        layer = next((each for each in layers if self._name in _names(each)), None)
        sums = (each for each in outermost(layer.body) if is_over_entries(each, self._name)) if layer else ()
        inner = [each for each in sums if len(free_indices(each)) == 2]
        if not (layer and inner) or statement.output.name in _names(layer) or trial.program.pattern_of(value):
            return False
        own = replace(layer, body=trial._epilogue(layer.body, inner[0]))
        whole = Statement(statement.output, trial._around(value, layer, own))
        is_read_elsewhere = any(x.name == whole.output.name and x != whole.output for x in accesses(whole.value))
        product = _step(trial.program, whole).product
        if is_read_elsewhere or not (product and self._on_chip and self._on_chip(product)):
            return False
        statements = [*self.program.statements, *trial.program.statements, whole]
        vars(self.program).update(vars(trial.program), statements=statements)
        return True

    def _around(self, node: Node, old: Node, new: Node) -> Node:
        if _is_reduction(node):
            return new if node == old else self._apart(node)
        return rebuilt(node, [self._around(child, old, new) for child in children(node)])

    def _gathering_first(self, node: Node) -> Node:
        return self._in_best_order(node, always=True)

    def _apart(self, node: Node) -> Node:
        use = self.program.let("part", node)
        self.add(self.program.statements.pop())
        return use

    def _epilogue(self, node: Node, kept: Node) -> Node:
        if node == kept:
            return rebuilt(node, [self._at_entries(children(node)[0])])
        return (
            self._apart(node)
            if _is_reduction(node)
            else rebuilt(node, [self._epilogue(x, kept) for x in children(node)])
        )

    def _at_entries(self, node: Node, pattern: Access | None = None) -> Node:
        """A sum stays if it differs from entry to entry."""
        pattern = pattern or self.program.pattern_of(node)
        assert pattern
        if _is_reduction(node) and (is_over_entries(node, self._name) or not differs_by_entry(node, pattern)):
            return self._apart(node)
        return rebuilt(node, [self._at_entries(child, pattern) for child in children(node)])

    def _dense(self, node: Node) -> Node:
        if is_over_entries(node, self._name):
            assert isinstance(node, IndexReduction)
            return self._apart(node) if (by_rows := self._row_by_row(node)) == node else self._dense(by_rows)
        return rebuilt(node, [self._dense(child) for child in children(node)])

    def _row_by_row(self, node: Node) -> Node:
        """A reduction of all the entries would be one thread's."""
        pattern = self.program.pattern_of(children(node)[0])
        assert isinstance(node, IndexReduction) and pattern
        if node.op != "sum" or not pattern.indices[1:] or set(pattern.indices) - set(node.indices):
            return node
        return IndexReduction("sum", replace(node, indices=pattern.indices[1:]), pattern.indices[:1])

    def _in_best_order(self, node: Node, always: bool = False) -> Node:
        """(A X) W, and not A (X W), if it gathers narrower rows."""
        if not (isinstance(node, IndexReduction) and node.op == "sum" and is_over_entries(node, self._name)):
            return node
        stored, factors = set(self.program.pattern_of(node.body).indices), list(factors_of(node.body))  # type: ignore[union-attr]
        extents = {i: USUAL_EXTENT if isinstance(n, str) else n for i, n in self.program.extents(node).items()}
        for inner in (each for each in factors if isinstance(each, IndexReduction) and each.op == "sum"):
            others = [each for each in factors if each is not inner]
            weights = [each for each in factors_of(inner.body) if stored.isdisjoint(free_indices(each))]
            rows = [each for each in factors_of(inner.body) if each not in weights]
            if not (others and weights and rows) or self._name in _names(inner):
                continue
            gathered = replace(node, body=product_of([*others, *rows]))
            before, after = (
                math.prod(extents[i] for i in free_indices(x) if i not in stored) for x in (node, gathered)
            )
            if always or after < before:
                return replace(inner, body=product_of([gathered, *weights]))
        return node


def _step(program: Program, statement: Statement) -> Step:
    output, name, before = statement.output, program.sparse_name, program.fresh(f"old_{statement.output.name}")
    pattern = next((each for each in accesses(statement.value) if each.name == name), None)

    def plain(node: Node) -> Node:
        if isinstance(node, Apply) and node.op == "on" and node.args[0] == pattern:
            return node.args[1]
        return replace(node, name=before) if isinstance(node, Access) and node.name == output.name else node

    def marked(node: Node) -> Node:
        """The pattern is named once, where the kernel's loop over the entries is."""
        if is_over_entries(node, name) or (pattern and program.pattern_of(node)):
            term = mapped(body := children(node)[0] if is_over_entries(node, name) else node, plain)
            if isinstance(term, Apply) and term.op == "weighted":
                term = replace(term, args=(Apply("on", (pattern, term.args[0])), term.args[1]))  # type: ignore[arg-type]
            elif pattern and not vanishes(term, pattern):
                term = Apply("on", (pattern, term))
            return term if body is node else rebuilt(node, [term])
        return plain(rebuilt(node, list(map(marked, children(node)))))

    own = Statement(output, marked(statement.value))
    arrays = {each: output.name if each == before else each for each in (*_names(own.value), output.name)}
    if not pattern:
        return Step(own, tuple(arrays.values()), None)
    shapes = {own: tuple(program.sizes.get(str(e), e) for e in program.array_shape(x)) for own, x in arrays.items()}
    wide = sorted(own for own, each in arrays.items() if program.dtype_of(each) != program.dtype)
    product = analyze(str(own), shapes, name, program.dtype, program.entry_order, wide)
    return Step(own, tuple(arrays[each.name] for each in (*product.dense_operands, output)), product)
