"""The work that each part of a plan's format has, for a pattern."""

import math

from tvm_dsm.errors import ResourceError

from ..notation.product import SparseProduct
from .packing import slot_limit
from .plan import SparsePlan, held_rows, parts
from .statistics import BAND_ROWS, Load, Statistics

_HEIGHTS = (1, 4, 16, 64, BAND_ROWS)


class Loads:
    def __init__(self, product: SparseProduct, statistics: Statistics, on_gpu: bool) -> None:
        self.product, self.statistics, self._on_gpu = product, statistics, on_gpu
        self.itemsize, self.row_bytes = product.itemsize, product.width * product.itemsize
        self.cols = math.prod(product.extents[index] for index in product.col_indices[:1])
        outputs = statistics.rows * product.width if product.reduction else statistics.entries
        self.output_bytes = outputs * product.batches * self.itemsize
        dense = sum(math.prod(product.array_shape(access, statistics.entries)) for access in product.dense_operands)
        self.least_bytes = self.output_bytes + dense * self.itemsize + statistics.entries * (4 + self.itemsize)

    def of(self, plan: SparsePlan) -> list[tuple[SparsePlan, Load]]:
        """Raises ResourceError for a format that pads too much. The estimate keeps a margin to the packer's limit."""
        statistics, found, shortest = self.statistics, [], 0
        if self.product.reduction is None and not plan.level.has_blocks:
            entries = statistics.entries
            runs = statistics.blocks(1, plan.panel)[0] / plan.panel * entries if plan.panel else statistics.rows
            chunks = entries / plan.rows if plan.level.lists_rows else max(runs, entries / plan.rows + runs / 2)
            return [(plan, Load(chunks, entries, entries, min(plan.rows, statistics.longest)))]
        if self.product.reduction is None:
            width, tiles = 8 * plan.repeat, statistics.rows / plan.rows
            columns = statistics.blocks(plan.rows, sort=plan.sort)[0] * statistics.entries + tiles * width / 2
            found.append((plan, Load(columns / width, columns * plan.rows, columns, width)))
        else:
            for part in parts(plan, self._on_gpu):
                rows = statistics.between(shortest, part.longest)
                found.append((part.plan, part.plan.level.count(statistics, part, rows, self.cols)))
                shortest = (part.longest or 0) + 1
        if sum(load.slots for _, load in found) > 0.75 * slot_limit(plan, statistics.entries):
            raise ResourceError(f"The format pads to too many slots for each entry: {plan}.")
        return found

    def misses(self, plan: SparsePlan, rows: float) -> float:
        """The share of the gathers that about this many neighbouring rows have not just made."""
        own = self.statistics.blocks(plan.rows, sort=plan.sort)[0] if plan.level.shares_columns else 1
        height = next((each for each in _HEIGHTS if 2 * each > rows), BAND_ROWS)
        return min(1.0, self.statistics.blocks(height, sort=plan.sort)[0] / max(own, 1e-9))

    def bands(self, plan: SparsePlan) -> list[float]:
        return self.statistics.bands(plan.sort, plan.bands, held_rows(self.product, plan))

    def matrix_bytes(self, plan: SparsePlan, load: Load) -> float:
        """Of one part."""
        values = (
            load.slots / 4 + self.statistics.entries * self.itemsize if plan.bitmaps else load.slots * self.itemsize
        )
        return values + load.gathers * (2 if plan.offsets else 4)

    def left_over(self, plan: SparsePlan) -> float:
        """The share of the entries that BCSR keeps as CSR."""
        return self.statistics.blocks(plan.rows, plan.cols, plan.fill, plan.skew, plan.sort)[1] if plan.fill else 0

    def counts(self, loads: list[tuple[SparsePlan, Load]]) -> dict[str, float]:
        """What a learned model can use on either device."""
        entries, product = max(1, self.statistics.entries), self.product
        plan, main = next((each for each in loads if each[0].level.loops), loads[0])
        return {
            "width": product.width,
            "itemsize": self.itemsize,
            "sampled": product.reduction is None,
            "least_bytes": self.least_bytes,
            "output_bytes": self.output_bytes,
            "gathered_bytes": self.statistics.used_cols * self.row_bytes,
            "parts": len(loads),
            "padding": sum(load.slots for _, load in loads) / entries,
            "gathers": sum(load.gathers for _, load in loads) / entries,
            "elsewhere": sum(load.gathers for each, load in loads if each is not plan) / entries,
            "left_over": self.left_over(plan),
            "tile_length": main.gathers / max(1, main.tiles),
            "near_misses": self.misses(plan, 16),
            "far_misses": self.misses(plan, BAND_ROWS),
        }
