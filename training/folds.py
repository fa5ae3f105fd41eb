"""A fold holds out two families of matrices, with all their augmented copies, and a third of the chains' shapes."""

import zlib

import patterns
import tasks

SEEDS, FOLDS = range(5), range(3)


def fold_of(name):
    """None for a small generated pattern, which is never held out."""
    if is_large(name):
        return int(name.case.partition("~")[2]) % len(FOLDS)
    if name.op == "chain":
        return zlib.crc32(repr(tasks.chain_cases.parse(name.case)[2]).encode()) % len(FOLDS)
    if name.op == "layer":  # those of the same widths go together, whatever their rows
        return zlib.crc32(name.case.partition("-")[0].encode()) % len(FOLDS)
    family = patterns.family_of(name.case)
    return list(patterns.FAMILIES).index(family) % len(FOLDS) if family in patterns.FAMILIES else None


def is_large(name):
    return name.case.startswith(("social~", "crowd~", "volume~"))


def as_shipped(name):
    return name.case not in patterns.REAL
