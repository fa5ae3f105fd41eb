"""The gradients of a program, as another program over the same pattern."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tvm_dsm.errors import ExpressionError

from .parser import Access, Apply, IndexReduction, Node, Number, accesses, children, free_indices, mapped, rebuilt
from .program import Program, Statement, differs_by_entry, is_load, product_of

_ZERO, _ONE, _HALF = Number(0.0), Number(1.0), Number(0.5)

Path = tuple[tuple[int, ...], ...]
"""For each gradient in turn, the positions of the inputs that it is for."""


def with_values_as_operand(old: Program) -> Program:
    """Its last input is then an array over the entries, and the matrix only gives the pattern."""
    new, sparse = old.copy(), old.sparse_name
    new.entry_axes[name := new.like("values", sparse)] = 0
    new.params.insert(len(old.named("input")), (name, "input"))

    def read(node: Node) -> Node:
        if isinstance(node, Access) and node.name == sparse:
            return new.read(replace(node, name=name))
        is_mark = isinstance(node, Apply) and node.op == "on"
        return rebuilt(node, [x if is_mark and not i else read(x) for i, x in enumerate(children(node))])

    new.statements = [Statement(each.output, read(each.value)) for each in old.statements]
    return new


def gradient_program(forward: Program, wanted: Sequence[str]) -> Program:
    """It takes the same inputs, then a gradient for each output, and gives one for each of the `wanted` inputs."""
    if updated := forward.named("inout"):
        raise ExpressionError(f"The program updates {updated[0]} in place, and so has no gradient.")
    program = _flattened(forward)
    statements, active = list(program.statements), set(wanted)
    for statement in statements:
        active |= {statement.output.name for each, _ in _partials(statement.value, _ONE) if each.name in active}
    given = {name: program.like(f"d_{name}", name) for name in forward.named("output")}
    terms: dict[str, list[Statement]] = {name: [] for name in active}
    for name in given.keys() & active:
        (output,) = (each.output for each in statements if each.output.name == name)
        terms[name].append(Statement(output, program.read(replace(output, name=given[name]))))
    for statement in reversed(statements):
        if terms.get(statement.output.name):
            gradient = replace(statement.output, name=_summed(program, statement.output.name, terms))
            for access, term in _contributions(program, statement, program.read(gradient), active):
                terms[access.name].append(Statement(access, term))
    results = [_summed(program, name, terms) for name in wanted]
    inputs = [*forward.named("input"), *given.values()]
    program.params = [*((name, "input") for name in inputs), *((name, "output") for name in results)]
    return program.only_needed()


def _flattened(old: Program) -> Program:
    """A reduction is then the whole of its statement. The terms of a maximum are compared with it, as they were."""
    if len({each.output.name for each in old.statements}) < len(old.statements):
        raise ExpressionError("The program writes an output twice, and so has no gradient.")
    new = old.copy()

    def apart(node: Node, pattern: Access | None) -> Node:
        if not isinstance(node, IndexReduction):
            return node
        if pattern and differs_by_entry(node, pattern) and not new.pattern_of(node.body):
            node = replace(node, body=Apply("on", (pattern, node.body)))
        if node.op in ("max", "min") and not _is_exact(node.body):
            node = replace(node, body=new.let("terms", node.body, exact=True))
        return new.let("reduced", node, exact=node.op in ("max", "min"))

    for statement in old.statements:
        pattern = next((each for each in accesses(statement.value) if each.name == old.sparse_name), None)
        value = mapped(statement.value, functools.partial(apart, pattern=pattern))
        new.statements.append(Statement(statement.output, value))
    return new


def _is_exact(node: Node) -> bool:
    """Whether every kernel gives it the same bits, as it has no product that could be fused with a sum."""
    return is_load(node) or (isinstance(node, Apply) and node.op in "+-" and all(map(is_load, node.args)))


def _summed(program: Program, name: str, terms: dict[str, list[Statement]]) -> str:
    """Each term has its own indices, so each is an intermediate first."""
    indices, parts = tuple(f"i{n}" for n in range(len(program.shapes[name]))), []
    for term in terms[name]:
        program.statements.append(Statement(replace(term.output, name=program.like(f"d_{name}", name)), term.value))
        parts.append(program.read(Access(program.statements[-1].output.name, indices)))
    zeros = Apply("on", (program.read(Access(name, indices)), _ZERO))
    total = functools.reduce(lambda a, b: Apply("+", (a, b)), parts) if parts else zeros
    program.statements.append(Statement(Access(program.like(f"d_{name}", name), indices), total))
    return program.statements[-1].output.name


def _contributions(
    program: Program, statement: Statement, gradient: Node, active: set[str]
) -> Iterator[tuple[Access, Node]]:
    value, result = statement.value, program.read(statement.output)
    body = value.body if isinstance(value, IndexReduction) else value
    if isinstance(value, IndexReduction) and value.op == "softmax":
        mean = program.let("mean", replace(value, op="sum", body=product_of([result, gradient])), exact=True)
        gradient = product_of([result, Apply("-", (gradient, mean))])
    elif isinstance(value, IndexReduction) and value.op != "sum":  # ties share it, as in PyTorch
        distance = Apply("abs", (Apply("-", (body, result)),))
        ties = program.let(
            "ties", IndexReduction("sum", Apply("choose", (distance, _ZERO, _ONE)), value.indices), exact=True
        )
        gradient = Apply("choose", (distance, _ZERO, Apply("/", (gradient, ties))))
    pattern = program.pattern_of(body)
    for access, term in (each for each in _partials(body, gradient) if each[0].name in active):
        is_dense = pattern and access.name not in program.entry_axes and set(pattern.indices) <= set(access.indices)
        if is_dense or len(set(access.indices)) < len(access.indices):
            raise ExpressionError(
                f"{access.name} has no gradient, as only some of its elements are read. Pass just those as an operand."
            )
        for other in (*filter(None, [pattern]), *accesses(body)):  # a sum counts the values of an index that it lacks
            is_needed = other is pattern and not program.pattern_of(term)
            term = Apply("on", (other, term)) if is_needed or set(other.indices) - set(free_indices(term)) else term
        summed, stored = [i for i in free_indices(term) if i not in access.indices], pattern.indices if pattern else ()
        for own in ([i for i in summed if i not in stored], [i for i in stored if i in summed]):
            term = _sum(term, own) if own else term
        yield access, term


def _sum(term: Node, indices: Sequence[str]) -> Node:
    """Of the factors that depend on the indices."""
    factors = term.args if isinstance(term, Apply) and term.op == "*" else (term,)
    inside = [each for each in factors if not set(indices).isdisjoint(free_indices(each))]
    return product_of(
        [*(each for each in factors if each not in inside), IndexReduction("sum", product_of(inside), (*indices,))]
    )


def _partials(node: Node, gradient: Node) -> Iterator[tuple[Access, Node]]:
    """For each use of an array, what the node's gradient adds to its own."""
    if isinstance(node, Access):
        yield node, gradient
    elif isinstance(node, IndexReduction):
        yield from _partials(node.body, gradient)
    elif isinstance(node, Apply):
        for arg, own in zip(node.args, _through(node, gradient), strict=True):
            yield from _partials(arg, own) if own else ()


def _through(node: Apply, g: Node) -> Sequence[Node | None]:
    def of(op: str, *args: Node) -> Node:
        return product_of(args) if op == "*" else Apply(op, args)

    x, y = node.args[0], node.args[-1]
    match node.op:
        case "+" | "-":
            return g, g if node.op == "+" else of("neg", g)
        case "*":
            return [of("*", *node.args[:i], g, *node.args[i + 1 :]) for i in range(len(node.args))]
        case "/":
            return of("/", g, y), of("neg", of("/", of("*", g, node), y))
        case "on":
            return None, g
        case "choose":
            return None, of("choose", x, g, _ZERO), of("choose", x, _ZERO, g)
        case "max" | "min":
            lead = of("-", x, y) if node.op == "max" else of("-", y, x)
            half = of("*", _HALF, g)
            return [
                of("choose", a, g, of("choose", b, _ZERO, half))
                for a, b in itertools.permutations((lead, of("neg", lead)))
            ]
        case "leaky_relu":
            return of("choose", x, g, of("*", g, y)), of("choose", x, _ZERO, of("*", g, x))
        case "neg":
            return [of("neg", g)]
        case "relu":
            return [of("choose", x, g, _ZERO)]
        case "abs":
            return [of("choose", x, g, of("choose", of("neg", x), of("neg", g), _ZERO))]
    logistic, bell = of("sigmoid", x), of("exp", of("neg", of("*", Number(1.0 if node.op == "erf" else 0.5), x, x)))
    normal = of("*", _HALF, of("+", _ONE, of("erf", of("*", Number(0.5**0.5), x))))
    slopes = {
        "exp": node,
        "log": of("/", _ONE, x),
        "sqrt": of("/", _HALF, node),
        "tanh": of("-", _ONE, of("*", node, node)),
        "sigmoid": of("*", node, of("-", _ONE, node)),
        "silu": of("*", logistic, of("+", _ONE, of("*", x, of("-", _ONE, logistic)))),
        "erf": of("*", Number(2 / math.pi**0.5), bell),
        "gelu": of("+", normal, of("*", Number((2 * math.pi) ** -0.5), x, bell)),
    }
    return [of("*", g, slopes[node.op])]


def derived(program: Program, path: Path) -> Program:
    for wanted in path:
        program = gradient_program(program, [program.named("input")[i] for i in wanted])
    return program
