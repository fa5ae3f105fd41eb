"""The gradients of a plain product, as further products of the same pattern."""

from tvm_dsm.errors import ExpressionError

from .parser import Access, Apply, IndexReduction, Node, Number
from .product import SparseProduct, analyze


def derivative(product: SparseProduct, name: str) -> SparseProduct:
    """The gradient for one operand. It reads the others, and the output's gradient under a new name.

    Where the output has a value at each entry, that gradient is to multiply the matrix's values instead.
    For the sparse operand itself, those values are to start as ones.
    """
    factors, sparse = _factors(product.value), product.sparse
    accesses = [factor for factor in factors or () if isinstance(factor, Access)]
    names = [access.name for access in accesses]
    at_entries = product.reduction is None
    if factors is None or len(set(names)) < len(names) or (at_entries and product.dense_indices):
        raise ExpressionError(
            f"{product.text} has no gradient here: only a product of distinct operands has, with no batch of sparse "
            "outputs. Apply the rest in PyTorch."
        )
    unused = max(names, key=len) + "_"
    given = [] if at_entries else [Access(f"{unused}out", product.output.indices)]
    kept = [access for access in (*accesses, *given) if access.name != name or access == sparse]
    terms = [*(repr(factor.value) for factor in factors if isinstance(factor, Number)), *map(_text, kept)]
    result = Access(f"{unused}in", accesses[names.index(name)].indices)
    operands = {access.name: product.shape(access) for access in kept}
    found = analyze(f"{_text(result)} = {' * '.join(terms)}", operands, sparse.name, product.dtype, product.entry_order)
    if (found.reduction is None) != (name == sparse.name):
        raise ExpressionError(f"{product.text} has no gradient for {name} here, as that has all of the sparse indices.")
    return found


def _factors(node: Node) -> list[Access | Number] | None:
    if isinstance(node, Access | Number):
        return [node]
    if isinstance(node, IndexReduction):
        return _factors(node.body) if node.op == "sum" else None
    assert isinstance(node, Apply)
    parts = [_factors(arg) for arg in node.args]
    if node.op not in ("*", "neg") or None in parts:
        return None
    return [*[Number(-1.0)] * (node.op == "neg"), *(factor for part in parts for factor in part or ())]


def _text(access: Access) -> str:
    return f"{access.name}[{','.join(access.indices)}]" if access.indices else access.name
