"""The graphs that stand in for a model's file. Most models need none, and are used as they are."""

from collections.abc import Collection
from pathlib import Path

from trtflow.artifacts import Context
from trtflow.graph.cached import content_hash, facts_of, for_next_stage, versions


def repaired(path: Path, context: Context) -> Path:
    """For the reference: the same nodes, in a file that every runtime reads."""

    def write(folder: Path) -> Path:
        from trtflow.graph import io

        return io.save(io.load(path), folder / path.name)

    if not facts_of(path, context).repairs:
        return path
    key = (content_hash(path, context), path.name, versions())
    return for_next_stage(context.cached(key, write), context)


def expanded(path: Path, unquantized: Collection[str], context: Context) -> Path:
    """For the builder: standard operators only. The reference keeps its own, and so checks these.

    The operators in `unquantized` get their quantized weights as floats.
    """

    def write(folder: Path) -> Path:
        from trtflow.graph import io
        from trtflow.graph.dequantizing import fold, quantized_biases, quantized_weights
        from trtflow.graph.fused.expansion import expand
        from trtflow.graph.shapes import infer_types

        model = io.load(path)
        infer_types(model)
        expand(model)
        fold(model, [*quantized_biases(model), *quantized_weights(model, unquantized)])
        return io.save(model, folder / "expanded.onnx")

    if not (facts_of(path, context).expansions or unquantized):
        return path
    key = (content_hash(path, context), unquantized, versions())
    return for_next_stage(context.cached(key, write), context)
