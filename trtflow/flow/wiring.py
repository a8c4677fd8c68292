"""Ordering a pipeline's stages and checking, before any runs, that each gets what it takes."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from trtflow.flow.stage import Stage
from trtflow.system.errors import TrtflowError, unknown


class Pipeline(tuple[Stage, ...]):
    """Stages in order. Find one by what it gives, since users rename and replace them."""

    def giving(self, kind: type, setting: str | None = None) -> Stage | None:
        """The last that gives this artifact, and has this setting."""
        givers = (stage for stage in reversed(self) if kind in stage.gives)
        return next((each for each in givers if setting is None or setting in each.settings), None)

    def setting(self, kind: type, name: str) -> Any:
        stage = self.giving(kind, name)
        return stage.settings[name] if stage else None

    def placed(self, kind: type, values: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
        """These settings under the names of the stages that have them; any others are left out."""
        found: dict[str, dict[str, Any]] = {}
        for key, value in values.items():
            if stage := self.giving(kind, key):
                found.setdefault(stage.name, {})[key] = value
        return found

    @property
    def prechecks(self) -> list[Stage]:
        return [check for stage in self for check in stage.prechecks]

    def in_its_names(self, text: str) -> str:
        """A stage's advice names its settings after its function; the user may call it otherwise."""
        for stage in self:
            usual = getattr(stage.function, "__name__", stage.name)
            if stage.settings and all(other.name != usual for other in self):
                pattern = rf"(?<![\w./]){re.escape(usual)}(?=\.({'|'.join(stage.settings)})\b)"
                text = re.sub(pattern, stage.name.replace("\\", ""), text)
        return text


def wire(configs: Mapping[str, Any], given: Iterable[type]) -> Pipeline:
    configs = {name: config for name, config in configs.items() if config is not None}
    for name, config in configs.items():
        if not isinstance(config, Mapping) or "_target_" not in config:
            others = [other for other in configs if other != name]
            raise TrtflowError(
                f"{unknown('stage', name, others)}\n"
                f"  To add a stage:  +stages.{name}._target_=module.function"
            )
    stages = [Stage.from_config(name, configs[name]) for name in _ordered(configs)]
    available = set(given)
    for stage in stages:
        for need in stage.takes:
            if need.kind not in available and not need.optional:
                later = [s.name for s in stages if need.kind in s.gives and s is not stage]
                hint = f"\n  Place it:  +stages.{stage.name}.after={later[0]}" if later else ""
                raise TrtflowError(
                    f'stage "{stage.name}" takes {need.kind.__name__}, '
                    f"which no stage before it gives.{hint}"
                )
        available.update(stage.gives)
    return Pipeline(stages)


def _ordered(configs: Mapping[str, Mapping[str, Any]]) -> list[str]:
    """The order of writing, but for stages that `after` or `before` places beside another."""
    beside: dict[tuple[str, str] | None, list[str]] = {}
    for name, config in configs.items():
        places = [(side, config[side]) for side in ("after", "before") if config.get(side)]
        if len(places) > 1:
            raise TrtflowError(f"stages.{name}: give `after` or `before`, not both.")
        for side, anchor in places:
            if anchor not in configs:
                raise TrtflowError(f"stages.{name}.{side}: {unknown('stage', anchor, configs)}")
        beside.setdefault(places[0] if places else None, []).append(name)

    def expand(place: tuple[str, str] | None) -> list[str]:
        return [
            each
            for name in beside.get(place, [])
            for each in (*expand(("before", name)), name, *expand(("after", name)))
        ]

    order = expand(None)
    if circular := [name for name in configs if name not in order]:
        raise TrtflowError(f"stages {', '.join(circular)} are placed by each other, in a circle.")
    return order
