"""Times training steps of PyTorch Geometric's models, as they are and after `accelerate`, on a GPU if there is one.

    python benchmarks/graph_networks.py GRAPH [--compile]

GRAPH is a square file for `sparse.load`. A GAT trains on all of it, and GraphSAGE on minibatches, which are sampled
beforehand and packed in each step. The features are random, in float32. Times are the host's medians.
"""

import argparse
import copy
import itertools
import statistics
import time

import numpy as np
import torch
from torch_geometric.nn import GAT, GraphSAGE

import tvm_dsm.torch

FEATURES, HIDDEN, HEADS, CLASSES = 128, 128, 4, 40
SEEDS, BATCHES, TURNS = 1024, 8, 5
SAMPLINGS = {(15, 10): HIDDEN, (10, 10, 10): 256}  # the fan-outs, and the hidden width


def minibatch(a, fan_outs, rng):
    """Its nodes, and its edges among them."""
    frontier, hops = rng.choice(a.shape[0], min(SEEDS, a.shape[0]), replace=False), []
    for count in fan_outs:
        targets = np.repeat(frontier[np.diff(a.indptr)[frontier] > 0], count)
        hops.append(np.stack([a.indices[rng.integers(a.indptr[targets], a.indptr[targets + 1])], targets]))
        frontier = np.unique(hops[-1][0])
    nodes, edges = np.unique(np.hstack(hops), return_inverse=True)
    return torch.tensor(nodes), torch.tensor(edges.reshape(2, -1))


def measured(model, graphs, steps):
    """The first step's gradient, a step's milliseconds, and on a GPU its megabytes beyond those at the start."""
    optimizer, times, on_gpu = torch.optim.Adam(model.parameters()), [], torch.cuda.is_available()
    for i, (x, edges, labels) in enumerate(itertools.islice(itertools.cycle(graphs), len(graphs) + steps)):
        optimizer.zero_grad()
        if on_gpu:
            torch.cuda.reset_peak_memory_stats()
        held, started = torch.cuda.memory_allocated(), time.perf_counter()
        loss = torch.nn.functional.cross_entropy(model(x, edges.clone() if graphs[1:] else edges), labels)
        loss.backward()
        optimizer.step()
        loss.item()
        times.append(1e3 * (time.perf_counter() - started))
        if not i:
            gradient = torch.cat([each.grad.flatten() for each in model.parameters()])
    megabytes = f"{(torch.cuda.max_memory_allocated() - held) / 1e6:.0f}" if on_gpu else ""
    return gradient, statistics.median(times[-steps:]), megabytes


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("graph")
    parser.add_argument("--compile", action="store_true", help="also times PyG under torch.compile")
    parser.add_argument("--steps", type=int, default=9)
    options, rng = parser.parse_args(), np.random.default_rng(0)
    a = tvm_dsm.sparse.load(options.graph).tocsr()
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        x, labels = torch.randn(a.shape[0], FEATURES), torch.randint(CLASSES, a.shape[:1])
        whole = [(x, torch.tensor(np.array(a.tocoo().coords[::-1], np.int64)), labels)]
        models = {"GAT": (GAT(FEATURES, HIDDEN, 2, CLASSES, heads=HEADS), whole)}
        for fan_outs, hidden in SAMPLINGS.items():
            batches = (minibatch(a, fan_outs, rng) for _ in range(BATCHES))
            sampled = [(x[nodes], edges, labels[nodes]) for nodes, edges in batches]
            models[f"GraphSAGE {fan_outs}"] = GraphSAGE(FEATURES, hidden, len(fan_outs), CLASSES), sampled
    ways = {"PyG": lambda model: model, "tvm_dsm": tvm_dsm.torch.accelerate}
    ways |= (
        {"PyG, compiled": lambda model: torch.compile(model, dynamic=isinstance(model, GraphSAGE))}
        if options.compile
        else {}
    )
    print("| Model | By | ms | MB | Gradient's distance from PyG's |")
    for name, (model, graphs) in models.items():
        versions = [way(copy.deepcopy(model)) for way in ways.values()]
        turns = [[measured(each, graphs, options.steps) for each in versions] for _ in range(TURNS)]
        want = turns[0][0][0]
        for label, own in zip(ways, zip(*turns, strict=True), strict=True):
            ms, error = statistics.median(each[1] for each in own), torch.dist(own[0][0], want) / want.norm()
            print(f"| {name} | {label} | {ms:.2f} | {own[-1][2]} | {error:.0e} |", flush=True)


if __name__ == "__main__":
    main()
