"""What a compiled function takes. It is stored with an exported kernel."""

import json
from dataclasses import asdict, dataclass
from typing import Literal

from ..errors import FormatError

FORMAT = 1

Shape = tuple[int | str, ...]


@dataclass(frozen=True)
class Param:
    name: str
    shape: Shape | None
    """A name stands for an extent that is known only at the call. None means a scalar."""
    dtype: str
    role: Literal["input", "output", "inout"] = "input"


@dataclass(frozen=True)
class Signature:
    params: tuple[Param, ...]
    scratch: tuple[Param, ...]
    """Arrays that the function takes after `params`, and that the caller never sees."""
    architecture: str | None
    """The GPU that it was built for, or None for the CPU."""
    alignment: int
    recipe: str = ""
    """For a family whose function also takes constants, such as a packed matrix: how to make them."""

    def to_json(self) -> str:
        return json.dumps({"format": FORMAT, **asdict(self)})

    @staticmethod
    def from_json(text: str) -> "Signature":
        fields = json.loads(text)
        if (version := fields.pop("format")) > FORMAT:
            raise FormatError(f"The kernel has format {version}, and this release reads {FORMAT}. Upgrade tvm_dsm.")
        for key in ("params", "scratch"):
            fields[key] = tuple(
                Param(**{**each, "shape": None if each["shape"] is None else tuple(each["shape"])})
                for each in fields[key]
            )
        return Signature(**fields)
