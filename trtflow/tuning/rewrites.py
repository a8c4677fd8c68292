"""Which sets of graph rewrites a search tries."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from trtflow.artifacts import Profiles, Settings
from trtflow.optimize import catalog
from trtflow.optimize.cached import defaults
from trtflow.tuning.space import Candidate


@dataclass(frozen=True)
class Rewrites:
    matching: Callable[[str], Sequence[str]]
    """Those that match this model in a precision; none if the user has chosen."""
    settings: Settings
    profiles: Profiles

    def defaults(self, precision: str) -> Sequence[str]:
        return defaults(replace(self.settings, precision=precision), self.profiles)

    def _usable(self, candidate: Candidate) -> tuple[str, ...]:
        return tuple(self.matching(candidate.precision))

    def of(self, candidate: Candidate) -> tuple[str, ...]:
        if candidate.rewrites is not None:
            return candidate.rewrites
        unasked = self.defaults(candidate.precision)
        return tuple(name for name in self._usable(candidate) if name in unasked)

    def _with(self, candidate: Candidate, names: tuple[str, ...]) -> Candidate:
        plain = replace(candidate, rewrites=None, left_out=())
        if names == self.of(plain):
            return plain
        left_out = tuple(name for name in self._usable(candidate) if name not in names)
        return replace(candidate, rewrites=names, left_out=left_out)

    def with_none(self, candidate: Candidate) -> Candidate:
        return self._with(candidate, ())

    def with_all(self, candidate: Candidate) -> Candidate:
        return self._with(candidate, self._usable(candidate))

    def without(self, candidate: Candidate, names: Sequence[str]) -> Candidate:
        return self._with(candidate, tuple(n for n in self.of(candidate) if n not in names))

    def exact(self, candidate: Candidate) -> Candidate:
        return self.without(candidate, catalog.inexact(self.of(candidate)))
