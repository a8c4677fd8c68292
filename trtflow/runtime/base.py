"""What every loaded engine does, whatever runs it."""

import itertools
import math
import os
import sys
import threading
import traceback
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn, Self

import ml_dtypes  # noqa: F401  (teaches NumPy the names bfloat16 and float8_e4m3fn)
import numpy as np

from trtflow.artifacts import (
    Batching,
    Layer,
    Library,
    Manifest,
    Profile,
    Shape,
    Tensor,
    resized,
    spell,
)
from trtflow.backends.tensorrt.engine import Binding, Strategy
from trtflow.runtime.calls import Call, Ended, Start, Started, fits_of, split
from trtflow.runtime.gpu_arrays import GpuArray, as_array
from trtflow.runtime.lanes import Lanes
from trtflow.runtime.mapping import Mapper
from trtflow.runtime.padding import Fit, Outputs, Shapes, Sizes, fill
from trtflow.system.errors import InputError, TrtflowError, listed, unknown
from trtflow.system.worker import cores

PathLike = str | os.PathLike[str]
_MOST_REMEMBERED = 2**14


@dataclass(frozen=True)
class LoadOptions:
    """`trtflow.load` describes them."""

    device: int = 0
    stream: Any = None
    max_graphs: int = 256
    max_memory: int | None = None
    kernel_cache: PathLike | bool = True
    prepare: bool = True
    plugins: Sequence[PathLike] = ()
    merge: bool = True
    max_queue: int = 1024
    kernels: bytes | None = None
    """Those that came with the engine."""

    def __post_init__(self) -> None:
        if self.max_queue < 1:
            raise InputError(f"max_queue is {self.max_queue}, but must be 1 or more.")


def bindings_of(inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> tuple[Binding, ...]:
    return tuple(
        Binding(
            index,
            each.name,
            each.dtype,
            each.shape,
            each.dims,
            each.is_shape_tensor,
            "input" if index < len(inputs) else "output",
            np.dtype(each.dtype).itemsize,
        )
        for index, each in enumerate((*inputs, *outputs))
    )


class LoadedEngine(ABC):
    """An engine that can be called, from several threads at once. `trtflow.load` makes one."""

    is_partitioned = False
    _in_flight = 1
    """How many batches `map` has under way."""

    def __init__(
        self,
        name: str,
        library: Library,
        tensors: Sequence[Binding],
        profiles: Sequence[Profile],
        manifest: Manifest | None,
        options: LoadOptions,
        lanes: int,
    ) -> None:
        self.name, self.library, self.manifest = name, library, manifest
        self.tensors, self.profiles = tuple(tensors), tuple(profiles)
        self.inputs = tuple(each for each in tensors if each.mode == "input")
        self.outputs = tuple(each for each in tensors if each.mode == "output")
        self.closed = False
        self._wanted = [(t.name, np.dtype(t.dtype), t.is_shape_tensor, t) for t in self.inputs]
        batching = (manifest and manifest.batching) or Batching()
        names = [each.name for each in self.inputs]
        self._sizes, self._merges = Sizes(batching, names), options.merge and batching.rows
        self._mask = names.index(batching.length.mask) if batching.length else None
        self._fits: dict[Shapes, Fit | None] = {}
        self._lanes = Lanes(lanes, options.max_queue)
        self._closers: list[Callable[[], object]] = [weakref.finalize(self, self._lanes.close)]

    def __call__(self, inputs: Any, *, profile: int | None = None, stream: Any = None) -> Outputs:
        """Outputs by name, for inputs by name; an engine with one input takes it bare too.

        NumPy in gives NumPy out. GPU arrays give the same kind, in order on their stream.
        """
        queues = profile is None and stream is None and self._lanes.would_queue(inputs)
        if queues and (outputs := self._lanes.wait(self._in_lane, inputs)) is not None:
            return outputs
        call = self._call(inputs, profile, stream)
        if call.on_gpu:  # it only enqueues work, so it needs no lane
            return self._start([call]).finish()[0]
        return self._lanes_for(call).run(self._start, call)

    def _in_lane(self, inputs: Any) -> tuple[Start, Call] | None:
        call = self._call(inputs, None, None)
        return (self._start, call) if self._lanes_for(call) is self._lanes else None

    def submit(self, inputs: Any, *, profile: int | None = None) -> "Future[Outputs]":
        """A future of the outputs, or of the error. The inputs may be reused at once.

        It waits only while the queue is full.
        """
        future: Future[Outputs] = Future()
        try:
            call = self._call(inputs, profile, None)
            if call.on_gpu:
                future.set_result(self._start([call]).finish()[0])
            else:
                self._keep(call)
                self._lanes_for(call).put(self._start, call, future)
        except Exception as error:
            future.set_exception(error)
        return future

    def map(self, batches: Iterable[Any], *, profile: int | None = None) -> Iterator[Outputs]:
        """The outputs of each batch, in order. Small batches are merged, and copies overlap compute.

        A batch is consumed before the next is asked for, so its buffer can be refilled.
        """
        if isinstance(batches, Mapping):
            raise InputError("map takes an iterable of batches. For one batch, call the engine.")
        mapper = Mapper(self._start, self._keep, self._in_flight, self._mask is not None)
        return mapper.run(self._call(batch, profile, None) for batch in batches)

    def pads(self, inputs: Any) -> bool:
        """Whether a call with these inputs runs at one of the sizes in `manifest.batching`."""
        return self._call(inputs, None, None).fit is not None

    @abstractmethod
    def _start(self, calls: Sequence[Call], borrow: bool = True) -> Started:
        """Begin one batch. With `borrow`, the calls' arrays may be read until it has finished."""

    def _lanes_for(self, call: Call) -> Lanes:
        return self._lanes

    def _keep(self, call: Call) -> None:
        """Give a call that waits its own copy of its arrays."""
        call.arrays = [array.copy() for array in call.arrays]

    def _call(self, inputs: Any, profile: int | None, stream: Any) -> Call:
        """A call that names its profile runs exactly as it is given."""
        arrays, shapes, on_gpu = self._checked(inputs)
        fit = self._fit(shapes) if profile is None else None
        if fit and self._mask is not None:
            # Attention over nothing but masked places is an average of all, the padding too.
            mask = arrays[self._mask]
            if on_gpu:
                fit = fit if fit.tokens == fit.size.tokens else None
            elif not (mask.item(0) if fit.rows == 1 else mask[:, 0].all()):
                fit = None
        merges = self._merges and fit is not None and not on_gpu and stream is None
        return Call(arrays, shapes, profile, stream, on_gpu, fit, merges)

    def _fit(self, shapes: Shapes) -> Fit | None:
        try:
            return self._fits[shapes]
        except KeyError:
            pass
        self.profile_for(shapes)
        if len(self._fits) > _MOST_REMEMBERED:
            self._fits.clear()
        fit = self._fits[shapes] = self._sizes.fit(shapes)
        return fit

    @abstractmethod
    def serialize(self) -> bytes: ...

    def prepare(self) -> None:  # noqa: B027
        """Do now whatever the first calls would wait for."""

    def warm(self, inputs: Any, *, profile: int | None = None, callers: int = 1) -> None:
        """Make calls at these shapes as fast as they get, now rather than once they recur.

        `callers` is how many threads will use them at once; `map` counts as three.
        """
        self(inputs, profile=profile)

    def time_layers(self, inputs: Any) -> list[Layer]:
        """Each layer's median time, where the library tells it."""
        return []

    def context(self, strategy: Strategy = "static") -> Any:
        raise TrtflowError("only a TensorRT engine that is not partitioned has execution contexts.")

    @property
    def held_back(self) -> int:
        """How many kernels are kept from starting early, because they would race."""
        return 0

    def close(self) -> None:
        """Calls that run will finish. Those that wait end with an error."""
        if self.closed:
            return
        self.closed = True
        if _interrupts_a_call():
            threading.Thread(target=self._release, name="trtflow").start()
        else:
            self._release()

    def _release(self) -> None:
        for closer in self._closers:
            closer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("an engine can't be pickled or copied. Call trtflow.load in each process.")

    def __repr__(self) -> str:
        inputs, outputs = (
            ", ".join(f"{each.name}: {each.dtype}{each.spelled}" for each in tensors)
            for tensors in (self.inputs, self.outputs)
        )
        return f"<engine {self.name!r} ({inputs}) -> ({outputs}), {self.library}>"

    def _checked(self, inputs: Any) -> tuple[list[Any], Shapes, GpuArray | None]:
        """The arrays in the engine's order and types, their shapes, and one that is on a GPU."""
        if self.closed:
            raise TrtflowError("this engine is closed.")
        if type(inputs) is not dict and not isinstance(inputs, Mapping):
            if len(self.inputs) != 1:
                raise InputError(
                    f"pass a dict of the inputs {listed(t.name for t in self.inputs)}."
                )
            inputs = {self.inputs[0].name: inputs}
        if len(inputs) != len(self._wanted):
            raise self._wrong_names(inputs)
        arrays, shapes, on_gpu = [], [], None
        for name, dtype, is_shape_tensor, tensor in self._wanted:
            array = inputs.get(name)
            if type(array) is not np.ndarray or array.dtype != dtype:
                if array is None:
                    raise self._wrong_names(inputs)
                array = _converted(tensor, array)
                on_gpu = array if isinstance(array, GpuArray) else on_gpu
            arrays.append(array)
            shapes.append(_values(tensor, array) if is_shape_tensor else array.shape)
        return arrays, tuple(shapes), on_gpu

    def _wrong_names(self, inputs: Mapping[str, Any]) -> InputError:
        names = [each.name for each in self.inputs]
        for name in inputs:
            if name not in names:
                return InputError(unknown("input", str(name), names))
        return InputError(f"missing input: {listed(n for n in names if inputs.get(n) is None)}")

    def profile_for(self, shapes: Shapes, asked: int | None = None) -> int:
        """The tightest profile that holds these shapes."""
        if asked is not None and not 0 <= asked < len(self.profiles):
            raise InputError(f"there is no profile {asked}; this engine has {len(self.profiles)}.")
        named = {each.name: shape for each, shape in zip(self.inputs, shapes, strict=True)}
        allowed = range(len(self.profiles)) if asked is None else [asked]
        fitting = [index for index in allowed if self.profiles[index].holds(named)]
        if not fitting:
            for each in (t for t in self.inputs if not t.is_shape_tensor):
                if len(named[each.name]) != len(each.shape):
                    raise InputError(
                        f'"{each.name}" has the shape {list(named[each.name])}, but the engine takes'
                        f" {len(each.shape)} axes: {each.spelled}."
                    )
            given = ", ".join(f"{name} {spell(shape)}" for name, shape in named.items())
            ranges = "".join(f"\n  profile {i}: {self.profiles[i]}" for i in allowed)
            raise InputError(f"{given} is outside the engine's range.{ranges}")
        sizes: dict[str, tuple[int, str]] = {}
        for each in self.inputs:
            for dim, size in zip(each.dims, named[each.name], strict=False):
                if dim and (first := sizes.setdefault(dim, (size, each.name)))[0] != size:
                    raise InputError(
                        f'"{dim}" is {first[0]} in "{first[1]}" but {size} in "{each.name}".'
                    )
        return min(fitting, key=lambda index: _looseness(self.profiles[index], named))


class HostEngine(LoadedEngine):
    """An engine that takes NumPy arrays. A subclass is a backend's loader, and adds `run`."""

    def __init__(
        self, path: Path, content: bytes, manifest: Manifest, options: LoadOptions
    ) -> None:
        tensors = bindings_of(manifest.inputs, manifest.outputs)
        super().__init__(
            path.name, manifest.library, tensors, manifest.profiles, manifest, options, cores()
        )
        self._content = content

    @abstractmethod
    def run(self, inputs: dict[str, np.ndarray]) -> Outputs:
        """Their names, types and shapes have been checked."""

    def _start(self, calls: Sequence[Call], borrow: bool = True) -> Started:
        """Nothing is compiled for a size here, so a batch is padded only to its longest call."""
        first, length = calls[0], self._sizes.length
        if first.on_gpu or first.stream is not None:
            raise InputError("this engine runs on the CPU: it takes NumPy arrays, and no stream.")
        if first.profile is not None:
            self.profile_for(first.shapes, first.profile)
        inputs = {t.name: array for t, array in zip(self.inputs, first.arrays, strict=True)}
        if len(calls) == 1:
            return Ended([self.run(inputs)])
        fits, shapes = fits_of(calls), {name: array.shape for name, array in inputs.items()}
        shapes = resized(shapes, length, sum(f.rows for f in fits), max(f.tokens for f in fits))
        for index, (name, shape) in enumerate(shapes.items()):
            inputs[name] = np.empty(shape, inputs[name].dtype)
            fill(inputs[name], [call.arrays[index] for call in calls])
        return Ended(split(self.run(inputs), calls, length))

    def serialize(self) -> bytes:
        return self._content


def _interrupts_a_call() -> bool:
    """As a signal handler can. A call, or a wait for a future, may hold a lock until that returns."""
    if threading.current_thread() is not threading.main_thread():
        return False
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    packages = (frame.f_globals.get("__package__") for frame in frames)
    interrupted = itertools.dropwhile(lambda package: package == __package__, packages)
    return not {__package__, "concurrent.futures"}.isdisjoint(interrupted)


def _looseness(profile: Profile, shapes: Mapping[str, Shape]) -> tuple[int, int]:
    """How many shapes a profile holds, and how far these are from its opt."""
    axes = [
        axis
        for each in profile.ranges
        for axis in zip(each.min, each.opt, each.max, shapes[each.name], strict=True)
    ]
    count = math.prod(high - low + 1 for low, _, high, _ in axes)
    return count, sum(abs(opt - size) for _, opt, _, size in axes)


def _converted(tensor: Tensor, value: Any) -> np.ndarray | GpuArray:
    """In the engine's type, if every value of the given type fits it exactly."""
    array, wanted = as_array(tensor.name, value), np.dtype(tensor.dtype)
    if array.dtype == (tensor.dtype if isinstance(array, GpuArray) else wanted):
        return array
    given = np.dtype(array.dtype)
    # NumPy calls int64 to float64 safe, though it is not exact.
    exact = np.can_cast(given, wanted) and (given.kind == wanted.kind or given.itemsize < 8)
    if isinstance(value, int | list | tuple) and given.kind == "i" and wanted.kind in "iu":
        exact = np.array_equal(np.asarray(value).astype(wanted), value)
    if not exact:
        is_plain = isinstance(value, int | float | list | tuple)
        cast = f'np.asarray(value, "{wanted}")' if is_plain else f'.astype("{wanted}")'
        raise InputError(
            f'"{tensor.name}" is {given}, but the engine takes {wanted}, and a cast could change'
            f" values. If that is fine, cast it yourself:  {cast}"
        )
    if isinstance(array, GpuArray):
        return GpuArray(array.array, array.framework, tensor.dtype)
    return array.astype(wanted)


def _values(tensor: Tensor, array: np.ndarray | GpuArray) -> Shape:
    if isinstance(array, GpuArray):
        raise InputError(f'"{tensor.name}" is a shape tensor, so it must be on the host.')
    if array.shape != tensor.shape:
        raise InputError(
            f'"{tensor.name}" must have the shape {tensor.spelled}, not {array.shape}.'
        )
    return tuple(array.ravel().tolist())
