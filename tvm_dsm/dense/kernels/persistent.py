"""One launch for two products whose hidden layer is in global memory. Tile signals replace the launch boundary."""

from tvm import tirx

from ...codegen.cta import Cta
from ...codegen.emit import equal
from ...codegen.host import Host
from ...codegen.sm90.launch import launch, tile_index
from ...codegen.sm90.roles import Consumers, producing, specialise
from ...codegen.sm90.signals import TileSignals
from ...ir.arithmetic import ceil_div
from ...ir.loops import Expr
from .gemm import Gemm


def persistent_kernel(host: Host, up: Gemm, down: Gemm, name: str) -> None:
    """A cluster that a product has no tiles for sits that phase out."""
    host.cooperates = True
    ctas, cluster = max(up.size.ctas, down.size.ctas), up.plan.cluster
    signals = TileSignals(host, ctas, up.size.ctas)
    with launch(host, name, {"cluster": ctas // cluster}, up.size, {"rank": cluster}) as cta:
        for gemm in (up, down):
            gemm.attach(Consumers(cta.regrouped(gemm.scheduler.grid, gemm.cluster), gemm.plan.rows))
        cta.shared_bytes = max(gemm.consumers.cta.shared_bytes for gemm in (up, down))
        phases = _Phases(cta, up, down, signals)
        with specialise(up.consumers, down.plan.pipeline.release, phases.help):
            phases.consume()


class _Phases:
    def __init__(self, cta: Cta, up: Gemm, down: Gemm, signals: TileSignals) -> None:
        self._cta, self._up, self._down, self._signals = cta, up, down, signals
        self._number = cta.in_grid["cluster"] * cta.cluster_size + cta.rank
        self._empty = cta.barriers(1, cta.cluster_size * up.consumers.warps)
        """The whole cluster has done with the first product's shared memory."""
        self._stored = cta.barriers(1, 32 * up.consumers.warps)
        self._arrived = cta.barriers(1, 32)

    def help(self) -> None:
        cta, first = self._cta, self._up.consumers.warps
        with cta.one_thread_of(first):
            self._produce()
        with cta.when(equal(cta.warp, first + 1)):
            self._signal()

    def consume(self) -> None:
        cta, up = self._cta, self._up
        with cta.when(self._has_work(up)):
            up.consume(lambda turn: self._release(equal(turn, up.scheduler.turns - 1)))
            self._stored.arrive(0)
        self._release(self._number >= up.size.ctas)
        with cta.when(self._has_work(self._down)):
            self._down.consume()

    def _has_work(self, gemm: Gemm) -> Expr | bool:
        return gemm.size.ctas == max(self._up.size.ctas, self._down.size.ctas) or self._number < gemm.size.ctas

    def _release(self, is_due: Expr | bool) -> None:
        cta = self._cta
        with cta.when(is_due):
            if self._up.plan.swapped:  # whose threads wrote there
                cta.ptx("fence.proxy.async.shared::cta")
            self._empty.arrive_at_each(0, cta.group("rank"))

    def _produce(self) -> None:
        cta, first, second = self._cta, self._up.ring, self._down.ring
        with cta.when(self._has_work(self._up)):
            first.prime()
        with producing(cta, self._down.plan.pipeline.release):
            with cta.when(self._has_work(self._up)):
                first.produce()
            with cta.when(self._has_work(self._down)):
                second.fetch_into_l2(second.operands[1], 0, second.size.stages)
            self._empty.wait(0, 0)  # an idle CTA too, which must not exit before its peers have signalled
            with cta.when(self._has_work(self._down)):
                second.prime()
                self._arrived.wait(0, 0)
                cta.ptx("fence.proxy.async.global")  # TMA is not ordered by the wait alone
                second.produce()

    def _signal(self) -> None:
        cta, up, down = self._cta, self._up, self._down
        across, width = up.size.col_clusters * up.plan.cluster_cols, up.plan.turns * up.plan.cols
        cta.wait_for_previous_launch()
        self._signals.open(cta, self._number)
        with cta.when(self._has_work(up)):
            self._stored.wait(0, 0)
            self._signals.notify(
                cta, tile_index(up.consumers.cta, "row") * across + tile_index(up.consumers.cta, "col")
            )
        with cta.when(self._has_work(down)):
            row = tirx.min(tile_index(down.consumers.cta, "row"), up.size.ctas // across - 1)
            terms = down.steps * down.plan.depth
            first, last = (row * across + tirx.min((down.first_term + n) // width, across - 1) for n in (0, terms - 1))
            self._signals.wait(cta, first, last, min(across, ceil_div(terms, width) + 1))
            self._arrived.arrive(0)
