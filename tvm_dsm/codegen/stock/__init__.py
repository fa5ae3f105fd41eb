"""Any function that has no plan: untuned schedules, block by block, and TVM's own lowering."""

from .lowering import has_threads, lower_stock
from .scheduling import stock_schedule

__all__ = ["has_threads", "lower_stock", "stock_schedule"]
