"""The ways of getting a case's outputs: from the saved engine, or from its graph on the CPU."""

import functools
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from trtflow import backends
from trtflow.artifacts import Context, Engine
from trtflow.config.precisions import FP16, FP32
from trtflow.config.settings import Machine
from trtflow.graph.cached import facts_of
from trtflow.measure.validation import Runner
from trtflow.runtime.loading import load
from trtflow.samples.cases import Case
from trtflow.samples.data import as_input
from trtflow.samples.records import Arrays
from trtflow.system.errors import TrtflowError

if TYPE_CHECKING:
    from trtflow.graph.session import Session
    from trtflow.runtime.base import LoadedEngine


_REPEATS = 8


def open_engine(engine: Engine, machine: Machine) -> "LoadedEngine":
    return load(engine.path, **load_options(machine))


def load_options(machine: Machine) -> dict[str, Any]:
    return {
        "device": machine.device,
        "kernel_cache": machine.kernel_cache,
        "prepare": False,
        "trusts_known_hash": True,
        "key_file": machine.encryption.key_file,
        "decryption_library": machine.encryption.library,
        "plugins": machine.tensorrt.plugins,
    }


def feed(loaded: "LoadedEngine", case: Case) -> Arrays:
    """In the engine's types: TensorRT has no float64, and takes float32 in its place."""
    return {t.name: as_input(t, case.inputs[t.name], "a sample") for t in loaded.inputs}


class OnEngine:
    """A runner. It loads the engine at its first case, while the references are being computed."""

    def __init__(self, engine: Engine, machine: Machine, context: Context) -> None:
        self._engine, self._machine, self._context = engine, machine, context
        self._unseen = {(c.profile, frozenset(c.shapes.items())) for c in engine.profiles.corners()}
        sizes = engine.manifest.batching.sizes if engine.manifest.batching else ()
        self._unseen_sizes = {frozenset(shapes.items()) for shapes in sizes}
        self.loaded: LoadedEngine | None = None

    def __call__(self, case: Case) -> Iterator[Arrays]:
        loaded = self.loaded = self.loaded or open_engine(self._engine, self._machine)
        inputs, key = feed(loaded, case), (case.profile, frozenset(case.shapes.items()))
        if not case.is_padded_size:
            yield loaded(inputs, profile=case.profile)
        manifest = self._engine.manifest
        backend = backends.named(manifest.backend)
        if backend.hides_overflow:
            if manifest.precision == FP16:
                yield from self._rounded(case)
        elif key in self._unseen:
            self._unseen.remove(key)
            yield from _recurring(loaded, inputs, case.profile)
        if backend.uses_gpu and key[1] in self._unseen_sizes:
            self._unseen_sizes.remove(key[1])
            yield from _recurring(loaded, inputs, None)
            if manifest.batching and manifest.batching.rows:
                yield _beside_bad_rows(loaded, inputs)
        elif backend.uses_gpu and loaded.pads(inputs):
            yield loaded(inputs)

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


def _recurring(loaded: "LoadedEngine", inputs: Arrays, profile: int | None) -> Iterator[Arrays]:
    """A shape that recurs runs other kernels, in a CUDA graph: users get both."""
    loaded.warm(inputs, profile=profile)
    yield (first := loaded(inputs, profile=profile))
    # A race between kernels shows only in some runs, and only if the buffers held other values.
    other = inputs | {
        t.name: _blank(loaded, t.name, inputs[t.name], 0)
        for t in loaded.inputs
        if not t.is_shape_tensor
    }
    for _ in range(_REPEATS):
        with suppress(TrtflowError):  # zeros need not be valid
            loaded(other, profile=profile)
        again = loaded(inputs, profile=profile)
        if any(again[name].tobytes() != first[name].tobytes() for name in first):
            yield again


def _blank(loaded: "LoadedEngine", name: str, like: np.ndarray, value: float) -> np.ndarray:
    """`value` for floats, else zeros. A mask keeps its first place, so that the call is padded."""
    blank = np.full_like(like, value if like.dtype.kind == "f" else 0)
    batching = loaded.manifest and loaded.manifest.batching
    if batching and batching.length and name == batching.length.mask:
        blank[:, :1], blank[:, 1:] = 1, 0
    return blank


def _beside_bad_rows(loaded: "LoadedEngine", inputs: Arrays) -> Arrays:
    """Each row's outputs while its neighbours are NaN: the kernels, too, must keep rows apart."""
    outputs: Arrays = {}
    for first in (0, 1):
        mixed = {name: _blank(loaded, name, array, np.nan) for name, array in inputs.items()}
        for name, array in mixed.items():
            array[first::2] = inputs[name][first::2]
        for name, array in loaded(mixed).items():
            outputs.setdefault(name, array)[first::2] = array[first::2]
    return outputs


def on_cpu(graph: Path, context: Context) -> Runner:
    """The graph with every 16-bit result rounded, as a GPU would have it."""

    @functools.cache
    def session() -> "Session":
        from trtflow.graph.rounding import rounding_session
        from trtflow.graph.session import Session

        if facts_of(graph, context).precision == FP32:
            return Session(graph)
        return rounding_session(graph, context.cache.new_folder())

    def run(case: Case) -> Iterator[dict[str, np.ndarray]]:
        yield session()(case.inputs)

    return run
