"""The patterns that the cost model is trained on: real ones, changed copies of them, and generated ones.

A name is `cora`, `cora~crop~1` for an augmented copy, or `graph~3` for a generated pattern. The last number is a seed.
"""

import pathlib
import zlib

import numpy as np
import scipy.sparse

# docs/performance.md credits their sources.
FAMILIES = {
    "structures": ("bcsstk16", "bcsstk38", "mhd4800a", "conf5_0-4x4-18"),
    "stencils": ("kim1", "stokes64s", "obstclae", "Trefethen_20000", "cca"),
    "programs and circuits": ("c-46", "lp_cre_b", "rajat01"),
    "blocks": ("nemspmm1_16x4_0", "Trec6_16x16_9", "bert_layer11_output"),
    "pruned weights": ("dlmc_tf_ffn1_mag90", "dlmc_tf_ffn2_vd70", "dlmc_rn50_conv1x1_mag50"),
    "graphs": ("cora", "pubmed", "web-Google_10k", "wiki_squirrel", "blogcatalog", "soc-Slashdot0902"),
}
REAL = tuple(name for names in FAMILIES.values() for name in names)
_MOST_ENTRIES = 1_200_000


def family_of(name):
    return next((family for family, names in FAMILIES.items() if name.partition("~")[0] in names), "generated")


def is_augmented(name):
    return name.count("~") == 2


def pattern(name, folder):
    """`folder` has the real ones, as SciPy's .npz files."""
    base, *rest = name.split("~")
    rng = np.random.default_rng(zlib.crc32(name.encode()))
    if len(rest) == 1:
        return GENERATORS[base](rng)
    real = scipy.sparse.coo_array(scipy.sparse.load_npz(pathlib.Path(folder, f"{base}.npz")))
    return AUGMENTATIONS[rest[0]](real, rng) if rest else real


def of_entries(rows, cols, shape):
    return scipy.sparse.csr_array((np.ones(len(rows), np.float32), (rows, cols)), shape=shape)


def resize(a, rng):
    """Scales both axes, which merges entries or spreads them."""
    shape = [max(64, int(n * 2 ** rng.uniform(-2, 1))) for n in a.shape]
    return of_entries(
        *(axis.astype(np.int64) * new // old for axis, new, old in zip(a.coords, shape, a.shape, strict=True)), shape
    )


def block(a, rng):
    """Turns each entry of a corner into a dense block."""
    height, width = rng.choice([2, 3, 4, 8]), rng.choice([1, 2, 3, 4])
    corner = a.tocsr()[:, : 100_000 // width]
    fitting = np.searchsorted(corner.indptr, _MOST_ENTRIES / (height * width))
    corner = corner[: min(fitting, a.shape[0] // height)]
    return scipy.sparse.kron(corner, np.ones((height, width), np.float32), "csr")


def crop(a, rng):
    """Keeps a window round one entry."""
    share, entry = rng.uniform(0.3, 0.7), rng.integers(a.nnz)
    starts = [int(axis[entry] * (1 - share)) for axis in a.coords]
    return a.tocsr()[tuple(slice(start, start + int(share * n) + 1) for start, n in zip(starts, a.shape, strict=True))]


def permute(a, rng):
    """Shuffles rows and columns, within windows or throughout."""
    window = rng.choice([32, 1024, 1 << 30])
    orders = [np.argsort(np.arange(n) // window + rng.random(n)) for n in a.shape]
    return of_entries(*(order[axis] for order, axis in zip(orders, a.coords, strict=True)), a.shape)


def power_law(rng, rows=None, entries=None):
    """Chung and Lu's graph: both ends of an edge are drawn by a node's weight."""
    rows = rows or int(2 ** rng.uniform(10, 16.5))
    entries = entries or min(_MOST_ENTRIES, int(rows * 2 ** rng.uniform(1.5, 6)))
    weights = rng.permutation(np.arange(1.0, rows + 1) ** -rng.uniform(0.4, 0.9))
    return of_entries(*rng.choice(rows, (2, entries), p=weights / weights.sum()), (rows, rows))


def social(rng, nodes=None, edges=None):
    """A large graph with communities of uneven sizes, whose nodes are numbered at random."""
    nodes, edges = nodes or int(2 ** rng.uniform(15.5, 18)), edges or int(2 ** rng.uniform(20.5, 22.5))
    bounds = np.unique([0, nodes, *rng.integers(nodes, size=nodes >> rng.integers(8, 12))])
    sources = rng.integers(nodes, size=edges)
    anchors = np.where(rng.random(edges) < rng.uniform(0.5, 0.95), sources, rng.integers(nodes, size=edges))
    own, ids = np.searchsorted(bounds, anchors, "right") - 1, rng.permutation(nodes)
    targets = bounds[own] + (np.diff(bounds)[own] * rng.random(edges) ** rng.uniform(1, 3)).astype(int)
    return of_entries(ids[sources], ids[targets], (nodes, nodes))


def crowd(rng):
    """Likewise, with more edges for each node, in both directions."""
    a = social(rng, int(2 ** rng.uniform(15, 18.5)), int(2 ** rng.uniform(21, 22.7)))
    return a + a.T


def pruned(rng):
    """A weight matrix with random entries, or random blocks, left."""
    shape, size = 2 ** rng.integers(8, 13, 2), rng.choice([1, 1, 1, 4, 16])
    density = min(2 ** rng.uniform(-6, -0.7), _MOST_ENTRIES / shape.prod())
    kept = rng.random(shape // size) < density * rng.gamma(8, 1 / 8, (shape[0] // size, 1))
    return scipy.sparse.kron(scipy.sparse.csr_array(kept), np.ones((size, size), np.float32), "csr")


def mesh(rng, entries=None, rows=80_000):
    """A stencil on a grid of two or three axes, with one or more unknowns at each point."""
    axes, unknowns, is_box = rng.integers(2, 4), rng.choice([1, 1, 2, 3, 6]), rng.random() < 0.5
    per_point = (3**axes if is_box else 2 * axes + 1) * unknowns**2
    side = max(4, int(min(rows / unknowns, (entries or 2 ** rng.uniform(15, 20)) / per_point) ** (1 / axes)))
    grid = line = scipy.sparse.diags_array([1.0, 1.0, 1.0], offsets=(-1, 0, 1), shape=(side, side))
    for _ in range(axes - 1):
        grid = scipy.sparse.kron(grid, line, "csr") if is_box else scipy.sparse.kronsum(grid, line, "csr")
    return scipy.sparse.kron(grid, np.ones((unknowns, unknowns), np.float32), "csr")


def volume(rng):
    """A mesh that does not fit in a GPU's L2."""
    return mesh(rng, 2 ** rng.uniform(22, 24), 1_500_000)


def band(rng):
    """Rows of uneven length round the diagonal, some of them empty."""
    rows = int(2 ** rng.uniform(9, 16))
    lengths = rng.geometric(1 / min(2 ** rng.uniform(1, 6), _MOST_ENTRIES / rows), rows) - 1
    owners = np.repeat(np.arange(rows), lengths)
    cols = owners + rng.normal(0, 2 ** rng.uniform(3, 11), len(owners)).astype(int)
    return of_entries(owners, cols % rows, (rows, rows))


AUGMENTATIONS = {"resize": resize, "block": block, "crop": crop, "permute": permute}
GENERATORS = {"graph": power_law, "pruned": pruned, "mesh": mesh, "band": band, "social": social}
GENERATORS |= {"crowd": crowd, "volume": volume}


def copies(seed):
    """One augmented copy of each real pattern."""
    kinds = list(AUGMENTATIONS)
    return [f"{name}~{kinds[(i + seed) % len(kinds)]}~{seed}" for i, name in enumerate(REAL)]


def generated(seed):
    return [f"{kind}~{3 * seed + i}" for kind in GENERATORS for i in range(3)]
