"""From a scheduled logical function to the function that runs."""

from tvm import tirx
from tvm.target import Target

from tvm_dsm.codegen.host import Program
from tvm_dsm.runtime.target import gpu_architecture

from .cpu import lower_for_cpu
from .dense_format import lower_dense_format
from .gpu import lower_for_gpu
from .legality import check
from .levels import read_plan
from .logical import product_of
from .physical import Function
from .plan import Plan
from .product import Product


def lower_sparse(func: tirx.PrimFunc, target: Target) -> Program:
    return lower_plan(product_of(func), read_plan(func), gpu_architecture(target))


def lower_plan(product: Product, plan: Plan, architecture: str | None) -> Program:
    check(product, plan, architecture)
    function = Function(product, plan, architecture)
    if plan.format == "dense":
        return lower_dense_format(function)
    return lower_for_gpu(function) if architecture else lower_for_cpu(function)


def plan_identity(product: Product, plan: Plan) -> str:
    """All that `lower_plan` depends on. The sparse operand's extents are run-time numbers."""
    dense = {index: extent for index, extent in product.extents.items() if index not in product.sparse.indices}
    numbers = sorted((name, value) for name, value in product.operands.items() if isinstance(value, float))
    return repr((product.text, product.sparse.name, dense, numbers, product.dtype, product.scatters, plan))
