"""Finding the YAML of pipelines."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from trtflow.entry.yaml_files import nested, read_yaml
from trtflow.system.errors import TrtflowError, unknown

ENTRY_POINTS = "trtflow.pipelines"


def shipped(name: str) -> Path:
    """conf/ or pipelines/: inside the package in a wheel, beside it in a checkout."""
    package = Path(__file__).parents[1]
    return package / "_shipped" / name if (package / "_shipped").exists() else package.parent / name


def known(config_folders: Iterable[Path] = (), *, installed: bool = False) -> dict[str, Path]:
    """By name: the working folder's beat the built-in ones, and those the installed packages'."""
    folders = [shipped("pipelines"), Path("pipelines")]
    folders += reversed([folder / "pipeline" for folder in config_folders])
    if installed:
        from importlib import metadata, resources

        packages = metadata.entry_points(group=ENTRY_POINTS)
        folders[:0] = [Path(str(resources.files(package.module))) for package in packages]
    return {file.stem: file for folder in folders for file in sorted(folder.glob("*.y*ml"))}


def stage_targets(config_folders: Iterable[Path]) -> dict[str, str]:
    """The function of each stage name that any pipeline has."""
    targets: dict[str, str] = {}
    for file in known(config_folders).values():
        with suppress(TrtflowError, AttributeError):  # a file there need not be a pipeline
            stages = nested(read_yaml(file)).get("stages", {})
            targets |= {name: s["_target_"] for name, s in stages.items() if s and "_target_" in s}
    return targets


def chain(name: str, config_folders: Iterable[Path] = ()) -> list[Path]:
    """The files of the pipelines that this one extends, then its own."""
    files: list[Path] = []
    base: object = name
    while base:
        files.insert(0, _find(str(base), config_folders, files))
        base = read_yaml(files[0]).get("extends")
    return files


def _find(name: str, config_folders: Iterable[Path], extending: list[Path]) -> Path:
    path: Path | None = Path(name).expanduser()
    if not name.endswith((".yaml", ".yml")):
        path = known(config_folders).get(name) or known(installed=True).get(name)
        if path and path.resolve() in extending:  # a user's `default` that extends the built-in one
            path = shipped("pipelines") / f"{name}.yaml"
    if path is None:
        raise TrtflowError(unknown("pipeline", name, known(config_folders, installed=True)))
    if path.resolve() in extending:
        raise TrtflowError(f"{path} extends itself.")
    return path.resolve()
