"""The ways of getting a case's outputs: from the saved engine, or from its graph on the CPU."""

import functools
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Self

import numpy as np

from trtflow.artifacts import Context, Engine, Settings
from trtflow.flow.errors import TrtflowError
from trtflow.graph.facts import facts_of
from trtflow.measure.cases import Case
from trtflow.measure.data import Arrays, as_input
from trtflow.measure.validation import Runner
from trtflow.runtime.loading import load

if TYPE_CHECKING:
    from trtflow.graph.session import Session
    from trtflow.runtime.base import LoadedEngine


_REPEATS = 8


def open_engine(engine: Engine, settings: Settings) -> "LoadedEngine":
    return load(
        engine.path,
        device=settings.device,
        kernel_cache=settings.kernel_cache,
        prepare=False,
        key_file=settings.encryption.key_file,
        decryption_library=settings.encryption.library,
        plugins=settings.tensorrt.plugins,
    )


def feed(loaded: "LoadedEngine", case: Case) -> Arrays:
    """In the engine's types: TensorRT has no float64, and takes float32 in its place."""
    return {t.name: as_input(t, case.inputs[t.name], "a sample") for t in loaded.inputs}


class OnEngine:
    """A runner. It loads the engine at its first case, while the references are being computed."""

    def __init__(self, engine: Engine, settings: Settings, context: Context) -> None:
        self._engine, self._settings, self._context = engine, settings, context
        self._unseen = {(c.profile, frozenset(c.shapes.items())) for c in engine.profiles.corners()}
        self.loaded: LoadedEngine | None = None

    def __call__(self, case: Case) -> Iterator[Arrays]:
        loaded = self.loaded = self.loaded or open_engine(self._engine, self._settings)
        inputs, key = feed(loaded, case), (case.profile, frozenset(case.shapes.items()))
        yield loaded(inputs, profile=case.profile)
        if self._engine.manifest.backend == "onnxruntime":
            if self._engine.manifest.precision == "fp16":
                yield from self._rounded(case)
        elif key in self._unseen:
            self._unseen.remove(key)
            yield from _recurring(loaded, inputs, case.profile)

    @functools.cached_property
    def _rounded(self) -> Runner:
        graph = self._engine.path
        if self._engine.manifest.sealed and self.loaded:
            graph = self._context.cache.new_folder() / "model.onnx"
            graph.write_bytes(self.loaded.serialize())
        return on_cpu(graph, self._context)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self.loaded:
            self.loaded.close()


def _recurring(loaded: "LoadedEngine", inputs: Arrays, profile: int) -> Iterator[Arrays]:
    """A shape that recurs runs other kernels, in a CUDA graph: users get both."""
    loaded.warm(inputs, profile=profile)
    yield (first := loaded(inputs, profile=profile))
    # A race between kernels shows only in some runs, and only if the buffers held other values.
    other = inputs | {
        t.name: np.zeros_like(inputs[t.name]) for t in loaded.inputs if not t.is_shape_tensor
    }
    for _ in range(_REPEATS):
        with suppress(TrtflowError):  # zeros need not be valid
            loaded(other, profile=profile)
        again = loaded(inputs, profile=profile)
        if any(again[name].tobytes() != first[name].tobytes() for name in first):
            yield again


def on_cpu(graph: Path, context: Context) -> Runner:
    """The graph with every 16-bit result rounded, as a GPU would have it."""

    @functools.cache
    def session() -> "Session":
        from trtflow.graph.rounding import rounding_session
        from trtflow.graph.session import Session

        if facts_of(graph, context).precision == "fp32":
            return Session(graph)
        return rounding_session(graph, context.cache.new_folder())

    def run(case: Case) -> Iterator[dict[str, np.ndarray]]:
        yield session()(case.inputs)

    return run
