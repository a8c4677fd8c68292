"""Starting what later stages will wait for, once the cache shows that there is work to do."""

import importlib
import threading
from collections.abc import Sequence
from contextlib import suppress

from trtflow import backends
from trtflow.artifacts import Benchmark, Plan, Settings, Validation
from trtflow.flow.stage import Stage
from trtflow.graph.importing import import_onnx_ir
from trtflow.system import gpu
from trtflow.system.errors import TrtflowError


def preload(settings: Settings, stages: Sequence[Stage]) -> None:
    given = {kind for stage in stages for kind in stage.gives}
    with suppress(TrtflowError):  # the stage that needs it says what is wrong
        backend = backends.create(settings.backend, settings.machine)
        if backend.uses_gpu and given & {Plan, Validation, Benchmark}:
            gpu.start()
        if Plan in given:
            backend.start()
            # A sweep's variants would otherwise each do this after their wait.
            import_onnx_ir()
            importlib.import_module("trtflow.graph.shapes")
        if given & {Validation, Benchmark} and (found := backend.device):
            # Imported here: two threads that import at once can deadlock.
            importlib.import_module("trtflow.runtime.cuda")
            threading.Thread(target=_open, args=[found]).start()


def _open(found: gpu.Gpu) -> None:
    from trtflow.runtime import cuda

    with suppress(TrtflowError), gpu.working(found):
        cuda.device(found.index)
