"""One run of a fixed shape beside `polygraphy run --trt --onnxrt`, and `inspect`.

    python benchmarks/single.py FOLDER MODEL.onnx ...

Each model has one input, `x`, of 3x224x224 images, and is built in fp32 for a batch of 1. trtflow has
its default stages but `benchmark`, an empty cache each time, and a new MLflow store. Each contender has
its own cache of the driver's, which is empty in the first round. "imports" only imports the libraries
that `inspect` needs.
"""

import sys
import tempfile
from pathlib import Path

from sweeps import polygraphy
from timing import TRTFLOW, commands

IMPORTS = """
import hydra, pydantic.type_adapter, rich.live
from trtflow.graph.importing import import_onnx_ir
import_onnx_ir()
"""


def main(work, model):
    for turn in range(3):
        print(f"{model.name}, driver's cache {'filled' if turn else 'empty'}")
        ours = [*TRTFLOW, f"model={model}"]
        contenders = {
            "trtflow": [*ours, "+dims.batch=1", "~stages.benchmark", f"output_dir={work}/{turn}"],
            "Polygraphy": polygraphy(model, (1, 1, 1)),
            "inspect": [*ours, "pipeline=inspect", f"output_dir={work}/inspect{turn}"],
            "imports": [sys.executable, "-c", IMPORTS],
        }
        for name, command in contenders.items():
            commands(f"  {name}", [command], CUDA_CACHE_PATH=str(work / name))


if __name__ == "__main__":
    for name in sys.argv[2:]:
        main(Path(tempfile.mkdtemp(dir=sys.argv[1])).absolute(), Path(name).absolute())
