"""ONNX Runtime as a backend: the engine is the graph itself, run on the CPU."""

from pathlib import Path

from trtflow.artifacts import Context, Library, Manifest, Plan, Profiles
from trtflow.backends.base import Backend
from trtflow.backends.options import BuildOptions
from trtflow.config.precisions import PRECISIONS, precision_named
from trtflow.graph.cached import facts_of, versions


class OnnxRuntime(Backend):
    name = "onnxruntime"
    file_name = "model.onnx"
    loader = "trtflow.runtime.cpu.OnnxRuntimeEngine"
    precisions = tuple(PRECISIONS)
    precisions_to_tune = ("fp32", "int8", "fp16")
    hides_overflow = True

    @property
    def library(self) -> Library:
        found = versions()
        return Library(self.name, str(found["onnxruntime"] or found["onnxruntime-gpu"]))

    @classmethod
    def requirements(cls, library: Library) -> list[str]:
        return [f"onnxruntime=={library.version}"]

    @classmethod
    def triton_backend(cls, manifest: Manifest) -> str | None:
        """A quantized graph is right only with the options that `Session` gives it."""
        return None if precision_named(manifest.precision).is_quantized else "onnxruntime"

    def build(
        self, path: Path, profiles: Profiles, options: BuildOptions, folder: Path, context: Context
    ) -> Plan:
        from trtflow.graph import io
        from trtflow.graph.rounding import with_rounding
        from trtflow.graph.session import Session

        precision = precision_named(facts_of(path, context).precision)
        model = with_rounding(path) if precision.is_emulated_on_cpu else io.load(path)
        saved = io.save(model, folder / self.file_name)
        Session(saved, optimize=False)
        weights = tuple(file.name for file in folder.iterdir() if file != saved)
        return Plan(saved, self.library, (), profiles, weights=weights)
