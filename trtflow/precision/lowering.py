"""Measuring a network's ranges and rewriting it in a precision that the backend can build."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from trtflow.artifacts import Context, Conversion, Model, Network, Profiles
from trtflow.backends import Backend
from trtflow.config.precisions import FP16, precision_named
from trtflow.config.settings import Sampling
from trtflow.graph.cached import content_hash, list_weights_beside, versions
from trtflow.graph.facts import WEIGHTED, Scale, Seen
from trtflow.precision.calibration import Calibration
from trtflow.precision.request import Request
from trtflow.samples.cases import cases_for
from trtflow.system.errors import CannotRun, TrtflowError

_MOST_RETREATS = 6


class Lowering:
    def __init__(
        self,
        model: Model,
        network: Network,
        profiles: Profiles,
        sampling: Sampling,
        context: Context,
        scales: Sequence[Scale],
        *,
        calibrates: bool,
    ) -> None:
        self._path, self._profiles = network.path, profiles
        self._context = context
        self.calibrates = calibrates
        cases = cases_for(
            model,
            network.inputs,
            profiles,
            sampling,
            context,
            building=True,
            calibrating=calibrates,
        )
        if calibrates and cases.count() < 2:
            raise TrtflowError(
                "calibrating takes two samples at least: one is left to validate on."
            )
        self._samples = Calibration(cases, scales)
        key = (content_hash(network.path, context), self._samples.key, versions())
        self._seen: dict[str, Seen] | None = None
        try:
            self._seen = context.cached(key, self._measure)
        except CannotRun as error:
            self._problem = str(error)
            context.warn(
                f"ranges were not measured, so only validation guards against overflow: {error}"
            )
        self._key = (key, self._seen is None)

    def _measure(self, _: Path) -> dict[str, Seen]:
        from trtflow.precision import ranges

        self._context.progress("measuring ranges")
        return ranges.measure(self._path, self._samples, self._context.cache.new_folder())

    def peaks(self, method: str) -> dict[str, float]:
        if self._seen is None:
            raise TrtflowError(
                f"cannot calibrate: {self._problem}\n  Give a table:  convert.table=FILE"
            )
        peaks = {name: seen.high for name, seen in self._seen.items() if 0 < seen.high < 1e30}

        def clip(_: Path) -> dict[str, float]:
            from trtflow.precision.histograms import clipped

            self._context.progress(f"calibrating by {method}")
            scratch = self._context.cache.new_folder()
            return clipped(self._path, self._samples.small_calls(), peaks, method, scratch)

        return peaks if method == "max" else self._context.cached((self._key, method), clip)

    def rewrite(
        self, first: Request, peaks: Mapping[str, float] | None, backend: Backend, *, is_cut: bool
    ) -> tuple[Path, Conversion]:
        """Operators that the backend refuses stay higher, unless the graph `is_cut` around them."""
        context, precision = self._context, precision_named(first.precision)
        # Every operator that builds in fp32 builds in fp16, so only the others are tried out.
        tries_out = precision.name != FP16 and not is_cut

        def make(folder: Path) -> tuple[Path, Conversion]:
            from trtflow.precision.conversion import convert

            path, request = folder / "converted.onnx", first
            for _ in range(_MOST_RETREATS):
                context.progress("rewriting")
                conversion = convert(
                    self._path, path, self._seen, self._samples.kind, request, peaks
                )
                refusals = backend.refusals(path, self._profiles, context) if tries_out else []
                blamed = {each.operator for each in refusals}
                if precision.is_quantized:  # the blame may fall on a Q or a DQ beside it
                    blamed = blamed & {*WEIGHTED} or (
                        {*WEIGHTED} if blamed - set(backend.never) else set()
                    )
                if not (new := blamed - request.lacking.keys() - set(backend.never)):
                    break
                reason = f"{backend.library} can't build it in {precision.name}"
                request = replace(
                    request, lacking=request.lacking | dict.fromkeys(sorted(new), reason)
                )
            return path, conversion

        builder = (backend.library, backend.fingerprint()) if tries_out else None
        path, conversion = context.cached((self._key, first, peaks, builder), make)
        list_weights_beside(path, context)
        return path, conversion
