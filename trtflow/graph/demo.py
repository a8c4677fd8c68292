"""The small built-in model: a convolutional classifier of 32x32 images, with seeded weights."""

from pathlib import Path

import numpy as np
import onnx

_GRAPH = """
<ir_version: 8, opset_import: ["" : 17]>
demo (float[batch,3,32,32] image) => (float[batch,10] logits) {
    [conv1] a = Conv<pads=[1,1,1,1]>(image, w1)
    [relu1] b = Relu(a)
    [conv2] c = Conv<pads=[1,1,1,1], strides=[2,2]>(b, w2)
    [relu2] d = Relu(c)
    [pool] e = MaxPool<kernel_shape=[4,4], strides=[4,4]>(d)
    [flatten] f = Flatten(e)
    [head] logits = MatMul(f, w3)
}"""


def write(folder: Path) -> Path:
    model = onnx.parser.parse_model(_GRAPH)
    random = np.random.RandomState(0)  # its stream, unlike Generator's, is the same in every NumPy
    for name, shape in {"w1": (16, 3, 3, 3), "w2": (32, 16, 3, 3), "w3": (512, 10)}.items():
        weight = (random.standard_normal(shape) * 0.1).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
    onnx.save(model, folder / "demo.onnx")
    return folder / "demo.onnx"
