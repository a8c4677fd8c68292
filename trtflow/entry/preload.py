"""Starting what later stages will wait for, once the cache shows that there is work to do."""

import importlib
import threading
from collections.abc import Sequence
from contextlib import suppress

from trtflow.artifacts import Benchmark, Plan, Settings, Validation
from trtflow.backends import gpu
from trtflow.flow.errors import TrtflowError
from trtflow.flow.stage import Stage


def preload(settings: Settings, stages: Sequence[Stage]) -> None:
    if settings.backend != "tensorrt":
        return
    given = {kind for stage in stages for kind in stage.gives}
    with suppress(TrtflowError):  # the stage that needs it says what is wrong
        if Plan in given:
            from trtflow.backends.tensorrt.backend import TensorRT

            TensorRT(settings).start_builder()
        if given & {Validation, Benchmark} and (found := gpu.find(settings.device)):
            # Imported here: two threads that import at once can deadlock.
            importlib.import_module("trtflow.runtime.cuda")
            threading.Thread(target=_open, args=[found]).start()
    if Plan in given:  # a sweep's variants would otherwise each do this after their wait
        importlib.import_module("trtflow.graph.shapes")


def _open(found: gpu.Gpu) -> None:
    from trtflow.runtime import cuda

    with suppress(TrtflowError), gpu.working(found):
        cuda.device(found.index)
