"""Calling an engine of `backend=onnxruntime`."""

from pathlib import Path

import numpy as np

from trtflow.artifacts import Manifest
from trtflow.graph.session import Session
from trtflow.runtime.base import HostEngine, LoadOptions, Outputs
from trtflow.system.errors import TrtflowError


class OnnxRuntimeEngine(HostEngine):
    def __init__(
        self, path: Path, content: bytes, manifest: Manifest, options: LoadOptions
    ) -> None:
        super().__init__(path, content, manifest, options)
        model = path if manifest.weights else content
        self._session: Session | None = Session(model, timed=True, precision=manifest.precision)

    def run(self, inputs: dict[str, np.ndarray]) -> Outputs:
        if (session := self._session) is None:
            raise TrtflowError("this engine is closed.")
        return session(inputs)

    def _release(self) -> None:
        super()._release()
        self._session = None
