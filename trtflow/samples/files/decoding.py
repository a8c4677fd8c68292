"""Images and sounds into files of arrays, a few at a time. Runs in a worker."""

from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from trtflow.artifacts import Model, Tensor
from trtflow.graph.images import channel_axis, image_input
from trtflow.samples.files import processors
from trtflow.samples.files.sounds import open_sound
from trtflow.samples.records import Arrays
from trtflow.system import worker
from trtflow.system.errors import TrtflowError, describe, listed

if TYPE_CHECKING:
    from PIL.Image import Image

_MOST_HELD = 2**26


@dataclass(frozen=True)
class Decoded:
    batches: dict[Path, list[int]]
    """Each .npz, with the numbers of the files that are its rows."""
    lengths: tuple[int, ...]
    """Of the sounds, before they were cut or padded."""


def decode(
    paths: Sequence[Path], model: Model, lengths: tuple[int, int | None], folder: Path
) -> Decoded:
    """Samples of one shape share a file. Sounds are brought between `lengths`."""
    from trtflow.samples.files.pixels import open_image, white_of

    assert model.preprocessing is not None
    how, library, is_grey = model.preprocessing, None, False
    white = white_of(paths) if how.medium == "image" else None
    if model.processor and not how.crops:
        library = processors.load(model.processor.folder, how.medium, model.processor.trusts_code)
        is_grey = model.processor.gives_grey

    def read(path: Path) -> tuple[Arrays, int]:
        """With a sound's own length."""
        try:
            sample: Any = (
                open_image(path, white) if white else open_sound(path, how.sample_rate or 0)
            )
        except Exception as error:
            raise TrtflowError(f"data: {path} is damaged: {describe(error)}") from None
        length = 0
        if isinstance(sample, np.ndarray):
            length, (fewest, most) = len(sample), lengths
            sample = np.pad(sample, (0, max(fewest - length, 0)))[:most]
        elif is_grey:
            sample = sample.convert("L")
        arrays = processors.apply(library, sample) if library else {}
        if how.medium == "image":
            arrays = _with_image(arrays, sample, model)
        return _by_inputs(arrays, model.inputs), length

    batches: dict[Path, list[int]] = {}
    held: defaultdict[object, dict[int, Arrays]] = defaultdict(dict)

    def flush() -> None:
        for rows in held.values():
            file = folder / f"{len(batches)}.npz"
            np.savez(
                file,
                *(np.concatenate([row[t.name] for row in rows.values()]) for t in model.inputs),
            )
            batches[file] = list(rows)
        held.clear()

    own, size, step = [], 0, 4 * worker.cores()
    with ThreadPoolExecutor(worker.cores()) as pool:
        for start in range(0, len(paths), step):
            worker.report(f"{how.medium} {start + 1} of {len(paths)}")
            for number, (arrays, length) in enumerate(pool.map(read, paths[start : start + step])):
                held[tuple(array.shape for array in arrays.values())][start + number] = arrays
                own.append(length)
                size += sum(array.nbytes for array in arrays.values())
            if size > _MOST_HELD:
                flush()
                size = 0
    flush()
    return Decoded(batches, tuple(own))


def _with_image(processed: Arrays, image: "Image", model: Model) -> Arrays:
    """The image as the model's input takes it, beside whatever else the processor gave."""
    from PIL import Image, ImageOps

    assert model.preprocessing is not None
    how, own = model.preprocessing, model.processor and model.processor.does
    if own and processed and not how.mean:  # a processor that does more than normalize
        return processed
    tensor = image_input(model.inputs)
    axis, is_uint8 = channel_axis(tensor), tensor.dtype == "uint8"
    pixels: Any
    if own and processed:
        values = processed.pop(next(iter(processed)))
        if (own.mean, own.std, axis, is_uint8) == (how.mean, how.std, 1, False):
            return processed | {tensor.name: values}
        pixels = np.moveaxis(values, 1, -1) * np.array(own.std, "f") + np.array(own.mean, "f")
    else:
        fitted = ImageOps.fit(image, (how.size[1], how.size[0]), Image.Resampling.BICUBIC)
        fitted = fitted.convert("L") if tensor.shape[axis] == 1 else fitted
        pixels = np.atleast_3d(np.asarray(fitted))[None] / np.float32(255)
    if is_uint8:
        values = np.rint(pixels * 255).clip(0, 255).astype(np.uint8)
    else:
        values = (pixels - np.array(how.mean, "f")) / np.array(how.std, "f")
    return processed | {tensor.name: np.moveaxis(values, -1, axis)}


def _by_inputs(arrays: Arrays, inputs: Sequence[Tensor]) -> Arrays:
    if len(inputs) == 1 and inputs[0].name not in arrays:
        return {inputs[0].name: next(iter(arrays.values()))}
    if missing := [tensor.name for tensor in inputs if tensor.name not in arrays]:
        raise TrtflowError(
            f"data: preprocessing gives {listed(arrays)}, but the model also takes {listed(missing)}."
            " Give arrays by name:  data=module.function"
        )
    return {tensor.name: arrays[tensor.name] for tensor in inputs}
