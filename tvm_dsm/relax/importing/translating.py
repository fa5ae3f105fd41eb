"""An exported program as a Relax module. Each result is held against the shape and type that PyTorch gave."""

import contextlib
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import tvm
import tvm_ffi
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves, tree_map
from tvm import relax

from ..interface import ATTRIBUTE, INITIAL_STATE, Interface, Tree
from ..trees import BASES, spelled
from .builder import Builder, Tensor, dtype_of, is_empty, is_tensor, shape_of
from .constants import address, constant, dtype_name
from .converters import convert
from .extents import Extents, is_symbolic
from .refusal import ConversionError, Refusal, users_line
from .tracing import Trace

_MAX_FOLDED = 1 << 20  # elements of a constant that is computed at import


def translate(trace: Trace) -> tvm.IRModule:
    return _Translator(trace).module()


@dataclass(frozen=True)
class _Stored:
    """A parameter, a buffer or a constant."""

    name: str
    tensor: Any

    @property
    def view(self) -> tuple[Any, ...]:
        """Equal for tied weights."""
        return address(self.tensor), self.tensor.shape, self.tensor.stride(), self.tensor.dtype


class _Translator:
    def __init__(self, trace: Trace) -> None:
        self.trace, self.extents, self.blocks = trace, Extents(), relax.BlockBuilder()
        self.builder, self.values = Builder(self.blocks, self.extents), dict[Any, Any]()
        self.constants: dict[tuple[Any, ...], Tensor] = {}
        program = trace.program
        self.nodes, self.inputs, self.stored = list(program.graph.nodes), list[Any](), dict[Any, _Stored]()
        tensors = {**program.state_dict, **program.constants}
        for node, spec in zip(self.nodes, program.graph_signature.input_specs, strict=False):
            if spec.kind == InputKind.USER_INPUT:
                self.inputs.append(node)
            elif torch.is_tensor(tensor := tensors.get(spec.target)):
                self.stored[node] = _Stored(spec.target.removeprefix("module."), tensor)
        by_target = {f"module.{each.name}": node for node, each in self.stored.items()}
        by_target |= {node.name: node for node in self.inputs}
        self.results, self.written = list[Any](), dict[Any, Any]()
        for value, spec in zip(self.nodes[-1].args[0], program.graph_signature.output_specs, strict=True):
            if spec.kind == OutputKind.USER_OUTPUT:
                self.results.append(value)
            elif spec.target in by_target:
                self.written[by_target[spec.target]] = value
        self.state = [node for node in self.written if node in self.stored]

    def module(self) -> tvm.IRModule:
        try:
            self._main()
            if self.state:
                with self.blocks.function(INITIAL_STATE, []):
                    self.blocks.emit_func_output([constant(self.stored[node].tensor) for node in self.state])
        except Refusal as reason:
            raise ConversionError(f"from_torch cannot convert {self.builder.place}: {reason}.") from None
        mod = relax.transform.DeadCodeElimination()(self.blocks.finalize())
        mod["main"] = mod["main"].with_attr(ATTRIBUTE, self.interface.to_json())
        return mod

    def _main(self) -> None:
        b, trace, params = self.builder, self.trace, self._params()
        with self.blocks.function("main", params), _closed_on_error(self.blocks):
            with self.blocks.dataflow():
                for node, param in zip((*self.inputs, *self.state), params, strict=True):
                    if is_tensor(param):
                        self.values[node] = b.retyped(param, b.described(node.meta["val"])[0])
                for node in self.nodes:
                    if node.op == "call_function":
                        b.node, b.place = node, _place(node)
                        self.values[node] = self._called(node)
                tensors = [each for each in self.results if torch.is_tensor(_traced(each))]
                outputs = [*map(self._value, (*tensors, *self.written.values())), *(flag for flag, _ in b.checks)]
                outputs = [self.blocks.emit_output(each) for each in outputs]
            self.blocks.emit_func_output(relax.Tuple(outputs))

        def settled(tree: Tree) -> Tree:
            if tree[0] in BASES:
                return [*tree[:3], list(map(settled, tree[3]))]
            if tree[0] == "formula":
                return ["formula", self.extents.formula(_traced(self.results[tree[1]]))]
            return ["output", tensors.index(self.results[tree[1]])] if tree[0] == "output" else tree

        self.interface = Interface(
            trace.positional,
            trace.leaves,
            len(self.state),
            [(*self.inputs, *self.state).index(node) for node in self.written],
            [message for _, message in b.checks],
            self.extents.conditions,
            settled(trace.result),
            [(path, settled(tree)) for path, tree in trace.changes],
        )

    def _params(self) -> list[relax.Var]:
        extents, params = self.extents, []
        names = [spelled(path) for path, tree in self.trace.leaves if tree[0] == "parameter"]
        for position, (node, name, axes) in enumerate(zip(self.inputs, names, self.trace.axes, strict=True)):
            self.builder.place, value = f"the input {name}", node.meta["val"]
            if not torch.is_tensor(value):
                params.append(extents.declare(value, ["integer", position], name, is_own=True))
                continue
            if value.layout is not torch.strided:
                raise Refusal("it is not dense")
            labels = [getattr((axes or {}).get(axis), "__name__", f"{name}.{axis}") for axis in range(value.ndim)]
            shape = [extents.declare(n, ["extent", position, axis], labels[axis]) for axis, n in enumerate(value.shape)]
            params.append(relax.Var(extents.unique(name), relax.TensorType(shape, dtype_name(value.dtype))))
        extents.settle(self.trace.program.range_constraints)
        for node in self.state:
            own = self.stored[node]
            self.builder.place = f"the buffer {own.name}"
            for other, stored in self.stored.items():
                if other is not node and other.users and torch._C._is_alias_of(stored.tensor, own.tensor):
                    raise Refusal(f"forward changes it, and it shares memory with {stored.name}")
            params.append(relax.Var(extents.unique(own.name), relax.TensorType(*self.builder.described(own.tensor))))
        return params

    def _value(self, node: Any) -> Any:
        if not torch.is_tensor(traced := node.meta.get("val")) and not isinstance(traced, tuple | list):
            return self.extents.value(traced)
        if node not in self.values:
            stored = self.stored[node]
            if stored.view not in self.constants:
                # Nothing is computed from a matrix of weights, so that it is held once and stays where layers find it.
                is_weights = stored.tensor.ndim > 1 and isinstance(stored.tensor, torch.nn.Parameter)
                is_large = stored.tensor.numel() > _MAX_FOLDED
                made = constant(stored.tensor) if is_weights or is_large else self.builder.known(stored.tensor.cpu())
                self.constants[stored.view] = made
            self.values[node] = self.constants[stored.view]
        return self.values[node]

    def _called(self, node: Any) -> Any:
        b, target, traced = self.builder, node.target, node.meta.get("val")
        if target is torch.ops.aten._assert_scalar.default:
            return (
                self.extents.require(condition.node.expr) if is_symbolic(condition := _traced(node.args[0])) else None
            )
        if is_symbolic(traced) or isinstance(traced, bool | int | float):
            is_read = isinstance(target, torch._ops.OpOverload) and "sym_" not in target.name()
            return self.extents.formula(traced) if is_read else None  # which refuses what depends on a tensor's values
        if target is operator.getitem:
            return self.values[node.args[0]][node.args[1]]
        if not isinstance(target, torch._ops.OpOverload):
            raise Refusal("it has no converter for control flow")
        if torch.Tag.nondeterministic_seeded in target.tags and "attention" not in target.name():
            raise Refusal("it draws random numbers. Call eval() on the module, or pass them as an input")
        if target is torch.ops.aten.slice.Tensor:
            x, dim, *bounds = list(map(_traced, node.args)) + [0, None, None, 1][len(node.args) - 1 :]
            self.extents.define_slice(traced.shape[dim], x.shape[dim], *bounds)
        wanted = [b.described(each) for each in tree_leaves(traced) if each is not None]
        args, kwargs = map_arg((node.args, node.kwargs), self._value)
        if wanted and all(is_empty(shape) for shape, _ in wanted):
            made = [b.full(shape, 0, dtype) for shape, dtype in wanted]
        else:
            made = self._folded(node, args, kwargs) or convert(b, target, args, kwargs)
        if not isinstance(traced, tuple | list):
            return self._checked(made[0] if isinstance(made, list) else made, *wanted[0]) if wanted else None
        return [self._checked(each, *described) for each, described in zip(made, wanted, strict=True)]

    def _folded(self, node: Any, args: Any, kwargs: Any) -> list[Tensor] | None:
        """PyTorch itself computes what depends on no input, such as masks and tables of positions."""
        known, results = self.builder.values, tree_leaves(node.meta.get("val"))
        is_small = all(torch.is_tensor(x) and isinstance(x.numel(), int) and x.numel() <= _MAX_FOLDED for x in results)
        if (
            not (results and is_small)
            or node.target.namespace not in ("aten", "prims")
            or "empty" in node.target.name()
        ):
            return None
        if not all(each in known for each in tree_leaves((args, kwargs)) if isinstance(each, tvm_ffi.Object)):
            return None

        def real(value: Any) -> Any:
            return (
                known[value] if is_tensor(value) else torch.device("cpu") if isinstance(value, torch.device) else value
            )

        if "as_strided" in node.target.name() or torch.Tag.nondeterministic_seeded in node.target.tags:
            return None
        try:
            made = node.target(*tree_map(real, args), **tree_map(real, kwargs))
        except (RuntimeError, IndexError) as error:
            raise Refusal(f"PyTorch says: {error}") from None
        return [self.builder.known(each) for each in tree_leaves(made)]

    def _checked(self, made: Tensor, shape: list[Any], dtype: str) -> Tensor:
        own = shape_of(made)
        pairs = zip(own, shape, strict=False)
        differs = any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in pairs)
        if differs or len(own) != len(shape) or dtype_of(made) != dtype:
            raise Refusal(f"its converter gives {dtype_of(made)} {own} where PyTorch gives {dtype} {shape}")
        return self.builder.retyped(made, shape)


@contextlib.contextmanager
def _closed_on_error(blocks: relax.BlockBuilder) -> Iterator[None]:
    """Or TVM prints a warning."""
    try:
        yield
    except Refusal:
        blocks._end_block()
        raise


def _traced(value: Any) -> Any:
    return value.meta["val"] if isinstance(value, torch.fx.Node) else value


def _place(node: Any) -> str:
    """A decomposed operator is named together with the one that the user called."""
    name = str(getattr(node.target, "overloadpacket", None) or getattr(node.target, "__name__", node.target))
    called = node.meta.get("torch_fn", ("", ""))[1].rpartition(".")[2]
    origin = f" (from {called})" if called and called.strip("_") not in name else ""
    return name + origin + users_line(node.meta.get("stack_trace") or "")
