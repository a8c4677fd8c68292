"""Capturing a stream's work as a CUDA graph, with chosen kernels kept from starting early."""

import re
from collections.abc import Callable
from typing import Any

from cuda.bindings import driver as cu

from trtflow.flow.errors import TrtflowError
from trtflow.runtime.cuda import Stream, check, exclusive


class Graph:
    """`held_back` counts the kernels that were told to wait."""

    def __init__(self, template: Any, early: re.Pattern[bytes] | None) -> None:
        self.held_back = _hold_back(template, early) if early else 0
        self._handle = check(cu.cuGraphInstantiate(template, 0))

    def launch(self, stream: Stream) -> None:
        check(cu.cuGraphLaunch(self._handle, stream.native))

    def close(self) -> None:
        cu.cuGraphExecDestroy(self._handle)


def capture(
    stream: Stream, work: Callable[[], None], early: re.Pattern[bytes] | None
) -> Graph | None:
    """What `work` enqueues on the stream; None if it can't be captured."""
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
        return Graph(template, early) if complete else None
    finally:
        cu.cuGraphDestroy(template)


def _hold_back(template: Any, early: re.Pattern[bytes]) -> int:
    """A programmatic edge lets a kernel start while the one before it runs; a plain one doesn't."""
    count = check(cu.cuGraphGetEdges(template, 0))
    edges = zip(*cu.cuGraphGetEdges(template, count)[1:4], strict=True) if count else ()
    chosen = [(a, b, kind) for a, b, kind in edges if kind.type and early.search(_name(b))]
    if not chosen:
        return 0
    sources, targets, kinds = map(list, zip(*chosen, strict=True))
    check(cu.cuGraphRemoveDependencies(template, sources, targets, kinds, len(chosen)))
    check(cu.cuGraphAddDependencies(template, sources, targets, None, len(chosen)))
    return len({int(node) for node in targets})


def _name(node: Any) -> bytes:
    kernel = check(cu.cuGraphKernelNodeGetParams(node))
    failed, name = cu.cuFuncGetName(kernel.func)
    return bytes(check(cu.cuKernelGetName(kernel.kern)) if failed else name)
