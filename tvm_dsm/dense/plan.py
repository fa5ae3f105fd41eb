"""Plans: who owns which tile, and where the hidden layer lives."""

from dataclasses import dataclass

from ..codegen.sm90.resources import Release


@dataclass(frozen=True)
class Pipelining:
    shared_kb: int = 227
    """The shared memory that a CTA may use. The rings get what the rest leaves."""
    prefetch: int = 4
    """How many steps of the weights are fetched into L2 while the launch before is still running."""
    release: Release = Release.AFTER_WAIT


@dataclass(frozen=True)
class GemmPlan:
    """One kernel for one stage. A CTA computes a `rows` x `cols` tile, `depth` terms at a step."""

    rows: int
    cols: int
    depth: int = 64
    cluster_rows: int = 1
    cluster_cols: int = 1
    reducers: int = 1
    """CTAs of a cluster that split the sum, and join it by dsm_reduce_scatter."""
    splits: int = 1
    """Clusters that split the sum, and join it by inter_cluster_reduce."""
    atomic: bool = False
    multicast_weights: bool = False
    multicast_input: bool = False
    pipeline: Pipelining = Pipelining()
    turns: int = 1
    """Neighbouring tiles that a CTA makes. It loads each during the epilogue of the one before."""
    staging: int = 0
    """Panels of 64 columns that can wait in shared memory for TMA to store them. With none, the threads store."""
    swapped: bool = False
    """Whether the weights fill wgmma's rows, and the input its columns."""
    evict: bool = False
    """Whether L2 drops the weights first, which keeps the input and the result there."""
    transforms: bool | None = None
    """Whether the kernel works out its input itself, or a kernel before it does. None for an input that is stored."""
    warpgroups: int = 1
    """That decode quantised weights, if more than the rows need."""

    @property
    def cluster(self) -> int:
        return self.cluster_rows * self.cluster_cols * self.reducers

    def __str__(self) -> str:
        own = {
            f"{self.rows}x{self.cols}x{self.depth} tiles": True,
            "swapped operands": self.swapped,
            f"{self.turns} turns": self.turns > 1,
            f"{self.warpgroups} warpgroups": self.warpgroups > 1,
            "TMA stores": self.staging,
            "weights evicted first": self.evict,
        }
        return ", ".join([*(text for text, applies in own.items() if applies), *_sharing(self)])


@dataclass(frozen=True)
class GlobalPlan:
    """A kernel for each stage. The hidden layer, if there is one, passes through global memory."""

    kernels: tuple[GemmPlan, ...]
    persistent: bool = False
    """Whether the same CTAs run both stages, with tile signals in place of a second launch."""

    @property
    def placement(self) -> str:
        return "persistent" if self.persistent else "global"

    @property
    def cluster(self) -> int:
        return max(kernel.cluster for kernel in self.kernels)

    def __str__(self) -> str:
        if len(self.kernels) == 1:
            return f"one kernel: {self.kernels[0]}"
        kernels = "one persistent kernel" if self.persistent else "two kernels"
        return f"{kernels}, H in global memory. Up: {self.kernels[0]}. Down: {self.kernels[1]}"


@dataclass(frozen=True)
class FusedPlan:
    """One kernel for both stages. A CTA makes `rows` x `hidden` tiles of H and `rows` x `cols` tiles of Y."""

    rows: int
    hidden: int
    cols: int
    depth: int = 64
    placement: str = "register"
    cluster_rows: int = 1
    reducers: int = 1
    """Groups of a cluster that split the hidden axis, and join by dsm_reduce_scatter."""
    shufflers: int = 1
    """CTAs of a group that pass their tiles of H round by dsm_shuffle."""
    exchangers: int = 1
    """CTAs that split the first sum, and join it by dsm_all_exchange."""
    branch_ctas: int = 1
    """2 when gate and up have a CTA each."""
    splits: int = 1
    atomic: bool = False
    rounds: int = 1
    """Times that a CTA alternates between the two products, while Y stays in registers."""
    strip: int = 1
    """Tiles of H that a CTA makes in one round."""
    col_steps: int = 1
    """Tiles of Y that a CTA makes, one after another, from the same H."""
    multicast_weights: bool = False
    multicast_input: bool = False
    pipeline: Pipelining = Pipelining()
    transforms: bool | None = None
    turns, staging, swapped = 1, 0, False

    @property
    def cluster_cols(self) -> int:
        """The CTAs that hold the same H, and so can each take other columns of Y."""
        return self.shufflers * self.exchangers * self.branch_ctas

    @property
    def cluster(self) -> int:
        return self.cluster_rows * self.reducers * self.cluster_cols

    @property
    def kernels(self) -> tuple["FusedPlan", ...]:
        return (self,)

    def __str__(self) -> str:
        level = {"register": "registers", "shared": "shared memory", "dsm": "DSM"}[self.placement]
        parts = [f"{self.rows}x{self.hidden}x{self.depth} tiles of H", f"{self.rows}x{self.cols} of Y"]
        counts = {
            "all-exchange over {}": self.exchangers * self.branch_ctas,
            "shuffle over {}": self.shufflers,
            "{} rounds": self.rounds,
            "strips of {}": self.strip,
            "{} column steps": self.col_steps,
        }
        parts += [text.format(count) for text, count in counts.items() if count > 1]
        return f"one kernel, H in {level}: {', '.join(parts + _sharing(self))}"


Plan = GlobalPlan | FusedPlan


def _sharing(plan: GemmPlan | FusedPlan) -> list[str]:
    parts = {
        f"clusters of {plan.cluster}": plan.cluster > 1,
        f"reduce-scatter over {plan.reducers}": plan.reducers > 1,
        f"{'atomic' if plan.atomic else 'ordered'} sum of {plan.splits} clusters": plan.splits > 1,
        "input worked out in the kernel": plan.transforms,
        "input worked out by one more kernel": plan.transforms is False,
        "multicast input": plan.multicast_input,
        "multicast weights": plan.multicast_weights,
    }
    return [text for text, applies in parts.items() if applies]
