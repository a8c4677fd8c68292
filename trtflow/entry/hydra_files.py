"""How Hydra finds and reads config files: its plugins for trtflow's folders and pipelines.

Hydra's own reader takes 016 for 14, refuses UTF-16, and would print a password with --info.
"""

import copy
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar
from urllib.parse import quote, unquote

import hydra
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.object_type import ObjectType
from hydra.core.plugins import Plugins
from hydra.core.utils import JobRuntime
from hydra.plugins.config_source import ConfigResult, ConfigSource
from hydra.plugins.search_path_plugin import SearchPathPlugin
from hydra.version import VersionBase
from omegaconf import OmegaConf

from trtflow.entry import layers, pipelines
from trtflow.entry.yaml_files import Tree, read_yaml
from trtflow.system import secrets

CONFIG_FILE = "config="
"""Hydra's name for the file that `config=` gives, which may have any name of its own."""
VERSION_BASE = "1.3"
_BASE = "="  # marks a pipeline's file that is loaded for one that extends it
_lock = threading.RLock()


@dataclass(frozen=True)
class Files:
    """Where Hydra looks, first folder first, and for which main config."""

    folders: tuple[Path, ...]
    main: str
    config_file: Path | None = None
    has_experiment: bool = False
    with_defaults: bool = False
    """Whether to list every setting, for tab completion."""
    references: set[str] = field(default_factory=set, compare=False)
    """Those of every file read so far, also where a later one overrides the value."""

    def options(self, group: str) -> list[str]:
        files = (file for folder in self.folders for file in (folder / group).glob("*.yaml"))
        return sorted({file.stem for file in files})


def pipeline_option(name: str) -> str:
    """A pipeline may be named by a path, which an option of a config group can't hold."""
    return quote(name, safe="")


@contextmanager
def own_hydra(files: Files | None = None) -> Iterator[None]:
    """Hydra's state is global, and may be serving the user's application."""
    with _lock:
        for plugin in (FolderSource, PipelineSource, SearchPath):
            Plugins.instance().register(plugin)
        places = [
            (GlobalHydra.instance(), "hydra", None),
            (HydraConfig.instance(), "cfg", None),
            (JobRuntime.instance(), "conf", copy.deepcopy(JobRuntime.instance().conf)),
            (VersionBase.instance(), "version_base", VersionBase.instance().version_base),
            (SearchPath, "files", files),
        ]
        before = [getattr(owner, name) for owner, name, _ in places]
        for owner, name, value in places:
            setattr(owner, name, value)
        try:
            yield
        finally:
            for (owner, name, _), value in zip(places, before, strict=True):
                setattr(owner, name, value)


def initialize() -> None:
    """Inside `own_hydra`. This folder has no configs; `hydra.initialize` takes 50 ms longer."""
    hydra.initialize_config_dir(str(Path(__file__).parent), version_base=VERSION_BASE)


class SearchPath(SearchPathPlugin):
    files: ClassVar[Files | None] = None

    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        if self.files:
            search_path.append("trtflow", f"{PipelineSource.scheme()}://")
            for folder in self.files.folders:
                search_path.append("trtflow", f"{FolderSource.scheme()}://{quote(bytes(folder))}")


class _Source(ConfigSource):
    def __init__(self, provider: str, path: str) -> None:
        super().__init__(provider, path)
        assert SearchPath.files is not None
        self._files = SearchPath.files

    def available(self) -> bool:
        return True

    def _result(self, tree: Tree, defaults: list[Any], package: str | None) -> ConfigResult:
        if SearchPath.files:  # Hydra works on a copy of this source, and so of `_files`
            SearchPath.files.references.update(layers.references_in(tree))
        hydras = {"hydra": tree.pop("hydra")} if "hydra" in tree else {}
        config = OmegaConf.create({"defaults": defaults} | secrets.hide(tree) | hydras)
        return ConfigResult(self.provider, self.full_path(), config, {"package": package})


class FolderSource(_Source):
    @staticmethod
    def scheme() -> str:
        return "trtflow"

    @property
    def _folder(self) -> Path:
        return Path(unquote(self.path, errors="surrogateescape"))

    def _file(self, name: str) -> Path:
        if name == CONFIG_FILE and self._files.config_file:
            return self._files.config_file
        return self._folder / (name if name.endswith((".yaml", ".yml")) else f"{name}.yaml")

    def is_group(self, config_path: str) -> bool:
        return (self._folder / config_path).is_dir()

    def is_config(self, config_path: str) -> bool:
        return config_path == CONFIG_FILE or self._file(config_path).is_file()

    def load_config(self, config_path: str) -> ConfigResult:
        file = self._file(config_path)
        tree = read_yaml(file, may_be_empty=config_path != CONFIG_FILE)
        header = file.read_bytes().decode("ascii", "ignore").replace("\0", "")  # UTF-16 too
        package = self._get_header_dict(header)["package"]
        defaults = layers.take_defaults(tree, file)
        if package == "_global_" or (package is None and "/" not in config_path):
            tree = layers.normalized(tree)
        if config_path == self._files.main:
            is_file = config_path == CONFIG_FILE
            defaults = layers.main_defaults(defaults, is_file and self._files.has_experiment)
            tree = layers.with_every_setting(tree) if self._files.with_defaults else tree
        return self._result(tree, defaults, package)

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        found: list[str] = []
        for entry in (self._folder / config_path).glob("*"):
            name = entry.relative_to(self._folder).as_posix()
            self._list_add_result(found, name, entry.name, results_filter)
        return sorted(set(found))


class PipelineSource(_Source):
    """The config group `pipeline`."""

    @staticmethod
    def scheme() -> str:
        return "trtflow-pipelines"

    def is_group(self, config_path: str) -> bool:
        return config_path in ("", "pipeline")

    def is_config(self, config_path: str) -> bool:
        return config_path.startswith("pipeline/")

    def load_config(self, config_path: str) -> ConfigResult:
        name = unquote(config_path.removeprefix("pipeline/"))
        bases: list[Path] = []
        if name.startswith(_BASE):
            file = Path(name.removeprefix(_BASE))
        else:
            *bases, file = pipelines.chain(name, self._files.folders)
        tree = read_yaml(file)
        tree.pop("extends", None)
        defaults = [_BASE + pipeline_option(str(base)) for base in bases]
        defaults += layers.take_defaults(tree, file)
        tree = layers.normalized(tree)
        tree = layers.with_every_setting(tree) if self._files.with_defaults else tree
        return self._result(tree, defaults, "_global_")

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        if config_path == "pipeline" and results_filter != ObjectType.GROUP:
            return sorted(pipelines.known(self._files.folders, installed=True))
        return ["pipeline"] if not config_path and results_filter != ObjectType.CONFIG else []
