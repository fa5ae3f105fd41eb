"""A rough time for a sparse plan: enough to order the first trials. The constants are estimates, not fits."""

import math

import numpy as np

from tvm_dsm.dataflow.sizes import ceil_div
from tvm_dsm.errors import ResourceError
from tvm_dsm.hardware import H100

from .packing import MAX_PADDING, slot_limit
from .plan import WARP, Part, Plan, parts
from .product import Product
from .statistics import Load, Statistics

_CYCLES_PER_US, _LINE = 2800, 64
_CYCLES_PER_LINE = (15, 17, 19.5, 21, 24), (1.0, 2.2, 2.6, 5.5, 7.5)  # by log2 of the bytes that are read again
_L2_BYTES_PER_US, _L1_BYTES_PER_US, _WARP_INSTRUCTIONS_PER_US = 5e6, 2e7, 6e5
_LAUNCH_US, _LOAD_US = 1.2, 0.3


class SparseCost:
    def __init__(self, product: Product, statistics: Statistics, on_gpu: bool) -> None:
        self._product, self._statistics, self._on_gpu = product, statistics, on_gpu
        self._itemsize = product.itemsize
        self._cols = math.prod(product.extents[index] for index in product.col_indices[:1])
        outputs = statistics.rows * product.width if product.reduction else statistics.entries
        self._output_bytes = outputs * product.batches * self._itemsize

    @property
    def least_bytes(self) -> int:
        dense = sum(math.prod(self._product.shape(access)) for access in self._product.dense_operands)
        return self._output_bytes + dense * self._itemsize + self._statistics.entries * (4 + self._itemsize)

    def loads(self, plan: Plan) -> list[tuple[Plan, Load]]:
        """Raises ResourceError for a format that pads too much. The estimate keeps a margin to the packer's limit."""
        statistics, found, shortest = self._statistics, [], 0
        if self._product.reduction is None:
            pieces = statistics.entries / plan.rows + (statistics.rows / 2 if plan.format == "csr" else 0)
            return [(plan, Load(pieces, statistics.entries, statistics.entries, min(plan.rows, statistics.longest)))]
        for part in parts(plan, self._on_gpu):
            found.append((part.plan, self._load(part, statistics.between(shortest, part.longest))))
            shortest = (part.longest or 0) + 1
        if sum(load.slots for _, load in found) > 0.75 * slot_limit(statistics.entries):
            raise ResourceError(f"The format pads to about {MAX_PADDING} slots an entry or more: {plan}.")
        return found

    def predict_us(self, plan: Plan) -> float:
        loads = self.loads(plan)
        return self._gpu_us(plan, loads) if self._on_gpu else self._cpu_us(plan, loads)

    def _load(self, part: Part, rows: Load) -> Load:
        plan, tiles = part.plan, rows.tiles / part.plan.rows
        if plan.format in ("ell", "sell"):
            return self._statistics.slices(plan.rows, part.longest, bool(plan.sort), plan.format == "ell")
        typical = plan.rows * rows.gathers / max(1, rows.tiles)
        if plan.format != "bcsr":
            return Load(tiles, rows.slots, rows.gathers, rows.longest + typical * (plan.rows > 1))
        columns, rest = self._statistics.blocks(plan.rows, plan.cols, plan.fill, plan.skew)
        blocks = columns * rows.slots + tiles * (plan.vector if plan.tensor_cores else 0)
        longest = max(rows.longest, 2 * typical * (columns + rest))
        return Load(tiles, blocks * plan.rows + rest * rows.slots, blocks + rest * rows.slots, longest)

    def _misses(self, plan: Plan) -> float:
        """The share of the gathers that neighbouring rows have not just made."""
        own = self._statistics.blocks(plan.rows, 1, 0)[0] if plan.format == "bcsr" else 1
        return 1.0 if plan.sort else min(1.0, self._statistics.blocks(16, 1, 0)[0] / max(own, 1e-9))

    def _cpu_us(self, plan: Plan, loads: list[tuple[Plan, Load]]) -> float:
        product = self._product
        cycles = sum(self._wide_cycles(*each) if product.lane_index else self._narrow_cycles(*each) for each in loads)
        large = self._output_bytes > 2 << 20
        stores = self._output_bytes / _LINE * (9 if plan.stream else 14 if large else 5)
        copies = 0.0
        if plan.strips_outside:  # each thread makes its own, and both it and the output are walked in short pieces
            pieces = 1 + 2 / plan.repeat
            copies, stores = self._cols * product.width * self._itemsize / _LINE * 8 * pieces, stores * pieces
        shared = (cycles * product.batches + stores) / plan.threads**0.9
        return 1 + 2 * (plan.threads > 1) + (shared + copies * product.batches) / _CYCLES_PER_US

    def _narrow_cycles(self, plan: Plan, load: Load) -> float:
        """With no width, vectors run across a tile's rows, if the format has them side by side."""
        per_tile = 10 + plan.rows * (1 + 2 * bool(plan.sort or plan.bucket))
        if plan.format in ("ell", "sell"):
            return load.slots * (1.3 + 8 / plan.rows) + load.tiles * per_tile
        if plan.format != "bcsr":
            return load.slots * (3 if plan.format in ("csr", "dcsr") else 7) + load.tiles * per_tile
        rest = self._statistics.blocks(plan.rows, plan.cols, plan.fill, plan.skew)[1] * self._statistics.entries
        columns = load.gathers - rest
        per_column = max(3 + 1 / plan.cols, 0.4 * plan.rows) * (2 if plan.rows & (plan.rows - 1) else 1)
        return columns * per_column + 3.5 * rest + load.tiles * per_tile + 10 * min(rest, load.tiles * plan.rows)

    def _wide_cycles(self, plan: Plan, load: Load) -> float:
        product = self._product
        vectors = ceil_div(product.width, plan.vector)
        strips, held = (ceil_div(vectors, plan.repeat), min(plan.repeat, vectors)) if product.reduction else (1, 1)
        reused = self._cols * product.width * self._itemsize / (strips if plan.strips_outside else 1)
        per_line = float(np.interp(math.log2(1 + reused), *_CYCLES_PER_LINE))
        per_line *= 1 if plan.strips_outside or strips == 1 else 1 + 1 / held
        in_memory = product.reduction and (plan.format in ("coo", "csc") or plan.rows * held > 24)
        arithmetic = load.slots * vectors * (2.5 if in_memory else 0.8)
        chain = load.gathers * strips * (4 if plan.format not in ("ell", "sell") else max(2.0, 4 / plan.rows))
        misses = self._misses(plan)
        memory = load.gathers * max(1, product.width * self._itemsize / _LINE) * (misses * per_line + 1 - misses)
        if not product.reduction:
            overhead = load.tiles * (12 + vectors) + load.slots * (
                8 + 16 / plan.repeat + vectors * (plan.format == "coo")
            )
        else:
            overhead = load.tiles * strips * (14 + plan.rows * (1 + 2 * bool(plan.sort) + 14 * bool(plan.fill)))
        return math.hypot(arithmetic, chain, memory) + overhead

    def _gpu_us(self, plan: Plan, loads: list[tuple[Plan, Load]]) -> float:
        product = self._product
        row_bytes = max(16, product.width * self._itemsize) * product.batches
        l1 = l2 = instructions = waiting = path = ctas = 0.0
        for each, load in loads:
            span = 8 * each.vector if each.tensor_cores else each.lanes * each.vector * each.repeat
            strips = ceil_div(product.width, span) * product.batches if product.reduction else product.batches
            held = each.vector * (
                each.repeat if product.reduction else ceil_div(product.width, each.lanes * each.vector)
            )
            ahead = (
                2 * each.vector
                if each.tensor_cores
                else each.unroll * each.cols * (each.rows if "ell" in each.format else 1)
            )
            warps = load.tiles * strips * each.lanes * each.sharers / WARP
            steps = load.gathers / max(1, load.tiles) / (each.sharers * ahead) + 0.5
            if each.tensor_cores:
                per_step = 30 + each.rows * (3.5 if self._itemsize == 4 and each.tensor_cores == 1 else 0.8)
                per_step += 200 * bool(each.fill)
            else:
                per_step = ahead * (8 + held * (load.slots / max(1, load.gathers) + (self._itemsize == 2)))
                per_step *= 3 if each.format in ("coo", "csc") and product.reduction else 1
            joins = math.log2(each.sharers) * (each.rows * held / (4 if each.tensor_cores else 1)) * 2
            joins = joins if product.reduction else steps * ahead * 2 * math.log2(each.lanes)
            instructions += warps * (40 + steps * per_step + joins)
            occupancy = 48 if held * (ahead + each.rows * bool(product.reduction)) <= 24 else 24
            waiting += warps * (2 + steps) * _LOAD_US / (H100.sms * occupancy)
            ctas += warps * WARP / each.threads
            l1 += load.gathers * row_bytes * (2 if not product.reduction and (each.format == "coo" or held > 32) else 1)
            l2 += load.gathers * row_bytes * (0.3 + 0.7 * self._misses(each)) + load.slots * (4 + self._itemsize)
            slowest = load.longest / (each.sharers * ahead) * (_LOAD_US + per_step / 2000)
            path = max(path, slowest + 0.15 * (each.lanes * each.sharers > WARP) * (load.tiles > 0))
        from_dram = self.least_bytes / H100.dram_bytes_per_us * (self.least_bytes > H100.l2_bytes / 2)
        limits: tuple[float, ...] = (
            l1 / _L1_BYTES_PER_US,
            (l2 + self._output_bytes) / _L2_BYTES_PER_US,
            from_dram,
            waiting,
            path,
        )
        limits += (instructions / _WARP_INSTRUCTIONS_PER_US, ctas / 1500)
        return _LAUNCH_US + 0.3 * (plan.cluster > 1) + math.hypot(*limits)
