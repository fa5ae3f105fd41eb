"""Trains a Q-network for the sparse plans of each device, by walks over the predictions for many tasks at once."""

import numpy as np
import tasks
from folds import is_large

from tvm_dsm.cost.prior import kind_of
from tvm_dsm.cost.surrogate import Surrogate
from tvm_dsm.search.annealer import Annealer
from tvm_dsm.search.choices import ChoiceSearch

TASKS, WALKERS, STEPS, WALKS = 16, 64, 30, 10


class Together:
    """One landscape of several tasks. A state is a task's search, and a choice."""

    def places(self, state):
        return state[0].places(state[1])

    def moved(self, state, name, step):
        return (choice := state[0].moved(state[1], name, step)) and (state[0], choice)

    def costs(self, states):
        found = {}
        for search in {search for search, _ in states}:
            own = [state for state in states if state[0] is search]
            found |= zip(own, search.costs([choice for _, choice in own]), strict=True)
        return np.array([found[state] for state in states])


def fit(prior, names, seed=0):
    """Walks need a whole space, so only small generated patterns take part. A chain learns faster from scratch."""
    rng, by_device = np.random.default_rng(seed), {}
    for name in names:
        if name.case.count("~") == 1 and not is_large(name):
            by_device.setdefault(name.on_gpu, []).append(name)
    policies = {}
    for own in by_device.values():
        spaces = [tasks.family(own[i], None).space for i in rng.permutation(len(own))[:TASKS]]
        starts = [_best_starts(ChoiceSearch(Surrogate(space, prior), seed)) for space in spaces]
        annealer = Annealer(Together(), rng)
        for _ in range(WALKS):
            annealer.explore([x[i] for x in starts for i in rng.integers(len(x), size=WALKERS // len(starts))], STEPS)
        policies[kind_of(spaces[0])] = annealer.policy
    return policies


def _best_starts(search):
    starts = search.surrogate.space.starts()
    return [(search, starts[i]) for i in np.argsort(search.costs(starts))[:WALKERS]]
