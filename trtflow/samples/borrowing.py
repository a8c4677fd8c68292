"""Real samples, brought to shapes that none of them has."""

from collections.abc import Mapping, Sequence

import numpy as np

from trtflow.artifacts import Tensor
from trtflow.graph.facts import Domain
from trtflow.samples.records import Arrays

_MASKS = ("mask", "padding")


def borrow(
    inputs: Sequence[Tensor],
    domains: Mapping[str, Domain],
    axes: Mapping[str, int],
    real: Arrays,
    generated: Arrays,
    *,
    texts: bool = True,
) -> Arrays:
    """`real` at the shapes of `generated`: rows are repeated, and other axes stretched.

    Lengths and indices may not survive stretching, so then they stay as generated. So do tokens,
    without `texts`.
    """

    def without_batch(arrays: Arrays, name: str) -> list[int]:
        return [size for axis, size in enumerate(arrays[name].shape) if axis != axes.get(name)]

    data = [tensor.name for tensor in inputs if not tensor.is_shape_tensor]
    stretches = any(without_batch(real, name) != without_batch(generated, name) for name in data)
    arrays = dict(generated)
    for name in data:
        array = real[name]
        if stretches and domains[name].kind not in ("any", "positive", "unit"):
            continue
        for axis, size in enumerate(generated[name].shape):
            if size != (had := array.shape[axis]):
                steps = np.arange(size)
                array = array.take(
                    steps % had if axis == axes.get(name) else steps * had // size, axis
                )
        arrays[name] = array
    return arrays | _texts(domains, axes, real, generated) if stretches and texts else arrays


def _texts(
    domains: Mapping[str, Domain], axes: Mapping[str, int], real: Arrays, generated: Arrays
) -> Arrays:
    """Tokens and their masks. A model rounds far worse on random words, or on a row of one token."""
    found = {}
    for name in (name for name in real if _are_tokens(real[name], domains[name], axes.get(name))):
        masks = (each for each in real if domains[each].kind in _MASKS)
        if not (mask := next((m for m in masks if _are_alike(m, name, real, generated)), None)):
            continue
        shows = domains[mask].kind == "mask"
        had, wanted = ((each[mask] != 0) == shows for each in (real, generated))
        rows = (row[shown] for row, shown in zip(real[name], had, strict=True))
        if texts := [row for row in rows if len(row) > 2]:
            wanted |= np.arange(wanted.shape[1]) < had.sum(1).min()
            found[name] = _retold(texts, wanted, generated[name])
            found[mask] = (wanted == shows).astype(generated[mask].dtype)
    return found


def _are_tokens(array: np.ndarray, domain: Domain, batch_axis: int | None) -> bool:
    """Rows of indices that any length allows, as those that would be generated do."""
    is_rows = domain.kind == "integer" and array.ndim == 2 and batch_axis in (0, None)
    return is_rows and domain.low <= array.min() and array.max() < domain.high


def _are_alike(one: str, other: str, *calls: Arrays) -> bool:
    return all(arrays[one].shape == arrays[other].shape for arrays in calls)


def _retold(texts: list[np.ndarray], wanted: np.ndarray, generated: np.ndarray) -> np.ndarray:
    """Each row has a text's first and last token, with its words and the next texts' between."""
    retold, words = generated.copy(), np.concatenate([text[1:-1] for text in texts])
    for number, (row, shown) in enumerate(zip(retold, wanted, strict=True)):
        own, count = texts[number % len(texts)], int(shown.sum())
        text = np.concatenate([own[:1], np.resize(words, max(count - 2, 0)), own[-1:]])
        row[shown] = text[:count]
        words = np.roll(words, 2 - len(own))
    return retold


def vary(arrays: Arrays, seed: Sequence[int]) -> Arrays:
    """Each float is drawn from the array's own values, and made somewhat smaller."""
    random, varied = np.random.default_rng(seed), dict(arrays)
    for name, array in arrays.items():
        if array.dtype.kind == "f" and array.size:
            drawn = random.choice(array.ravel(), array.shape) * random.uniform(0.5, 1, array.shape)
            varied[name] = np.asarray(drawn, array.dtype)
    return varied
