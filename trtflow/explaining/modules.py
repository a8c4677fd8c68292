"""An engine's time, by the modules of the model that it came from."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from trtflow.artifacts import Conversion, Layer, ModuleTime
from trtflow.graph import io

_OWN = "(the library's own copies)"


def modules_of(model: Path) -> dict[str, str]:
    """Each node's module, as either of PyTorch's exporters notes it; else its operator.

    Numbered repeats of a block count as one.
    """
    found = {}
    for node in io.read(model).graph.all_nodes():
        scopes = re.findall(r"'([^']*)'", node.metadata_props.get("pkg.torch.onnx.name_scopes", ""))
        path = scopes[-2] if len(scopes) > 1 else str(node.name).rpartition("/")[0]
        name = re.sub(r"^model\b\.?", "", path.strip("/").replace("/", "."))
        found[str(node.name)] = re.sub(r"(?<=[._])\d+\b|^\d+\b", "*", name) or node.op_type
    return found


def time_by_module(
    layers: Sequence[Layer],
    modules: Mapping[str, str],
    precision: str,
    conversion: Conversion | None,
) -> tuple[ModuleTime, ...]:
    """A layer that fuses several modules' nodes is shared evenly among those modules."""
    kept = {each.node: each.precision for each in conversion.kept} if conversion else {}
    quantized = conversion.quantized if conversion else ()
    times: defaultdict[str, list[float]] = defaultdict(list)
    precisions: defaultdict[str, set[str]] = defaultdict(set)
    for layer in layers:
        nodes = [node for node in layer.nodes if node in modules]
        owners = {modules[node] for node in nodes} or {_OWN}
        for owner in owners:
            times[owner].append(layer.ms / len(owners))
        for node in nodes:
            if node in kept or not quantized or node in quantized:
                precisions[modules[node]].add(kept.get(node, precision))
    found = (
        ModuleTime(name, sum(own), len(own), tuple(sorted(precisions[name])))
        for name, own in times.items()
    )
    return tuple(sorted(found, key=lambda each: -each.ms))
