"""The gradients of a plain product, as further products of the same pattern."""

from .parser import Access, Apply, IndexReduction, Node, Number, spelled
from .product import SparseProduct, analyze


def is_multilinear(product: SparseProduct) -> bool:
    """Whether it is a product of distinct operands, each of whose gradients is one such product."""
    accesses = [factor for factor in _factors(product.value) or () if isinstance(factor, Access)]
    names, stored = [access.name for access in accesses], set(product.sparse.indices)
    if (
        not names
        or len(set(names)) < len(names)
        or product.varying
        or (product.shows_entries and product.dense_indices)
    ):
        return False
    places = [*accesses, product.output]
    is_shared = all(sum(index in each.indices for each in places) > 1 for index in product.extents.keys() - stored)
    is_plain = all(
        len(set(x.indices)) == len(x.indices) and not stored <= set(x.indices) for x in product.dense_operands
    )
    return is_shared and is_plain


def derivative(product: SparseProduct, name: str) -> SparseProduct:
    """A multilinear product's gradient for one operand. It reads the others, and the output's under a new name.

    Where the output has a value at each entry, that gradient is to multiply the matrix's values instead.
    For the sparse operand itself, those values are to start as ones.
    """
    factors, sparse = _factors(product.value) or [], product.sparse
    accesses = [factor for factor in factors if isinstance(factor, Access)]
    names, at_entries = [access.name for access in accesses], product.reduction is None
    unused = max(names, key=len) + "_"
    given = [] if at_entries else [Access(f"{unused}out", product.output.indices)]
    kept = [access for access in (*accesses, *given) if access.name != name or access == sparse]
    terms = [*(repr(factor.value) for factor in factors if isinstance(factor, Number)), *map(spelled, kept)]
    result = Access(f"{unused}in", accesses[names.index(name)].indices)
    operands = {access.name: product.shape(access) for access in kept}
    return analyze(
        f"{spelled(result)} = {' * '.join(terms)}", operands, sparse.name, product.dtype, product.entry_order
    )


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
