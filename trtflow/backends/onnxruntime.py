"""ONNX Runtime as a backend: the engine is the graph itself, run on the CPU."""

from dataclasses import replace
from pathlib import Path

from trtflow.artifacts import Context, Library, Plan, Profiles, Tensor
from trtflow.backends.options import BuildOptions
from trtflow.flow.errors import TrtflowError
from trtflow.graph.facts import facts_of, versions


class OnnxRuntime:
    def __init__(self) -> None:
        found = versions()
        self.library = Library("onnxruntime", str(found["onnxruntime"] or found["onnxruntime-gpu"]))

    def parse(self, path: Path, context: Context) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
        facts = facts_of(path, context)
        inputs = [
            replace(tensor, is_shape_tensor=facts.domains[tensor.name].kind == "shape")
            for tensor in facts.inputs
        ]
        return tuple(inputs), facts.outputs

    def target(self, options: BuildOptions) -> object:
        return None

    def build(
        self, path: Path, profiles: Profiles, options: BuildOptions, folder: Path, context: Context
    ) -> Plan:
        from trtflow.graph import io
        from trtflow.graph.session import Session

        for name in options.given():
            raise TrtflowError(f"build.{name} is TensorRT's; backend=onnxruntime can't honour it.")
        saved = io.save(io.load(path), folder / "model.onnx")
        Session(saved, optimize=False)
        weights = tuple(file.name for file in folder.iterdir() if file != saved)
        return Plan(saved, self.library, (), profiles, weights=weights)
