"""A model's image input, and a graph that normalizes it."""

from collections.abc import Sequence
from pathlib import Path

from trtflow.artifacts import Tensor
from trtflow.system.errors import TrtflowError, listed


def image_input(inputs: Sequence[Tensor]) -> Tensor:
    for tensor in inputs:
        if len(tensor.shape) == 4 and {tensor.shape[1], tensor.shape[3]} & {1, 3}:
            return tensor
    raise TrtflowError(
        "no input takes images: that needs four axes, with 1 or 3 channels in the second or the last."
        f"\n  The model's inputs: {listed(f'{t.name} {t.spelled}' for t in inputs)}"
    )


def channel_axis(tensor: Tensor) -> int:
    return max((1, 3), key=lambda axis: (tensor.shape[axis] == 3, tensor.shape[axis] == 1))


def image_size(tensor: Tensor) -> tuple[int, ...]:
    """Height and width, if both are fixed."""
    size = tensor.shape[2:] if channel_axis(tensor) == 1 else tensor.shape[1:3]
    return size if min(size) > 0 else ()


def normalizing(
    path: Path, tensor: Tensor, mean: Sequence[float], std: Sequence[float], folder: Path
) -> Path:
    """The model with this input as uint8 pixels, height x width x channel."""
    import numpy as np
    import onnx_ir as ir

    from trtflow.graph import io

    model = io.load(path)
    graph, order = model.graph, (0, 2, 3, 1) if channel_axis(tensor) == 1 else (0, 1, 2, 3)
    old = graph.inputs[tensor.index]
    assert old.shape is not None and old.dtype is not None
    pixels = ir.val(tensor.name, ir.DataType.UINT8, ir.Shape([old.shape[axis] for axis in order]))
    nodes: list[ir.Node] = []

    def then(operator: str, *factors: np.ndarray, **attributes: object) -> None:
        name = f"normalize/{operator}"
        constants = [
            ir.val(f"{name}/by", const_value=ir.tensor(each.astype(old.dtype.numpy())))  # type: ignore[union-attr]
            for each in factors
        ]
        for constant in constants:
            graph.register_initializer(constant)
        inputs = [nodes[-1].outputs[0] if nodes else pixels, *constants]
        nodes.append(ir.node(operator, inputs, attributes, name=name))  # type: ignore[arg-type]
        nodes[-1].outputs[0].name = f"{name}/output"

    # TensorRT takes uint8 only straight into a Cast.
    then("Cast", to=int(old.dtype))
    then("Mul", 1 / (255 * np.array(std)))
    then("Sub", np.array(mean) / np.array(std))
    if channel_axis(tensor) == 1:
        then("Transpose", perm=[0, 3, 1, 2])
    normalized = nodes[-1].outputs[0]
    normalized.type, normalized.shape = old.type, old.shape
    old.replace_all_uses_with(normalized, replace_graph_outputs=True)
    graph.inputs[tensor.index] = pixels
    graph.insert_before(graph[0], nodes)
    return io.save(model, folder / "model.onnx")
