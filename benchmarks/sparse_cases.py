"""The sparse products that the benchmarks and the training share."""

PRODUCTS = {
    "SpMV": "C[i] = A[i,k] * B[k]",
    "SpMM": "C[i,j] = A[i,k] * B[k,j]",
    "SDDMM": "D[i,j] = A[i,j] * B[i,k] * C[j,k]",
}


def dense_shapes(op, shape, width):
    rows, cols = shape
    if op == "SDDMM":
        return {"B": (rows, width), "C": (cols, width)}
    return {"B": (cols,) if op == "SpMV" else (cols, width)}
