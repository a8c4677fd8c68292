"""ONNX Runtime as a backend: the engine is the graph itself, run on the CPU."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from trtflow.artifacts import Context, Library, Plan, Profiles, Tensor
from trtflow.backends.options import BuildOptions, Refusal
from trtflow.flow.errors import TrtflowError
from trtflow.graph.facts import facts_of, versions


class OnnxRuntime:
    def __init__(self) -> None:
        found = versions()
        self.library = Library("onnxruntime", str(found["onnxruntime"] or found["onnxruntime-gpu"]))
        self.never: Mapping[str, str] = {}

    def lacking(self, precision: str) -> dict[str, str]:
        return {}

    def refusals(self, path: Path, profiles: Profiles, context: Context) -> list[Refusal]:
        return []

    def parse(self, path: Path, context: Context) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
        facts = facts_of(path, context)
        inputs = [
            replace(tensor, is_shape_tensor=facts.domains[tensor.name].kind == "shape")
            for tensor in facts.inputs
        ]
        return tuple(inputs), facts.outputs

    def variations(self) -> list[dict[str, Any]]:
        return []

    def fingerprint(self) -> object:
        return self.library

    def target(self, options: BuildOptions) -> object:
        return None

    def build(
        self, path: Path, profiles: Profiles, options: BuildOptions, folder: Path, context: Context
    ) -> Plan:
        from trtflow.graph import io
        from trtflow.graph.rounding import with_rounding
        from trtflow.graph.session import Session

        for name in options.given():
            raise TrtflowError(f"build.{name} is TensorRT's; backend=onnxruntime can't honour it.")
        # The CPU provider has no bf16 kernels, so such a graph computes in fp32 and rounds.
        is_bf16 = facts_of(path, context).precision == "bf16"
        saved = io.save(with_rounding(path) if is_bf16 else io.load(path), folder / "model.onnx")
        Session(saved, optimize=False)
        weights = tuple(file.name for file in folder.iterdir() if file != saved)
        return Plan(saved, self.library, (), profiles, weights=weights)
