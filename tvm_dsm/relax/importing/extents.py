"""PyTorch's symbolic numbers as TVM's expressions, and as the formulas that a built model evaluates."""

import functools
import itertools
import operator
import re
from collections.abc import Callable
from typing import Any

import sympy
import torch
import tvm
from torch.utils._sympy.functions import FloorDiv
from tvm import tirx

from ..interface import Formula
from .refusal import Refusal

_NAMES = {
    **{"Add": "add", "Mul": "mul", "Min": "min", "Max": "max", "And": "and", "Or": "or", "Not": "not_"},
    **{"Equality": "eq", "Unequality": "ne", "StrictLessThan": "lt", "LessThan": "le"},
    **{"StrictGreaterThan": "gt", "GreaterThan": "ge", "ToFloat": "float", "OpaqueUnaryFn_sqrt": "sqrt"},
    **{"FloorToInt": "floor", "floor": "floor", "CeilToInt": "ceil", "ceiling": "ceil", "TruncToInt": "trunc"},
    **dict.fromkeys(("FloorDiv", "CleanDiv"), "floordiv"),
    **dict.fromkeys(("Mod", "PythonMod"), "mod"),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), "truediv"),
    **dict.fromkeys(("Pow", "PowByNatural", "FloatPow"), "pow"),
}


def _real(x: Any) -> Any:
    return x.astype("float64")


def _power(base: Any, exponent: Any) -> Any:
    if isinstance(exponent, tirx.IntImm) and exponent.value > 0:
        return functools.reduce(operator.mul, [base] * exponent.value)
    return tirx.pow(_real(base), _real(exponent))


_IN_TIR: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "mul", "floordiv", "mod", "lt", "le", "gt", "ge")},
    **{"eq": tirx.EQ, "ne": tirx.NE, "and": tirx.And, "or": tirx.Or, "not_": tirx.Not, "min": tirx.min},
    **{"max": tirx.max, "float": _real, "pow": _power, "sqrt": lambda x: tirx.sqrt(_real(x))},
    **{name: lambda x, name=name: getattr(tirx, name)(x).astype("int64") for name in ("floor", "ceil", "trunc")},
    "truediv": lambda a, b: _real(a) / _real(b),
}


def is_symbolic(value: Any) -> bool:
    return isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool)


def _expr(number: Any) -> Any:
    return number.node.expr if is_symbolic(number) else sympy.Integer(number)


class Extents:
    """Each symbol is defined by the first axis, or integer input, that gives its value."""

    def __init__(self) -> None:
        self.conditions: list[tuple[Formula, str]] = []
        self.variables: set[Any] = set()
        self._formulas: dict[Any, Formula] = {}
        self._values: dict[Any, Any] = {}
        self._words: dict[Any, Any] = {}
        self._derived: list[tuple[Any, Any]] = []
        self._env: Any = None
        self._names: set[str] = set()

    def unique(self, name: str) -> str:
        """A name that generated code can hold."""
        plain = re.sub(r"[^\w.]|^(?=[\d.])", "_", name, flags=re.ASCII)
        while plain in self._names:
            plain += "_"
        self._names.add(plain)
        return plain

    def declare(self, number: Any, source: Formula, name: str, is_own: bool = False) -> Any:
        """What stands for an input's extent in the signature. With `is_own`, that is always a new variable."""
        expr = _expr(number)
        if not is_own and (expr.is_number or expr in self._values):
            return self.value(number)
        self._env = number.node.shape_env if is_symbolic(number) else self._env
        symbol = expr if expr.is_Symbol and expr not in self._values else sympy.Dummy(integer=True)
        var = self._values[symbol] = tvm.ir.Var(self.unique(name), "int64")
        self.variables.add(var)
        self._formulas[symbol], self._words[symbol] = source, sympy.Symbol(str(var.name))
        if source[0] == "extent":
            self._note(sympy.Ge(symbol, 1, evaluate=False))
        if symbol is not expr:
            self._derived.append((symbol, expr))
        return var

    def settle(self, ranges: dict[Any, Any]) -> None:
        """After the last `declare`: solves for the symbols that no axis is, and notes what the trace assumed."""
        for symbol, expr in self._derived:
            for root in expr.free_symbols - self._values.keys():
                offset, factor = expr.subs(root, 0), expr.coeff(root)
                if expr != factor * root + offset or expr.free_symbols - self._values.keys() != {root}:
                    raise Refusal(f"its extent {expr} is not determined by the inputs")
                self._define(root, FloorDiv(symbol - offset, factor))
            self.require(sympy.Eq(symbol, expr))
        if self._env is None:
            return
        refined = [(each, self._env.var_to_range[each]) for each in self._values if each in self._env.var_to_range]
        assumed = [
            each.expr for each in itertools.chain(self._env.guards, *self._env.deferred_runtime_asserts.values())
        ]
        for expr, bounds in (*ranges.items(), *refined):
            limits = ((sympy.Ge, bounds.lower), (sympy.Le, bounds.upper))
            assumed += [relation(expr, limit, evaluate=False) for relation, limit in limits if limit.is_Integer]
        for condition in assumed:
            self.require(condition)

    def define_slice(self, length: Any, extent: Any, start: Any, end: Any, step: int) -> None:
        """PyTorch 2.11 gives a slice's length a new symbol where it cannot tell whether the slice is cut short."""
        if not (symbol := _expr(length)).is_Symbol or symbol in self._values:
            return

        def clamped(bound: Any) -> Any:
            if (bound := _expr(bound)).is_negative:
                return sympy.Max(bound + _expr(extent), 0)
            self.require(sympy.Ge(bound, 0))
            return sympy.Min(bound, _expr(extent))

        span = clamped(extent if end is None else end) - clamped(0 if start is None else start)
        self._define(symbol, FloorDiv(sympy.Max(span, 0) + _expr(step) - 1, _expr(step)))

    def _define(self, symbol: Any, expr: Any) -> None:
        self._values[symbol], self._formulas[symbol] = self._in_tir(expr), self._formula(expr)
        self._words[symbol] = expr.xreplace(self._words)

    def require(self, condition: Any) -> None:
        """A symbol that is still unknown is an offset in memory, or is refused where it arises."""
        if self._env and not condition.free_symbols <= self._values.keys():  # one may have turned out to be another
            condition = self._env.replace(condition)
        if condition is not sympy.true and condition.free_symbols <= self._values.keys():
            self._note(condition)

    def value(self, number: Any) -> Any:
        """A Python number wherever it is known."""
        if not is_symbolic(number):
            return number
        return self._formula(expr) if not (expr := number.node.expr).free_symbols else self._in_tir(expr)

    def formula(self, number: Any) -> Formula:
        return self._formula(number.node.expr) if is_symbolic(number) else number

    def _note(self, condition: Any) -> None:
        with sympy.evaluate(False):
            words = sympy.sstr(condition.xreplace(self._words))
        if (noted := (self._formula(condition), words)) not in self.conditions:
            self.conditions.append(noted)

    def _formula(self, expr: Any) -> Formula:
        return _folded(expr, self._formulas, lambda number: number, lambda name, *operands: [name, *operands])

    def _in_tir(self, expr: Any) -> Any:
        def constant(number: Any) -> Any:
            return tirx.const(number, {bool: "bool", int: "int64", float: "float64"}[type(number)])

        made = _folded(expr, self._values, constant, lambda name, *operands: _IN_TIR[name](*operands))
        return tvm.sym.Analyzer().simplify(made)  # as Relax spells the shapes that it infers


def _folded(expr: Any, symbols: dict[Any, Any], constant: Callable[[Any], Any], apply: Callable[..., Any]) -> Any:
    if expr in symbols:
        return symbols[expr]
    if expr.is_Symbol:
        raise Refusal("a size or a Python number depends on the values of a tensor")
    if expr in (sympy.true, sympy.false) or expr.is_Number:
        return constant(int(expr) if expr.is_Integer else float(expr) if expr.is_Number else bool(expr))
    if (name := _NAMES.get(type(expr).__name__)) is None:
        raise Refusal(f"the size {expr} uses {type(expr).__name__}")
    first, *rest = (_folded(each, symbols, constant, apply) for each in expr.args)
    return functools.reduce(functools.partial(apply, name), rest, first) if rest else apply(name, first)
