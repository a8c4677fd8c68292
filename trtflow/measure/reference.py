"""The right answers: the original model on ONNX Runtime, or the outputs that the data holds."""

import functools
import itertools
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from trtflow.artifacts import Context, Model, spell_shapes
from trtflow.config.precisions import precision_named
from trtflow.graph.cached import facts_of, versions
from trtflow.graph.session import Session
from trtflow.samples.cases import Case, Cases
from trtflow.samples.records import Arrays
from trtflow.system.errors import CannotRun

if TYPE_CHECKING:
    from trtflow.graph.ties import Alternatives, Answer

_OTHER_CALLS = 16


class Reference:
    def __init__(self, model: Model, context: Context) -> None:
        self._model, self._context = model, context
        self._facts = facts_of(model.path, context)
        self.has_decisions = self._facts.has_decisions
        self._ties: Alternatives | None = None

    @functools.cached_property
    def _session(self) -> Session | str:
        try:
            if precision_named(self._facts.precision).is_emulated_on_cpu:
                from trtflow.graph.rounding import rounding_session

                return rounding_session(self._model.path, self._context.cache.new_folder())
            return Session(self._model.path, precision=self._facts.precision)
        except CannotRun as error:
            return str(error)

    @property
    def refusal(self) -> str | None:
        """Why ONNX Runtime can't load the model."""
        return self._session if isinstance(self._session, str) else None

    def compute(self, inputs: Arrays) -> Arrays:
        if isinstance(self._session, str):
            raise CannotRun(self._session)
        return self._session(inputs)

    def run(self, inputs: Arrays) -> Arrays:
        """Cached, so that the variants of a sweep compute it once."""
        key = (self._model.sha256, inputs, versions())
        return self._context.cached(key, lambda _: self.compute(inputs), reads=self._model.files)

    def __call__(self, case: Case) -> tuple[Case, Arrays | None]:
        """The case or its fallback, with its outputs.

        There are none for an optional case that the model refuses, nor for a generated case of a
        model that ONNX Runtime can't load.
        """
        if all(tensor.name in case.expected for tensor in self._model.outputs):
            return case, case.expected
        try:
            return case, self.run(case.inputs) | case.expected
        except CannotRun as error:
            if case.fallback:
                return self(replace(case.fallback, optional=True))
            if case.optional or (self.refusal and case.generated):
                return case, None
            sample = (
                f"{case.rows[0] if case.rows else 'an empty batch'}, at {spell_shapes(case.shapes)}"
            )
            remedy = (
                "Narrow the range, or give `data`; expected outputs in it serve as the reference."
            )
            raise CannotRun(f"{error}\n  That was on {sample}. {remedy}") from None

    def alternatives(
        self, cases: Cases, case: Case, got: Arrays, margin: float
    ) -> Iterator["Answer"]:
        """The model's own answer, then other right ones, where a decision is nearly tied."""
        from trtflow.graph.ties import Alternatives

        def others() -> Iterator[Arrays]:
            corner = cases.profiles.corners(("opt",))[0]
            varied = (cases.varied(corner, draw) for draw in itertools.count())
            calls = itertools.chain(cases.real(once=True), varied)
            return (each.inputs for each in itertools.islice(calls, _OTHER_CALLS))

        with suppress(CannotRun):
            if self._ties is None:
                self._ties = Alternatives(
                    self._model.path, self._context.cache.new_folder(), others
                )
            yield from self._ties(case.inputs, got, margin)
