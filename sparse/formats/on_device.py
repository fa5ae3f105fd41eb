"""Packs the formats that are lists of entries with PyTorch's operations, on the device where the entries are.

With one CSR part in the rows' own order, or COO chunks, it needs no count from the device, and so never waits for it.
"""

import functools
import sys
from dataclasses import dataclass
from typing import Any, NamedTuple

from tvm_dsm.ir.arithmetic import ceil_div

from ..notation.product import SparseProduct
from .ordering import BY_LENGTH
from .packing import ROW_COST
from .plan import SparsePlan, parts

_SPARE = 8  # a kernel may load one element past an empty array
_parts_of = functools.cache(parts)


class DeviceRows(NamedTuple):
    """A matrix's entries, sorted by one of its axes. Each field is a tensor of int32."""

    starts: Any
    own: Any
    other: Any
    positions: Any

    @staticmethod
    def of(own: Any, other: Any, count: int) -> "DeviceRows":
        torch, (own, order) = sys.modules["torch"], own.sort(stable=True)
        starts = torch.searchsorted(own, torch.arange(count + 1, dtype=own.dtype, device=own.device), out_int32=True)
        return DeviceRows(starts, own, other[order], order.int())


@dataclass(frozen=True, eq=False)
class DevicePacked:
    """As `Packed`."""

    index: Any
    numbers: dict[str, int]
    _sources: list[Any]

    @property
    def sources(self) -> Any:
        return sys.modules["torch"].cat([*self._sources, self.index.new_full((_SPARE,), -1)])


def packs_on_device(product: SparseProduct, plan: SparsePlan) -> bool:
    if len(product.row_indices) != 1 or len(product.col_indices) != 1:
        return False
    return plan.format in ("csr", "dcsr") if product.reduction else not (plan.level.has_blocks or plan.shares)


def pack_on_device(product: SparseProduct, plan: SparsePlan, rows: DeviceRows) -> DevicePacked:
    """Of the orders of the rows, it knows only that by length. The others change nothing but the speed."""
    torch = sys.modules["torch"]
    shares = torch.arange(plan.threads + 1) if rows.own.is_cpu else None
    arrays, numbers, sources = _parts(plan, rows, shares) if product.reduction else _chunks(plan, rows, shares)
    start = 0
    for name, each in arrays.items():
        numbers[name], start = start, start + len(each)
    return DevicePacked(torch.cat([*(each.int() for each in arrays.values()), rows.starts[:_SPARE]]), numbers, sources)


def _parts(plan: SparsePlan, rows: DeviceRows, shares: Any) -> tuple[dict[str, Any], dict[str, int], Any]:
    torch, lengths, shortest = sys.modules["torch"], rows.starts.diff(), 0
    arrays, numbers, sources = {"entries": lengths}, dict[str, int](), list[Any]()
    for number, part in enumerate(_parts_of(plan, not rows.own.is_cpu)):
        own = {"starts": rows.starts, "col0": rows.other, "col1": rows.positions}
        if part.listed:
            fits = (lengths >= shortest) & (part.longest is None or lengths <= part.longest)
            members = fits.nonzero()[:, 0]
            members = (
                members[lengths[members].argsort(descending=True, stable=True)] if plan.sort == BY_LENGTH else members
            )
            starts, entries = _ranges(rows.starts[members], lengths[members])
            own = {"starts": starts, "col0": rows.other[entries], "col1": rows.positions[entries], "rows": members}
        starts = own["starts"]
        if shares is not None:
            work = starts + ROW_COST * _counting(starts, len(starts))
            own["bounds"] = torch.searchsorted(work, shares * work[-1] // (len(shares) - 1))
        counts = {"tiles": len(starts) - 1, "last": len(own["col0"]) - 1, "values": sum(map(len, sources))}
        arrays |= {f"{number}.{name}": each for name, each in own.items()}
        numbers |= {f"{number}.{name}": each for name, each in counts.items()}
        sources.append(own["col1"])
        shortest = (part.longest or 0) + 1
    return arrays, numbers, sources


def _chunks(plan: SparsePlan, rows: DeviceRows, shares: Any) -> tuple[dict[str, Any], dict[str, int], Any]:
    torch, count = sys.modules["torch"], len(rows.own)
    if plan.level.lists_rows:
        owners, starts = rows.own, _counting(rows.own, ceil_div(count, plan.rows)) * plan.rows
        ends = (starts + plan.rows).clamp(max=count)
    else:
        counts = -(-rows.starts.diff().long() // plan.rows)
        owners = torch.repeat_interleave(counts)
        starts = rows.starts[owners] + _ranges(0 * counts, counts)[1] * plan.rows
        ends = torch.minimum(starts + plan.rows, rows.starts[owners + 1])
    arrays = {"rows": owners, "col0": rows.other, "positions": rows.positions}
    arrays |= {"ranges": torch.stack((starts, ends), 1).flatten()}
    arrays |= {} if shares is None else {"bounds": shares * len(starts) // (len(shares) - 1)}
    return arrays, {"tiles": len(starts), "last": count - 1, "values": 0}, [rows.positions]


def _ranges(starts: Any, lengths: Any) -> tuple[Any, Any]:
    """Where each starts once they are end to end, and the numbers in them."""
    torch = sys.modules["torch"]
    pointers = torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
    shifts = torch.repeat_interleave(starts - pointers[:-1], lengths)
    return pointers, shifts + _counting(shifts, len(shifts))


def _counting(like: Any, count: int) -> Any:
    return sys.modules["torch"].arange(count, device=like.device)
