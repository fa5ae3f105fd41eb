"""Keeps the `where` and the `init` of TE's reductions, which `te.create_prim_func` drops without a sign.

The function that `tune` gets has no trace of them, so they are spelled out as `te.compute` makes the operation.
"""

import importlib.machinery
import sys
from collections.abc import Sequence
from typing import Any

_CONSTRUCTORS = "tvm.te._ffi_api"


def keep_conditions() -> None:
    """It does not import TVM, which takes seconds, and which `tvm-dsm doctor` must do without."""
    if module := sys.modules.get(_CONSTRUCTORS):
        _mend(module)
    else:
        sys.meta_path.insert(0, _OnImport())


class _OnImport:
    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> Any:
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path) if name == _CONSTRUCTORS else None
        if spec:
            spec.loader = _MendingLoader(name, spec.origin)
        return spec


class _MendingLoader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module: Any) -> None:
        super().exec_module(module)
        _mend(module)


def _mend(module: Any) -> None:
    make = module.ComputeOp
    module.ComputeOp = lambda name, tag, attrs, axes, body: make(name, tag, attrs, axes, _spelled_out(body))


def _spelled_out(body: Sequence[Any]) -> Sequence[Any]:
    """A term that is left out becomes the identity, and `init` takes the identity's place as the first value."""
    from tvm import tirx

    if not (len(body) and isinstance(first := body[0], tirx.Reduce)):
        return body
    is_whole = isinstance(first.condition, tirx.IntImm) and first.condition.value
    if is_whole and not len(first.init):
        return body
    old, terms = first.combiner, first.source
    if not is_whole:
        terms = [tirx.if_then_else(first.condition, *pair) for pair in zip(terms, old.identity_element, strict=True)]
    new = tirx.CommReducer(old.lhs, old.rhs, old.result, first.init) if len(first.init) else old
    whole = tirx.Reduce(new, terms, first.axis, tirx.const(True), 0, first.init)  # whose fields all results must share
    return [tirx.Reduce(new, whole.source, whole.axis, whole.condition, i, whole.init) for i in range(len(body))]
