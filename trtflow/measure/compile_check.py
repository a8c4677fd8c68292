"""A first call in a process that can be stopped, for engines whose kernels may never compile.

TensorRT-RTX 1.6 builds some GRUs, and then does not return from loading them.
"""

from contextlib import suppress

from trtflow import backends
from trtflow.artifacts import Context, Engine
from trtflow.config.settings import Machine
from trtflow.graph.cached import facts_of
from trtflow.measure.runners import feed, open_engine
from trtflow.samples.cases import Case, Cases
from trtflow.system.errors import TrtflowError, listed
from trtflow.system.worker import Crashed, Worker

_LOOPS = ("GRU", "LSTM", "RNN", "Loop", "Scan")


def require_compiles(engine: Engine, cases: Cases, machine: Machine, context: Context) -> None:
    operators = facts_of(cases.model.path, context).operators
    loops = [name for name in _LOOPS if name in operators]

    def attempt() -> None:
        seconds = machine.tensorrt.compile_timeout or 30 + sum(operators.values()) // 4
        case = cases.at(engine.profiles.corners(("opt",))[0])
        context.progress("compiling")
        try:
            with Worker() as worker:
                worker.call(f"{__name__}.call_once", engine, machine, case, timeout=seconds)
        except Crashed as error:
            raise TrtflowError(
                f"compiling the engine's kernels {error}\n"
                f"  {engine.manifest.library} can hang on a loop, and this model has {listed(loops)}."
                " Raise tensorrt.compile_timeout, or use backend=onnxruntime"
            ) from None

    if loops and backends.named(engine.manifest.backend).can_hang_on_loops(engine.manifest.library):
        context.once(("compiles", engine.sha256), attempt)


def call_once(engine: Engine, machine: Machine, case: Case) -> None:
    """Any other fault is left for the real calls to report."""
    with suppress(Exception), open_engine(engine, machine) as loaded:
        loaded(feed(loaded, case), profile=case.profile)
