"""Simulated annealing whose moves a Q-network proposes."""

from collections.abc import Hashable, Sequence
from typing import Generic, Protocol, TypeVar

import numpy as np

from ..cost.prior import Policy
from .qnetwork import QNetwork

State = TypeVar("State", bound=Hashable)

_SLOTS = 48  # decisions that the network tells apart
_HOT, _COLD = 0.04, 0.005  # in log time
_EXPLORATION = 0.15
_LONG_STEPS = 0.25
_REWARD_UNIT = 0.1  # in log time
_DEAD_END = -1.0


class Landscape(Protocol[State]):
    def places(self, state: State) -> Sequence[tuple[str, float]]:
        """Each decision that can move: its name, and where it stands between 0 and 1."""

    def moved(self, state: State, name: str, step: int) -> State | None:
        """None if there is no such state."""

    def costs(self, states: Sequence[State]) -> np.ndarray:
        """Log times, and infinity for an illegal state."""


class Annealer(Generic[State]):
    """An action moves one decision to a neighbour, and its reward is the relative gain in the cost."""

    def __init__(
        self,
        landscape: Landscape[State],
        random: np.random.Generator,
        learns: bool = True,
        policy: Policy | None = None,
    ) -> None:
        """Without `learns`, the moves are random."""
        (decisions, weights), self._landscape, self._random = policy or ((), ()), landscape, random
        self._network = QNetwork(2 * _SLOTS, 2 * _SLOTS, random, weights) if learns else None
        self._slots = {name: i % _SLOTS for i, name in enumerate(decisions)}
        self._views: dict[State, tuple[np.ndarray, np.ndarray, dict[int, str]]] = {}

    def explore(self, starts: Sequence[State], steps: int) -> dict[State, float]:
        """Walks from each start at once. Returns the cost of every legal state that it saw."""
        walkers, random = list(starts), self._random
        costs = self._landscape.costs(walkers)
        seen, tried = dict(zip(walkers, costs.tolist(), strict=True)), dict[State, list[int]]()
        for temperature in np.geomspace(_HOT, _COLD, steps if walkers else 0):
            before, allowed = self._encoded(walkers)
            actions = self._actions(walkers, before, allowed, tried)
            targets = [self._moved(*each) for each in zip(walkers, actions.tolist(), strict=True)]
            fresh = list(dict.fromkeys(each for each in targets if each is not None and each not in seen))
            seen |= zip(fresh, self._landscape.costs(fresh).tolist(), strict=True) if fresh else ()
            reached = np.array([np.inf if each is None else seen[each] for each in targets])
            gains = costs - reached
            for i in np.flatnonzero(np.log(random.random(len(walkers))) < gains / temperature):
                walkers[i], costs[i] = targets[i], reached[i]  # type: ignore[assignment]
            if self._network:
                rewards = (gains / _REWARD_UNIT).clip(_DEAD_END, 2)
                self._network.remember(before, actions, rewards, *self._encoded(walkers))
                self._network.learn()
                self._network.learn()
        return {state: cost for state, cost in seen.items() if cost < np.inf}

    @property
    def policy(self) -> Policy:
        return Policy(list(self._slots), self._network.weights if self._network else ())

    def forget_states(self) -> None:
        """Frees what it has kept about each state. The network keeps what it has learned."""
        self._views.clear()

    def _actions(
        self, walkers: list[State], states: np.ndarray, allowed: np.ndarray, tried: dict[State, list[int]]
    ) -> np.ndarray:
        """The best action that this state has not yet tried, and now and then any of them."""
        values = self._random.random(allowed.shape)
        if self._network:
            greedy = self._random.random(len(walkers)) > _EXPLORATION
            values[greedy] = 0.1 * values[greedy] + self._network.values(states[greedy])
        values[~allowed] = -np.inf
        actions = np.zeros(len(walkers), int)
        for i, walker in enumerate(walkers):
            done = tried.setdefault(walker, [])
            if len(done) >= allowed[i].sum():
                done.clear()
            values[i, done] = -np.inf
            done.append(int(values[i].argmax()))
            actions[i] = done[-1]
        return actions

    def _moved(self, state: State, action: int) -> State | None:
        name, step = self._view(state)[2].get(action // 2), 1 if action % 2 else -1
        if name is None:
            return None
        far = self._landscape.moved(state, name, 2 * step) if self._random.random() < _LONG_STEPS else None
        return self._landscape.moved(state, name, step) if far is None else far

    def _encoded(self, states: Sequence[State]) -> tuple[np.ndarray, np.ndarray]:
        views = [self._view(state) for state in states]
        return np.array([view[0] for view in views]), np.array([view[1] for view in views])

    def _view(self, state: State) -> tuple[np.ndarray, np.ndarray, dict[int, str]]:
        """The network's input, the actions that stay within the options, and the decision in each slot."""
        if state not in self._views:
            vector, allowed, names = np.zeros(2 * _SLOTS), np.zeros(2 * _SLOTS, bool), {}
            for name, place in self._landscape.places(state):
                slot = self._slots.setdefault(name, len(self._slots) % _SLOTS)
                names[slot], vector[2 * slot], vector[2 * slot + 1] = name, 0.5, 2 * place - 1
                allowed[2 * slot], allowed[2 * slot + 1] = place > 0, place < 1
            self._views[state] = vector, allowed, names
        return self._views[state]
