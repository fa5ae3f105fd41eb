"""`load`: from an exported file to a kernel or a model."""

import os
from pathlib import Path
from typing import Any

from .runtime import binary
from .runtime.kernel import Kernel
from .sparse import composite_kernel
from .sparse.kernel import SparseKernel
from .sparse.program_kernel import RECIPE, ProgramKernel


def load(path: str | os.PathLike[str]) -> Any:
    """Opens the export of a kernel or a model. The file is native code, so load only those that you trust."""
    built = binary.load_exported(Path(path))
    if built.module.implements_function("vm_load_executable"):
        from .relax.model import Model  # late, as Relax takes a while to import

        return Model.of_export(built, Path(path))
    if built.signature.recipe == composite_kernel.RECIPE:
        return composite_kernel.CompositeKernel.of_export(built, Path(path))
    if built.signature.recipe.startswith(RECIPE):
        return ProgramKernel.of_export(built, Path(path))
    return SparseKernel.of_export(built, Path(path)) if built.signature.recipe else Kernel(built)
