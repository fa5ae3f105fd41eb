"""From a scheduled logical function to the function that runs."""

from tvm import tirx
from tvm.target import Target

from tvm_dsm.codegen.host import Program
from tvm_dsm.runtime.target import gpu_architecture

from .codegen.dots import Dots
from .codegen.function import Function
from .cpu.lowering import lower_for_cpu
from .formats.plan import SparsePlan
from .gpu.dense_format import lower_dense_format
from .gpu.lowering import lower_for_gpu
from .legality import check
from .logical import product_of
from .notation.product import SparseProduct
from .schedule import read_plan


def lower_sparse(func: tirx.PrimFunc, target: Target) -> Program:
    return lower_plan(product_of(func), read_plan(func), gpu_architecture(target))


def lower_plan(product: SparseProduct, plan: SparsePlan, architecture: str | None, dots: Dots | None = None) -> Program:
    check(product, plan, architecture)
    function = Function(product, plan, architecture)
    if plan.is_dense:
        return lower_dense_format(function)
    return lower_for_gpu(function, dots) if architecture else lower_for_cpu(function, dots)


def plan_identity(product: SparseProduct, plan: SparsePlan) -> str:
    """All that `lower_plan` depends on. The sparse operand's extents are run-time numbers."""
    dense = {index: extent for index, extent in product.extents.items() if index not in product.sparse.indices}
    numbers = sorted((name, value) for name, value in product.operands.items() if isinstance(value, float))
    forms = product.wide, product.varying, list(map(product.axes, product.dense_operands))
    return repr((product.text, product.sparse.name, dense, numbers, product.dtype, product.scatters, forms, plan))
