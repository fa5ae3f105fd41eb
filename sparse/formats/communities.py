"""Finds a graph's communities by label propagation over a few of each node's edges, in linear time."""

import numpy as np

_VOTES, _ROUNDS = 16, 8
_BATCH = 1 << 14  # nodes that take their new labels at once
_TIES = 8
_EDGES_KEPT = 4  # for each node, in the graph of the communities


def communities(starts: np.ndarray, neighbours: np.ndarray) -> list[np.ndarray]:
    """Each node's community, and then that community's own among the others."""
    random = np.random.RandomState(0)  # whose numbers no version of NumPy changes
    labels = _propagated(starts, neighbours, random)
    edges = np.arange(0, len(neighbours), 1 + len(neighbours) // (_EDGES_KEPT * len(labels)))
    ends = labels[np.searchsorted(starts, edges, "right") - 1], labels[neighbours[edges]]
    loops = np.arange(labels.max() + 1)
    sources, targets = (np.concatenate((each[ends[0] != ends[1]], loops)) for each in ends)
    starts = np.concatenate(([0], np.cumsum(np.bincount(sources))))
    return [labels, _propagated(starts, targets[np.argsort(sources, kind="stable")], random)[labels]]


def _propagated(starts: np.ndarray, neighbours: np.ndarray, random: np.random.RandomState) -> np.ndarray:
    """In each round a node takes the commonest label among neighbours that lie evenly along its row."""
    degrees, labels = np.diff(starts), np.arange(len(starts) - 1, dtype=np.int32)
    voters, steps = np.flatnonzero(degrees), np.arange(_VOTES)[:, None]
    for nodes in np.array_split(voters, max(4, len(voters) // _BATCH)) * _ROUNDS:
        places = (steps * degrees[nodes] + random.randint(degrees[nodes])) // _VOTES
        votes = labels[neighbours[starts[nodes] + places]]
        counts = (votes[:, None] == votes).sum(1, dtype=np.uint8)
        winners = (counts * _TIES + random.randint(_TIES, size=counts.shape, dtype=np.uint8)).argmax(0)
        labels[nodes] = votes[winners, np.arange(len(nodes))]
    return np.unique(labels, return_inverse=True)[1]
