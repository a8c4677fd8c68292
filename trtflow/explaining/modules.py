"""An engine's time, by the modules of the model that it came from."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from trtflow.artifacts import Conversion, Layer, ModuleTime
from trtflow.graph import io
from trtflow.graph.facts import WEIGHTED

_OWN = "(the library's own copies)"


class Place(NamedTuple):
    module: str
    is_product: bool


def modules_of(model: Path) -> dict[str, Place]:
    """Each node's module, as either of PyTorch's exporters notes it; else its operator.

    Numbered repeats of a block count as one.
    """
    found = {}
    for node in io.read(model).graph.all_nodes():
        scopes = re.findall(r"'([^']*)'", node.metadata_props.get("pkg.torch.onnx.name_scopes", ""))
        path = scopes[-2] if len(scopes) > 1 else str(node.name).rpartition("/")[0]
        # TorchScript spells a Sequential's child with the parent's name: /layer3/layer3.0/conv2.
        path = re.sub(r"/([^/]+)(?=/\1\.)", "", path)
        name = re.sub(r"^model\b\.?", "", path.strip("/").replace("/", "."))
        name = re.sub(r"(?<=[._])\d+\b|^\d+\b", "*", name) or node.op_type
        found[str(node.name)] = Place(name, node.op_type in WEIGHTED)
    return found


def time_by_module(
    layers: Sequence[Layer],
    least_ms: Sequence[float] | None,
    places: Mapping[str, Place],
    precision: str,
    conversion: Conversion | None,
) -> tuple[ModuleTime, ...]:
    """A layer that fuses several modules is shared evenly among those that have a product in it."""
    kept = {each.node: each.precision for each in conversion.kept} if conversion else {}
    quantized = conversion.quantized if conversion else ()
    times: defaultdict[str, list[float]] = defaultdict(list)
    least: defaultdict[str, float] = defaultdict(float)
    precisions: defaultdict[str, set[str]] = defaultdict(set)
    for at, layer in enumerate(layers):
        nodes = [node for node in layer.nodes if node in places]
        nodes = [node for node in nodes if places[node].is_product] or nodes
        owners = {places[node].module for node in nodes} or {_OWN}
        for owner in owners:
            times[owner].append(layer.ms / len(owners))
            least[owner] += least_ms[at] / len(owners) if least_ms else 0
        for node in nodes:
            if node in kept or not quantized or node in quantized:
                precisions[places[node].module].add(kept.get(node, precision))
    found = (
        ModuleTime(name, sum(own), len(own), tuple(sorted(precisions[name])), least[name] or None)
        for name, own in times.items()
    )
    return tuple(sorted(found, key=lambda each: -each.ms))
