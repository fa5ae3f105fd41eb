"""Chains of NHWC convolutions, each with its meaning in NumPy."""

import random

import numpy as np
from programs import Program, module, numpy_dtype
from tvm import te, topi


def convolved(x, w, stride, pad, name):
    """The weights are [out, height, width, in]."""
    x = topi.nn.pad(x, (0, pad, pad, 0), name=f"{name}_pad") if pad else x
    r, s, c = (te.reduce_axis((0, extent), axis) for extent, axis in zip(w.shape[1:], "rsc", strict=True))
    sides = [(int(x.shape[i]) - int(w.shape[i])) // stride + 1 for i in (1, 2)]

    def element(n, i, j, o):
        return te.sum(
            x[n, i * stride + r, j * stride + s, c].astype("float32") * w[o, r, s, c].astype("float32"), [r, s, c]
        )

    return te.compute((x.shape[0], *sides, w.shape[0]), element, name=name)


def in_numpy(x, w, stride, pad):
    padded = np.pad(x, [(0, 0), (pad, pad), (pad, pad), (0, 0)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, w.shape[1:3], (1, 2))[:, ::stride, ::stride]
    return np.einsum("nijcrs,orsc->nijo", windows, w, optimize=True)


def conv_chain(image, *layers, dtype="float16", bias=False):
    """A layer is its output channels, the side of its filter, its stride and its padding. ReLU comes between two."""
    y = te.placeholder(image, dtype, "X")
    params = [y]
    for n, (channels, side, stride, pad) in enumerate(layers):
        params.append(te.placeholder((channels, side, side, y.shape[-1]), dtype, f"W{n}"))
        y = convolved(y, params[-1], stride, pad, f"conv{n}")
        if bias:
            params.append(te.placeholder((channels,), dtype, f"B{n}"))
            y = topi.add(y, topi.cast(params[-1], "float32"))
        y = topi.cast(topi.nn.relu(y) if n + 1 < len(layers) else y, dtype)

    def meaning(x, *rest):
        rest = iter(rest)
        for n, (_, _, stride, pad) in enumerate(layers):
            x = np.maximum(x, 0).astype(numpy_dtype(dtype)).astype(np.float64) if n else x
            x = in_numpy(x, next(rest), stride, pad) + (next(rest) if bias else 0)
        return x

    return Program(module(*params, y), meaning, dtype)


def sample(seed):
    rng = random.Random(seed)

    def channels():
        return rng.choice([3, 8, 16, 20, 24, 64])

    def layer():
        side = rng.choice([1, 3])
        return channels(), side, rng.choice([1, 1, 2]), rng.choice([side // 2, side // 2, 0, 1])

    image = (rng.choice([1, 2, 3]), rng.randint(7, 12), rng.randint(7, 12), channels())
    layers = [layer() for _ in range(rng.choice([1, 2, 2, 2]))]
    return conv_chain(image, *layers, dtype=rng.choice(["float16", "float16", "bfloat16"]), bias=rng.random() < 0.5)
