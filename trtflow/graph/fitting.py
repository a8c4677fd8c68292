"""Refusing sizes that the graph can't take, with the nearest ones that it can."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from trtflow.artifacts import CORNERS, Profile, Profiles, Range, Shape, Tensor, spell_shapes
from trtflow.config.settings import ProfileSettings
from trtflow.graph import io
from trtflow.graph.formulas import following, formulas
from trtflow.graph.profiles import dims_override, parse_shapes, shapes_overrides
from trtflow.graph.shapes import SizeCheck
from trtflow.system.errors import TrtflowError

Shapes = dict[str, Shape]
_STRIDES = [2**power for power in range(1, 11)]
_NEIGHBOURS = 16
_MOST_INFERRED_NODES = 100_000  # in the search at one corner, which keeps it to seconds


def require_fit(
    path: Path, inputs: Sequence[Tensor], profiles: Profiles, asked: ProfileSettings | None
) -> None:
    """`asked` is what set the sizes, where an override can change them."""
    shape_tensors = [tensor.name for tensor in inputs if tensor.is_shape_tensor]
    check = SizeCheck(io.skeleton(io.read(path)), shape_tensors)
    for corner in profiles.corners():
        if problem := check.contradiction(corner.shapes):
            search = _Search(check, inputs, profiles[corner.profile])
            raise TrtflowError(
                f"the graph can't take {spell_shapes(corner.shapes)} ({corner}): {problem}.\n"
                f"  {search.advice(corner.shapes, asked)}"
            )


class _Search:
    def __init__(self, check: SizeCheck, inputs: Sequence[Tensor], profile: Profile) -> None:
        self._check, self._inputs, self._profile = check, inputs, profile
        self._places: dict[str, list[tuple[str, int]]] = defaultdict(list)
        """Where each dimension that can be chosen is, by how a message calls it."""
        computed = formulas(inputs)
        for tensor in (tensor for tensor in inputs if not tensor.is_shape_tensor):
            for axis, (size, dim) in enumerate(zip(tensor.shape, tensor.dims, strict=True)):
                if size < 0 and dim not in computed:
                    label = f'"{dim}"' if dim else f'axis {axis} of "{tensor.name}"'
                    self._places[label].append((tensor.name, axis))

    def advice(self, wrong: Shapes, asked: ProfileSettings | None) -> str:
        fixed = "If a size is fixed inside the graph, export it again with that size dynamic."
        if (right := self._nearest(wrong)) is None:
            return fixed
        before, after = self._sizes(wrong), self._sizes(right)
        text = "; ".join(
            f"for {label}, {before[label]} does not fit and {size} does"
            for label, size in after.items()
            if size != before[label]
        )
        corners = [self._nearest(self._profile.at(corner)) or right for corner in CORNERS]
        overrides = self._overrides(corners, asked) if asked else ""
        text = f"F{text[1:]}{f':  {overrides}' if overrides else '.'}"
        is_fixed = corners[0] == corners[2] and not self._profile.is_one_shape
        return f"{text}\n  {fixed}" if is_fixed else text

    def _sizes(self, shapes: Shapes) -> dict[str, int]:
        return {label: shapes[name][axis] for label, ((name, axis), *_) in self._places.items()}

    def _with(self, shapes: Shapes, sizes: dict[str, int]) -> Shapes:
        changed = {name: list(shape) for name, shape in shapes.items()}
        for label, size in sizes.items():
            for name, axis in self._places[label]:
                changed[name][axis] = size
        return following({k: tuple(v) for k, v in changed.items()}, self._inputs, self._profile)

    def _nearest(self, shapes: Shapes) -> Shapes | None:
        given = self._sizes(shapes)
        changes = dict.fromkeys(tuple((given | each).items()) for each in self._changes(given))
        most = max(_MOST_INFERRED_NODES // self._check.nodes, 2 * len(_STRIDES))
        for change in itertools.islice(changes, most):
            if not self._check.contradiction(self._with(shapes, sizes := dict(change))):
                for label in sizes:  # some may have been right already
                    fewer = sizes | {label: given[label]}
                    if fewer != sizes and not self._check.contradiction(self._with(shapes, fewer)):
                        sizes = fewer
                return self._with(shapes, sizes)
        return None

    def _changes(self, sizes: dict[str, int]) -> Iterator[dict[str, int]]:
        """The likeliest first: multiples of a stride, a size that is fixed, and then any nearby."""
        yield {}
        yield {label: max(size, 1) for label, size in sizes.items()}
        inner = [label for label, places in self._places.items() if places[0][1]]
        for stride in _STRIDES:
            yield {label: -(-sizes[label] // stride) * stride for label in inner}
        usual = self._sizes(self._profile.at("opt"))
        yield usual
        for label in sizes:
            yield from ({label: size} for size in (usual[label], 1, *sizes.values()))
        for step, label in itertools.product(range(1, _NEIGHBOURS + 1), sizes):
            nearby = (sizes[label] + step, sizes[label] - step)
            yield from ({label: size} for size in nearby if size > 0)

    def _overrides(self, corners: list[Shapes], asked: ProfileSettings) -> str:
        """In the form that the user chose. Empty unless the sizes are still in order."""
        ranges = [
            Range(t.name, corners[0][t.name], corners[1][t.name], corners[2][t.name])
            for t in self._inputs
        ]
        if not all(each.holds(each.opt) for each in ranges):
            return ""
        old = [self._sizes(self._profile.at(corner)) for corner in CORNERS]
        new = [self._sizes(corner) for corner in corners]
        words = [
            dims_override(dim, [each[label] for each in new])
            for dim in asked.dims
            if (label := f'"{dim}"') in self._places
            and any(a[label] != b[label] for a, b in zip(old, new, strict=True))
        ]
        given = parse_shapes(asked.shapes.opt)
        words += shapes_overrides([each for each in ranges if each.name in given], asked)
        return " ".join(words)
