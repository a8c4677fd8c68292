"""The ways of getting a case's outputs: from the saved engine, or from its graph on the CPU."""

import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from trtflow.artifacts import Context, Engine, Settings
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


@contextmanager
def on_engine(engine: Engine, settings: Settings, context: Context) -> Iterator[Runner]:
    corners = {
        (corner.profile, frozenset(corner.shapes.items())) for corner in engine.profiles.corners()
    }
    is_graph = engine.manifest.backend == "onnxruntime"
    with ExitStack() as stack:
        opened = functools.cache(lambda: stack.enter_context(open_engine(engine, settings)))

        @functools.cache
        def rounded() -> Runner:
            graph = engine.path
            if engine.manifest.sealed:
                graph = context.cache.new_folder() / "model.onnx"
                graph.write_bytes(opened().serialize())
            return on_cpu(graph, context)

        def run(case: Case) -> Iterator[Arrays]:
            loaded = opened()
            inputs = feed(loaded, case)
            yield loaded(inputs, profile=case.profile)
            if is_graph and engine.manifest.precision == "fp16":
                yield from rounded()(case)
            key = (case.profile, frozenset(case.shapes.items()))
            if key in corners and not is_graph:
                # A shape that recurs runs other kernels, in a CUDA graph: users get both.
                corners.remove(key)
                loaded.warm(inputs, profile=case.profile)
                yield (first := loaded(inputs, profile=case.profile))
                # A race between kernels shows only in some runs, as in RTX 1.6's fp32 ResNet-50.
                for _ in range(_REPEATS):
                    again = loaded(inputs, profile=case.profile)
                    if any(again[name].tobytes() != first[name].tobytes() for name in first):
                        yield again

        yield run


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
