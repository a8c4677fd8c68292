"""Finding the kernels that race in a plan of TensorRT-RTX 1.6, with no GPU.

From compute capability 9.0, a kernel may start while the ones just ahead of it still write. A fused
convolution waits for them before it reads its image, but not before it reads the operands of the
elementwise nodes that are fused into it, such as a residual. The plan lists its kernels as text,
in the order of their launch, so it shows where such an operand comes from a kernel just ahead.
"""

import re
from collections import defaultdict
from collections.abc import Iterator

from trtflow.backends.tensorrt.library import read_header

_ENTRY = re.compile(r"^  (\w+)=\{ (.*)$", re.MULTILINE)


def racing_kernels(plan: bytes | memoryview) -> list[str]:
    """Each one's entry in the plan, which names its nodes as `[ONNX Layer: NAME]`."""
    code = bytes(plan[: read_header(plan).weights_start])
    return [kernel for schedule in _schedules(code) for kernel in _racing(schedule)]


def can_race(capability: str) -> bool:
    return int(capability.removeprefix("sm")) >= 90


def _schedules(plan: bytes) -> Iterator[str]:
    """There is one for each profile, and for each part of the graph that is compiled alone."""
    end = 0
    while (start := plan.find(b"\ndescriptors {\n", end)) >= 0:
        end = plan.find(b"\0", start) % (len(plan) + 1)
        yield plan[start:end].decode(errors="replace")


def _racing(schedule: str) -> Iterator[str]:
    buffers: dict[str, str] = {}  # of each tensor that kernels can write; a view shares its base's
    unfinished: defaultdict[str, set[str]] = defaultdict(set)  # by stream, and by event
    for kind, entry in _ENTRY.findall(schedule):
        if kind in ("tensor", "sub_tensor"):
            name, base = _field(entry, "name"), _field(entry, "base")
            if base in buffers:
                buffers[name] = buffers[base]
            elif not (base or "const_payload_size=" in entry or "hmem" in _field(entry, "region")):
                buffers[name] = name
            continue
        stream, event = _field(entry, "stream"), f"event {_field(entry, 'event')}"
        if kind == "signal":
            unfinished[event] = set(unfinished[stream])
        elif kind == "wait":
            unfinished[stream] |= unfinished[event]
        elif written := {buffers[name] for name in _tensors(entry, "output") if name in buffers}:
            read = [buffers[name] for name in _tensors(entry, "input") if name in buffers]
            if unfinished[stream].intersection(_fused_operands(kind, entry, read)):
                yield entry
            unfinished[stream] = written


def _fused_operands(kind: str, entry: str, read: list[str]) -> list[str]:
    """What a convolution reads beside its image."""
    if kind in ("corrltn", "deconvolution"):
        return read[1:]
    if kind == "runtime_fusion" and "backbone=conv" in entry:
        return read[:-1]
    return []


def _field(entry: str, key: str) -> str:
    found = re.search(rf'\b{key}=(?:"(.*?)"|(\S*)) ', entry)
    return (found[1] or found[2] or "") if found else ""


def _tensors(entry: str, key: str) -> list[str]:
    found = re.search(rf'\b{key}(?:_args)?=\{{ ?"(.*?)" \}}', entry)
    return found[1].split('" "') if found else []
