"""Groups the layers of an ATen graph into runs, each of which needs nothing from PyTorch between its layers."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import fx

from ..ir.loops import Buffer
from ..layers.parts import Layer
from ..layers.translation import Value


@dataclass(eq=False)
class Run:
    layers: list[Layer] = field(default_factory=list)
    inputs: list[Value] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    """What is needed outside it, with those that it writes in place first."""

    @property
    def varies(self) -> bool:
        """It then has one layer."""
        return any(each.varies for each in (*self.layers[0].inputs, *self.layers[0].outputs))

    @property
    def updated(self) -> dict[Value, Value]:
        return {new: old for layer in self.layers for new, old in layer.updated.items()}


def runs_of(graph: fx.Graph, layers: Sequence[Layer]) -> list[Run]:
    """In an order in which they can be called. A layer that nothing needs is in none."""
    makers = {value.buffer: layer for layer in layers for value in layer.outputs}
    given = {value.origin: value for layer in layers for value in layer.outputs if value.origin is not None}
    layers, shown = _needed(graph, layers, makers, given)
    runs, numbers, known = list[Run](), dict[Layer, int](), dict[fx.Node, int]()

    def last_run(node: fx.Node) -> int:
        """The last one that PyTorch needs for this node. One that is yet to come counts as later than all."""
        waiting = [node]
        while waiting:
            if (top := waiting[-1]) in given:
                known[top] = numbers.get(makers[given[top].buffer], len(layers))
            elif unknown := [each for each in top.all_input_nodes if each not in known]:
                waiting += unknown
                continue
            else:
                known[top] = max((known[each] for each in top.all_input_nodes), default=-1)
            waiting.pop()
        return known[node]

    for layer in layers:
        foreign = (each.origin for each in layer.inputs if each.buffer not in makers)
        if (
            not runs
            or runs[-1].varies
            or Run([layer]).varies
            or max(map(last_run, foreign), default=-1) >= len(runs) - 1
        ):
            runs.append(Run())
        runs[-1].layers.append(layer)
        numbers[layer] = len(runs) - 1
    for run in runs:
        made = {value.buffer for layer in run.layers for value in layer.outputs}
        run.inputs = list({x.buffer: x for layer in run.layers for x in layer.inputs if x.buffer not in made}.values())
        shown.update(each.buffer for each in run.inputs)
    for run in runs:
        results = (x for layer in run.layers for x in layer.outputs if x not in layer.updated)
        run.outputs = [*run.updated, *(each for each in results if each.buffer in shown or run.varies)]
    return runs


def _needed(
    graph: fx.Graph, layers: Sequence[Layer], makers: dict[Buffer, Layer], given: dict[fx.Node, Value]
) -> tuple[list[Layer], set[Buffer]]:
    """The layers that the graph's results need, and those of their outputs that PyTorch reads."""
    waiting: list[fx.Node | Layer] = [node for node in graph.nodes if node.is_impure()]
    reached, shown = set(waiting), set[Buffer]()
    while waiting:
        sources: Sequence[fx.Node | Layer]
        if isinstance(user := waiting.pop(), Layer):
            sources = [makers.get(each.buffer, each.origin) for each in user.inputs]
        elif user in given:
            sources = [makers[given[user].buffer]]
            shown.add(given[user].buffer)
        else:
            sources = user.all_input_nodes
        waiting += [each for each in dict.fromkeys(sources) if each not in reached]
        reached.update(sources)
    return [layer for layer in layers if layer in reached], shown
