"""The chains of the FlashFuser paper's evaluation, and how a command line names one."""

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


def parse(name):
    """Reads G4, S2@16 or gated:8960,1536,1536@512 as (gated, rows, hidden, width, out_width)."""
    name, _, rows = name.partition("@")
    sizes = (PLAIN | GATED).get(name) or map(int, name.partition(":")[2].split(","))
    return name in GATED or name.startswith("gated:"), int(rows or 128), *sizes


def module(name, dtype="float16"):
    gated, rows, hidden, width, out_width = parse(name)
    activation = "silu" if gated else "relu"
    return tvm_dsm.workloads.ffn(
        rows, width, hidden, out_width=out_width, gated=gated, activation=activation, dtype=dtype
    )
