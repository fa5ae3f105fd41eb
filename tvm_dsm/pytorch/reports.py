"""What the backend has done with each layer that it found."""

import logging
from dataclasses import dataclass

_log = logging.getLogger("tvm_dsm")


@dataclass(frozen=True)
class Outcome:
    layer: str
    count: int
    reason: str | None
    """Why it was left with PyTorch, or None if it was replaced."""
    time_us: float | None = None
    torch_us: float | None = None

    @property
    def replaced(self) -> bool:
        return self.reason is None

    def __str__(self) -> str:
        times = f" ({self.time_us:.1f} us against {self.torch_us:.1f})" if self.time_us and self.torch_us else ""
        verdict = "replaced" if self.replaced else f"left with PyTorch, as {self.reason}"
        return f"{self.count} x {self.layer}: {verdict}{times}"


class Report(tuple[Outcome, ...]):
    def __str__(self) -> str:
        return "\n".join(map(str, self)) or "No linear layer has been compiled."


_outcomes: list[Outcome] = []


def note(outcome: Outcome) -> None:
    _log.info("%s", outcome)
    _outcomes.append(outcome)


def report(*, clear: bool = False) -> Report:
    """Of every graph that has been compiled in this process, or since the last `clear`."""
    found = Report(_outcomes)
    if clear:
        del _outcomes[: len(found)]
    return found
