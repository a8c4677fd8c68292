"""Calling an engine of `backend=onnxruntime`."""

from pathlib import Path
from typing import Any

from trtflow.artifacts import Manifest
from trtflow.flow.errors import InputError
from trtflow.graph.session import Session
from trtflow.runtime.base import LoadedEngine, Outputs, bindings_of


class OnnxRuntimeEngine(LoadedEngine):
    def __init__(self, path: Path, content: bytes, manifest: Manifest) -> None:
        tensors = bindings_of(manifest.inputs, manifest.outputs)
        super().__init__(path.name, manifest.library, tensors, manifest.profiles, manifest)
        self._content = content
        self._session = Session(
            path if manifest.weights else content, timed=True, precision=manifest.precision
        )

    def __call__(self, inputs: Any, *, profile: int | None = None, stream: Any = None) -> Outputs:
        arrays, shapes, on_gpu = self._checked(inputs)
        if on_gpu or stream is not None:
            raise InputError("this engine runs on the CPU: it takes NumPy arrays, and no stream.")
        self.profile_for(shapes, profile)
        return self._session({t.name: array for t, array in zip(self.inputs, arrays, strict=True)})

    def serialize(self) -> bytes:
        return self._content

    def close(self) -> None:
        super().close()
        vars(self).pop("_session", None)
