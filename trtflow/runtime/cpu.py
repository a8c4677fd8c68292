"""Calling an engine of `backend=onnxruntime`."""

from pathlib import Path

import numpy as np

from trtflow.artifacts import Manifest
from trtflow.graph.session import Session
from trtflow.runtime.base import HostEngine, LoadOptions, Outputs


class OnnxRuntimeEngine(HostEngine):
    def __init__(
        self, path: Path, content: bytes, manifest: Manifest, options: LoadOptions
    ) -> None:
        super().__init__(path, content, manifest, options)
        model = path if manifest.weights else content
        self._session = Session(model, timed=True, precision=manifest.precision)

    def run(self, inputs: dict[str, np.ndarray]) -> Outputs:
        return self._session(inputs)

    def close(self) -> None:
        super().close()
        vars(self).pop("_session", None)
