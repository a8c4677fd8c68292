"""Measuring a network's ranges and rewriting it in a precision that the backend can build."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from trtflow import backends
from trtflow.artifacts import Context, Conversion, Model, Network, Profiles, Settings
from trtflow.flow.errors import CannotRun, TrtflowError
from trtflow.graph.facts import Seen, content_hash, versions
from trtflow.graph.request import QUANTIZED, WEIGHTED, Request, Scale, default_around
from trtflow.measure.calibration import Calibration
from trtflow.measure.cases import cases_for

_MOST_RETREATS = 6


class Lowering:
    def __init__(
        self,
        model: Model,
        network: Network,
        profiles: Profiles,
        settings: Settings,
        context: Context,
        scales: Sequence[Scale],
        *,
        calibrates: bool,
    ) -> None:
        self._path, self._profiles = network.path, profiles
        self._settings, self._context = settings, context
        self.calibrates = calibrates
        cases = cases_for(
            model,
            network.inputs,
            profiles,
            settings.for_building(),
            context,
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
        from trtflow.graph import ranges

        self._context.progress("measuring ranges")
        return ranges.measure(self._path, self._samples, self._context.cache.new_folder())

    def peaks(self) -> dict[str, float]:
        if self._seen is None:
            raise TrtflowError(
                f"cannot calibrate: {self._problem}\n  Give a table:  convert.table=FILE"
            )
        return {name: seen.high for name, seen in self._seen.items() if 0 < seen.high < 1e30}

    def rewrite(
        self,
        pins: dict[str, tuple[str, ...]],
        peaks: Mapping[str, float] | None,
        around: str | None,
        fp32_sums: bool,
    ) -> tuple[Path, Conversion]:
        settings, context = self._settings, self._context
        backend = backends.choose(settings)
        lacking = backend.lacking(settings.precision)
        for_cpu = settings.backend == "onnxruntime"
        around = around or default_around(settings.backend)
        first = Request(settings.precision, pins, lacking, for_cpu, around, fp32_sums)
        # Every operator that builds in fp32 builds in fp16, so only the others are tried out.
        tries_out = settings.precision != "fp16" and not (for_cpu or settings.partition.enabled)

        def make(folder: Path) -> tuple[Path, Conversion]:
            from trtflow.graph import precision

            path, request = folder / "converted.onnx", first
            for _ in range(_MOST_RETREATS):
                context.progress("rewriting")
                conversion = precision.convert(
                    self._path, path, self._seen, self._samples.kind, request, peaks
                )
                refusals = backend.refusals(path, self._profiles, context) if tries_out else []
                blamed = {each.operator for each in refusals}
                if settings.precision in QUANTIZED:  # the blame may fall on a Q or a DQ beside it
                    blamed = blamed & {*WEIGHTED} or (
                        {*WEIGHTED} if blamed - set(backend.never) else set()
                    )
                if not (new := blamed - request.lacking.keys() - set(backend.never)):
                    break
                reason = f"{backend.library} can't build it in {settings.precision}"
                request = replace(
                    request, lacking=request.lacking | dict.fromkeys(sorted(new), reason)
                )
            return path, conversion

        return context.cached((self._key, first, peaks, tries_out and backend.fingerprint()), make)
