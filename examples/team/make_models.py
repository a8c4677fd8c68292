"""Write two small models with random weights, and samples for them. Yours come from training."""

from pathlib import Path

import numpy as np
import onnx


def write(name: str, inputs: int, outputs: int) -> None:
    random = np.random.default_rng(0)
    model = onnx.parser.parse_model(f"""<ir_version: 9, opset_import: ["": 18]>
        {name} (float[batch,{inputs}] x) => (float[batch,{outputs}] {name}_output) {{
            h = MatMul(x, w1)
            r = Relu(h)
            {name}_output = MatMul(r, w2)
        }}""")
    for weight, shape in {"w1": (inputs, 128), "w2": (128, outputs)}.items():
        values = random.standard_normal(shape, np.float32) / 10
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, weight))
    onnx.save(model, f"models/{name}.onnx")
    np.savez(f"models/{name}.npz", x=random.standard_normal((64, inputs), np.float32))


if __name__ == "__main__":
    Path("models").mkdir(exist_ok=True)
    write("classifier", 64, 10)
    write("embedder", 32, 48)
