"""The right answers: the original model on ONNX Runtime, or the outputs that the data holds."""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from trtflow.artifacts import Context, Model, spell_shapes
from trtflow.graph.facts import CHOOSERS, facts_of, versions
from trtflow.graph.session import CannotRun, Session
from trtflow.measure.cases import Case
from trtflow.measure.data import Arrays

if TYPE_CHECKING:
    from trtflow.graph.ties import Alternatives


class Reference:
    def __init__(self, model: Model, context: Context) -> None:
        self._model, self._context = model, context
        self._facts = facts_of(model.path, context)
        self.has_choices = bool(self._facts.operators.keys() & CHOOSERS)

    @functools.cached_property
    def _session(self) -> Session | str:
        try:
            if self._facts.precision == "bf16":  # which the CPU provider can't compute in
                from trtflow.graph.rounding import rounding_session

                return rounding_session(self._model.path, self._context.cache.new_folder())
            return Session(self._model.path, precision=self._facts.precision)
        except CannotRun as error:
            return str(error)

    @property
    def refusal(self) -> str | None:
        """Why ONNX Runtime can't load the model."""
        return self._session if isinstance(self._session, str) else None

    def run(self, inputs: Arrays) -> Arrays:
        """Cached, so that the variants of a sweep compute it once."""

        def compute(_: Path) -> Arrays:
            if isinstance(self._session, str):
                raise CannotRun(self._session)
            return self._session(inputs)

        return self._context.cached((self._model.sha256, inputs, versions()), compute)

    def __call__(self, case: Case) -> Arrays | None:
        """None for a generated case of a model that ONNX Runtime can't load."""
        if all(tensor.name in case.expected for tensor in self._model.outputs):
            return case.expected
        try:
            return self.run(case.inputs) | case.expected
        except CannotRun as error:
            if self.refusal and case.generated:
                return None
            sample = (
                f"{case.rows[0] if case.rows else 'an empty batch'}, at {spell_shapes(case.shapes)}"
            )
            remedy = (
                "Narrow the range, or give `data`; expected outputs in it serve as the reference."
            )
            raise CannotRun(f"{error}\n  That was on {sample}. {remedy}") from None

    def alternatives(self, case: Case, got: Arrays, margin: float) -> Iterator[Arrays]:
        """The model's own answer, then other right ones, where an ArgMax or a TopK is nearly tied."""
        if self._ties:
            yield from self._ties(case.inputs, got, margin)

    @functools.cached_property
    def _ties(self) -> "Alternatives | None":
        from trtflow.graph.ties import Alternatives

        try:
            return Alternatives(self._model.path, self._context.cache.new_folder())
        except CannotRun:
            return None
