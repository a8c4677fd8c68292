"""Capturing a stream's work as a CUDA graph."""

from collections.abc import Callable
from typing import Any

from cuda.bindings import driver as cu

from trtflow.runtime.cuda import Stream, check, exclusive
from trtflow.system.errors import TrtflowError


class Graph:
    def __init__(self, template: Any, in_order: bool) -> None:
        if in_order:
            _hold_back(template)
        self._handle = check(cu.cuGraphInstantiate(template, 0))

    def launch(self, stream: Stream) -> None:
        check(cu.cuGraphLaunch(self._handle, stream.native))

    def close(self) -> None:
        cu.cuGraphExecDestroy(self._handle)


def capture(stream: Stream, work: Callable[[], None], *, in_order: bool) -> Graph | None:
    """What `work` enqueues on the stream; None if it can't be captured.

    With `in_order`, no kernel starts before those ahead of it have ended.
    """
    mode = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
    with exclusive:
        check(cu.cuStreamBeginCapture(stream.native, mode))
        complete = False
        try:
            work()
            complete = True
        except TrtflowError:
            pass
        finally:
            failed, template = cu.cuStreamEndCapture(stream.native)
    if failed:
        return None
    try:
        return Graph(template, in_order) if complete else None
    finally:
        cu.cuGraphDestroy(template)


def _hold_back(template: Any) -> None:
    """A programmatic edge lets a kernel start while the one before it runs; a plain one doesn't."""
    # cuda-bindings 12 has the forms that know an edge's type under other names.
    get, remove, add = (
        getattr(cu, f"{name}_v2", None) or getattr(cu, name)
        for name in ("cuGraphGetEdges", "cuGraphRemoveDependencies", "cuGraphAddDependencies")
    )
    count = check(get(template, 0))
    edges = zip(*get(template, count)[1:4], strict=True) if count else ()
    chosen = [(a, b, kind) for a, b, kind in edges if kind.type]
    if not chosen:
        return
    sources, targets, kinds = map(list, zip(*chosen, strict=True))
    check(remove(template, sources, targets, kinds, len(chosen)))
    check(add(template, sources, targets, None, len(chosen)))
