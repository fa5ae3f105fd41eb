"""Trains the pattern's encoder on the ranking of each sparse task's plans. It needs PyTorch."""

import numpy as np
import torch

from tvm_dsm.cost.encoder import HEADS, PATCH, Encoder, forward, logs
from tvm_dsm.cost.ranker import ORDER_ONLY, OUTLIER, importance

HIDDEN, TOKEN = 96, 16
TASKS_IN_BATCH, PLANS_IN_BATCH = 24, 24
RATE, DECAY, DROPPED = 6e-3, 0.05, 0.3


def fit(queries, pixels, steps, seed):
    """The loss is that of the trees. A pattern's tokens are dropped now and then, as there are so few patterns."""
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)
    torch.set_num_threads(1)
    encoder = _scaled_for(queries)
    inputs = (encoder.inputs(query.rows, own) for query, own in zip(queries, pixels, strict=True))
    candidates, tokens = zip(*inputs, strict=True)
    candidates, tokens = (torch.tensor(np.concatenate(each), dtype=torch.float32) for each in (candidates, tokens))
    targets = torch.tensor(np.concatenate([query.log_times - query.guesses for query in queries]), dtype=torch.float32)
    shares = np.cumsum(np.concatenate([(own := importance(query)) / own.sum() for query in queries]))
    weights = _first_weights(candidates.shape[1], tokens.shape[1])
    optimiser = torch.optim.AdamW(weights.values(), RATE, weight_decay=DECAY, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, RATE, steps, pct_start=0.1)
    owners = torch.arange(TASKS_IN_BATCH).repeat_interleave(PLANS_IN_BATCH)
    for _ in range(steps):
        tasks = rng.integers(len(queries), size=TASKS_IN_BATCH)
        plans = np.searchsorted(shares[:-1], tasks[owners] + rng.random(len(owners)))
        kept = tokens[tasks] * (torch.rand(len(tasks), tokens.shape[1], 1) > DROPPED)
        errors = (forward(weights, candidates[plans], kept, owners) - targets[plans]).view(len(tasks), -1)
        errors = errors - ORDER_ONLY * errors.mean(1, keepdim=True)
        optimiser.zero_grad()
        torch.nn.functional.huber_loss(errors, torch.zeros_like(errors), delta=OUTLIER / 3).backward()
        optimiser.step()
        schedule.step()
    return Encoder(encoder.names, encoder.weights | {name: w.detach().numpy() for name, w in weights.items()})


def _scaled_for(queries):
    rows = [row for query in queries for row in query.rows[::4]]
    known = sorted({name for row in rows for name in row if not name.startswith("pattern.image")})
    pattern = [name for name in known if name.startswith("pattern.")]
    names = (*(name for name in known if name not in pattern), *(pattern + [""] * PATCH)[:PATCH])
    values = np.ma.masked_invalid(logs(names, rows, {}))
    deviation = values.std(0).filled(0)
    # A feature that never varies, such as a sketch's name, counts by being there.
    mean = np.where(deviation > 0.01, values.mean(0).filled(0), 0)
    return Encoder(names, {"mean": mean, "deviation": np.where(deviation > 0.01, deviation, 2)})


def _first_weights(features, tokens):
    matrices = {
        "embed": (tokens, PATCH, TOKEN),
        "first": (features, HIDDEN),
        "query": (HIDDEN, HEADS * TOKEN),
        "second": (HIDDEN, HIDDEN),
        "seen": (HEADS * TOKEN, HIDDEN),
    }
    zeros = {"place": (tokens, TOKEN), "first_bias": HIDDEN, "second_bias": HIDDEN, "last": HIDDEN}
    weights = {name: torch.randn(shape) * (0.5 / shape[-2]) ** 0.5 for name, shape in matrices.items()}
    weights |= {name: torch.zeros(shape) for name, shape in zeros.items()}
    return {name: each.requires_grad_() for name, each in weights.items()}
