"""A small deep Q-network in NumPy, with a replay buffer and a target network."""

from collections.abc import Sequence

import numpy as np

_HIDDEN = 64
_BUFFER, _BATCH = 4096, 64
_DISCOUNT, _RATE = 0.5, 4e-3
_TARGET_PERIOD = 16  # steps


class QNetwork:
    """The value of each action in a state: its reward, and the discounted value of the state that it leads to."""

    def __init__(
        self, inputs: int, actions: int, random: np.random.Generator, learned: Sequence[np.ndarray] = ()
    ) -> None:
        """It starts from the `learned` weights, if they are those of a network of its size."""
        self._random, self._steps, self._stored = random, 0, 0
        first = random.standard_normal((inputs, _HIDDEN)) * 0.25
        self.weights = [first, np.zeros(_HIDDEN), np.zeros((_HIDDEN, actions)), np.zeros(actions)]
        if list(map(np.shape, learned)) == list(map(np.shape, self.weights)):
            self.weights = [each.copy() for each in learned]
        self._target = [each.copy() for each in self.weights]
        self._moments = [(np.zeros_like(each), np.zeros_like(each)) for each in self.weights]
        shapes = (((inputs,), float), ((), int), ((), float), ((inputs,), float), ((actions,), bool))
        self._buffer = [np.zeros((_BUFFER, *shape), dtype) for shape, dtype in shapes]

    def values(self, states: np.ndarray) -> np.ndarray:
        return _forward(self.weights, states)[1]

    def remember(self, *transitions: np.ndarray) -> None:
        """States, actions, rewards, next states, and the actions that those allow."""
        places = (self._stored + np.arange(len(transitions[0]))) % _BUFFER
        for stored, new in zip(self._buffer, transitions, strict=True):
            stored[places] = new
        self._stored += len(places)

    def learn(self) -> None:
        """One step of Adam on the temporal difference of a sample of the buffer."""
        if not self._stored:
            return
        picks = self._random.integers(min(self._stored, _BUFFER), size=_BATCH)
        states, actions, rewards, after, allowed = (each[picks] for each in self._buffer)
        future = np.where(allowed, _forward(self._target, after)[1], 0).max(1).clip(min=0)
        hidden, values = _forward(self.weights, states)
        errors, taken = np.zeros_like(values), (np.arange(_BATCH), actions)
        errors[taken] = (values[taken] - rewards - _DISCOUNT * future).clip(-1, 1) / _BATCH
        back = errors @ self.weights[2].T * (hidden > 0)
        gradients = (states.T @ back, back.sum(0), hidden.T @ errors, errors.sum(0))
        self._steps += 1
        rate = _RATE * (1 - 0.99**self._steps) ** 0.5 / (1 - 0.9**self._steps)
        for weights, gradient, (mean, square) in zip(self.weights, gradients, self._moments, strict=True):
            mean += 0.1 * (gradient - mean)
            square += 0.01 * (gradient * gradient - square)
            weights -= rate * mean / (np.sqrt(square) + 1e-8)
        if self._steps % _TARGET_PERIOD == 0:
            self._target = [each.copy() for each in self.weights]


def _forward(weights: list[np.ndarray], states: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    hidden = np.maximum(0, states @ weights[0] + weights[1])
    return hidden, hidden @ weights[2] + weights[3]
