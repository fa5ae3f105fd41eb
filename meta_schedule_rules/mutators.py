"""The Mutator that lets MetaSchedule's own evolutionary search walk our spaces."""

import random
from typing import Any

from tvm.ir.utils import derived_object
from tvm.s_tir import Trace
from tvm.s_tir import meta_schedule as ms


@derived_object
class MutateDecision(ms.mutator.PyMutator):
    """Moves one categorical decision to a neighbouring option."""

    def __init__(self, seed: int = 0) -> None:
        super().__init__()
        self._random = random.Random(seed)

    def _initialize_with_tune_context(self, context: ms.TuneContext) -> None:
        """It needs nothing of the task."""

    def apply(self, trace: Trace, _: Any) -> Trace | None:
        samples = [inst for inst in trace.insts if inst.kind.name == "SampleCategorical" and len(inst.attrs[0]) > 1]
        if not samples:
            return None
        inst = self._random.choice(samples)
        at = int(trace.get_decision(inst))
        moves = [i for i in (at - 1, at + 1) if 0 <= i < len(inst.attrs[0])]
        return trace.with_decision(inst, self._random.choice(moves), remove_postproc=True)

    def clone(self) -> ms.Mutator:
        return MutateDecision(self._random.randrange(2**31))
