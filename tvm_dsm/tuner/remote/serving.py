"""The server's side. Each RPC session is a process, which builds and times with the workers of a local run."""

import contextlib
import dataclasses
import json
import multiprocessing.util
import os
import queue
import socket
from concurrent.futures import ThreadPoolExecutor

import cloudpickle
import tvm
import tvm_ffi
from tvm import rpc
from tvm.s_tir import meta_schedule as ms
from tvm.target import Target

from ...errors import DeviceError, OptionError
from ...runtime.device import H100, Device, local_gpu, planning_for
from ...runtime.driver import gpu_that_runs
from ...runtime.target import gpu_architecture, parse_target
from ..measure.artifacts import generator_digest
from ..measure.measuring import BATCH, workers_for
from ..measure.workers import Workers
from .address import Address

PREFIX = "tvm_dsm.remote."
_POLL_SECONDS = 1
_START_SECONDS = 20
_PORTS = 100


def start_server(address: Address, host: str, port: int) -> rpc.Server:
    """It takes the first free port from `port` on."""
    check_tracker(address)
    tracker, ports = (address.host, address.port), (port, min(port + _PORTS, 2**16))
    try:
        return rpc.Server(host, *ports, tracker_addr=tracker, key=address.key, server_init_callback=_register)
    except (OSError, ValueError) as error:
        raise OptionError(f"Cannot listen on {host}, from port {port} on: {str(error).splitlines()[-1]}") from None


def check_tracker(address: Address) -> None:
    """TVM itself would keep trying for a minute."""
    try:
        socket.create_connection((address.host, address.port), timeout=10).close()
    except (OSError, UnicodeError) as error:
        raise DeviceError(
            f"No tracker answers at {address.host}:{address.port} ({error}). Start one there with: "
            f"python -m tvm.exec.rpc_tracker --host 127.0.0.1 --port {address.port}"
        ) from None


def _register() -> None:
    session = _Session()
    multiprocessing.util.register_after_fork(session, _Session.begin)
    for function in (session.describe, session.open, session.submit, session.poll):
        tvm_ffi.register_global_func(PREFIX + function.__name__, function, override=True)


def _gpu(architecture: str) -> tuple[int, Device] | None:
    index = gpu_that_runs(architecture)
    return None if index is None else (index, local_gpu(architecture))


def cpu_name(target: Target) -> str:
    return f"llvm -mcpu={target.attrs.get('mcpu')} -num-cores={target.attrs.get('num-cores')}"


class _Session:
    """No call takes long, so a client can tell a slow candidate from a lost server."""

    def begin(self) -> None:
        self._stack = contextlib.ExitStack()
        # TVM's server stops listening if a session fails, as one does whose client is interrupted.
        self._stack.callback(os._exit, 0)
        multiprocessing.util.Finalize(None, self._stack.close, exitpriority=0)  # the process skips atexit

    def describe(self, target: str) -> str:
        """The code that builds here, and the device that this target's kernels would run on."""
        device: object = cpu_name(parse_target("llvm"))
        self._index, self._gpu = None, H100
        if architecture := gpu_architecture(Target(str(target))):
            # A session is forked, and importing PyTorch may have started CUDA, which does not survive that.
            with contextlib.closing(Workers(1, int)) as fresh:
                found, device = fresh.submit(_gpu, architecture, timeout=_START_SECONDS).result(), None
            if isinstance(found, tuple):
                self._index, self._gpu = found
                device = dataclasses.asdict(self._gpu)
        return json.dumps({"generator": generator_digest(), "device": device})

    def open(self, problem: bytes, target: str) -> None:
        self._target = Target(str(target))
        workers = workers_for(cloudpickle.loads(bytes(problem)), self._target, BATCH, self._index)
        with planning_for(self._gpu):
            self._builder, self._runner = self._stack.enter_context(workers)
        self._outcomes: queue.SimpleQueue[float | str] = queue.SimpleQueue()
        self._thread = ThreadPoolExecutor(1)

    def submit(self, modules: str) -> None:
        self._batch = self._thread.submit(self._measure, json.loads(str(modules)))

    def poll(self) -> str:
        """The next candidate's seconds, or the reason why it failed. Null if it is not done."""
        try:
            return json.dumps(self._outcomes.get(timeout=_POLL_SECONDS))
        except queue.Empty:
            if self._batch.done():
                self._batch.result()
            return json.dumps(None)

    def _measure(self, modules: list[str]) -> None:
        built = self._builder.build([ms.builder.BuilderInput(tvm.ir.load_json(m), self._target) for m in modules])
        inputs = [ms.runner.RunnerInput(each.artifact_path, "", []) for each in built if not each.error_msg]
        futures = iter(self._runner.run(inputs))
        for each in built:
            result = each if each.error_msg else next(futures).result()
            self._outcomes.put(str(result.error_msg) if result.error_msg else float(result.run_secs[0]))
