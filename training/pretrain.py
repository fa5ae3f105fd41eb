"""Trains the cost model that ships in the wheel, from the stored measurements. It needs PyTorch, and no GPU.

    python training/pretrain.py

The real matrices are left out, so that they stay a test. Their augmented copies are in.
"""

import dataclasses
import functools
import hashlib

import measurements
import policies
from folds import as_shipped

from tvm_dsm.cost import storage
from tvm_dsm.cost.modalities import of_choice
from tvm_dsm.cost.model import PRETRAINED
from tvm_dsm.cost.prior import Prior

TREES = 500


def training_set(tables):
    return [table for table in tables if as_shipped(table.name)]


def train(measured, trees=TREES, seed=0, encoder_steps=3000, **options):
    """From each task's space and times, with no policies. Trees that serve two kinds of space rank chains worse."""
    import encoder  # late, as the fingerprint needs no PyTorch

    fit_encoder = functools.partial(encoder.fit, steps=encoder_steps, seed=seed) if encoder_steps else None
    prior, by_version = Prior(), {}
    # The first stage learns the patterns' embedding, so it needs the tasks that have one.
    for space, times in sorted(measured, key=lambda task: task[0].surroundings().images is None):
        by_version.setdefault(space.version, []).append((space, times))
    for own in by_version.values():
        prior = prior.trained(own, trees, fit_encoder=fit_encoder, seed=seed, **options)
    return prior


def fingerprint(tables):
    """Changes with the measurements, a space's version or knobs, and what the model is told about a plan."""
    digest = hashlib.sha256()
    for table in tables:
        space, choices = table.space, list(table.times_us)
        rows = [of_choice(choice, space.estimate(choice)) for choice in choices[:: 1 + len(choices) // 4]]
        rows += [space.surroundings().pattern, space.surroundings().hardware]
        rounded = [{name: f"{value:.3g}" for name, value in row.items()} for row in rows]
        digest.update(repr((str(table.name), len(choices), space.version, space.sketches, rounded)).encode())
    return digest.hexdigest()[:16]


if __name__ == "__main__":
    everything = training_set(measurements.read().values())
    prior = train([(table.space, table.times_us) for table in everything], threads=2)
    prior = dataclasses.replace(prior, policies=policies.fit(prior, [table.name for table in everything]))
    storage.write(PRETRAINED, prior, {"fingerprint": fingerprint(everything)})
    print(f"{PRETRAINED.name}: {PRETRAINED.stat().st_size} bytes")
