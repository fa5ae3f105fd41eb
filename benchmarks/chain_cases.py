"""The chains of the FlashFuser paper's evaluation, and how a command line names one."""

import tvm
from tvm import te, topi

import tvm_dsm

# Hidden width, input width, output width.
PLAIN = {
    "G1": (512, 32, 256),
    "G2": (256, 512, 64),
    "G3": (512, 416, 256),
    "G4": (3072, 768, 768),
    "G5": (16384, 4096, 4096),
    "G6": (4096, 1024, 1024),
    "G7": (768, 768, 768),
    "G8": (8192, 2048, 2048),
    "G9": (2048, 512, 512),
    "G10": (1536, 384, 384),
}
GATED = {
    "S1": (8192, 3072, 3072),
    "S2": (5632, 2048, 2048),
    "S3": (11008, 4096, 4096),
    "S4": (8192, 2048, 2048),
    "S5": (11008, 2048, 2048),
    "S6": (8960, 1536, 1536),
    "S7": (9728, 2560, 2560),
    "S8": (3072, 1024, 1024),
}
# Input channels, the image's side, hidden and output channels, and the side of each filter.
CONVOLUTIONS = {
    f"C{first + n}": (width, 56 >> n, *((4 * width, width, 1, 1) if first == 1 else (width, 4 * width, 3, 1)))
    for first in (1, 5)
    for n, width in enumerate((64, 128, 256, 512))
}


def parse(name):
    """Reads G4, S2@16 or gated:8960,1536,1536@512 as (kind, rows, sizes). A convolution has a batch for its rows."""
    name, _, rows = name.partition("@")
    kind = {"G": "plain", "S": "gated", "C": "conv"}.get(name[0]) or name.partition(":")[0]
    sizes = (PLAIN | GATED | CONVOLUTIONS).get(name) or tuple(map(int, name.partition(":")[2].split(",")))
    return kind, int(rows or (1 if kind == "conv" else 128)), sizes


def module(name, dtype="float16"):
    kind, rows, sizes = parse(name)
    if kind == "conv":
        channels, side, hidden, out, first, second = sizes
        x = te.placeholder((rows, side, side, channels), dtype, "X")
        w1 = te.placeholder((hidden, first, first, channels), dtype, "W1")
        w2 = te.placeholder((out, second, second, hidden), dtype, "W2")
        y = convolved(topi.cast(topi.nn.relu(convolved(x, w1)), dtype), w2)
        return tvm.IRModule({"main": te.create_prim_func([x, w1, w2, topi.cast(y, dtype)])})
    hidden, width, out_width = sizes
    activation = "silu" if kind == "gated" else "relu"
    return tvm_dsm.workloads.ffn(
        rows, width, hidden, out_width=out_width, gated=kind == "gated", activation=activation, dtype=dtype
    )


def convolved(image, weights):
    """The image keeps its size."""
    edge, summed = int(weights.shape[1]) // 2, [te.reduce_axis((0, extent)) for extent in weights.shape[1:]]
    padded = topi.nn.pad(image, (0, edge, edge, 0)) if edge else image

    def element(n, y, x, out):
        pixel = padded[n, y + summed[0], x + summed[1], summed[2]]
        return te.sum(pixel.astype("float32") * weights[(out, *summed)].astype("float32"), summed)

    return te.compute((*image.shape[:3], weights.shape[0]), element, name=f"{weights.name}_sums")
