"""A transformers, sentence-transformers or timm model's files, from the hub or from a folder.

The libraries are shown a folder of links to the allowed files alone, so they can't reach a pickle
or a script that the user has not asked for.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatch
from pathlib import Path

from trtflow.artifacts import Context
from trtflow.config.settings import PyTorch
from trtflow.flow.digest import digest
from trtflow.graph.weights import refuse_lfs_pointer
from trtflow.sources import hub
from trtflow.system.errors import TrtflowError

_SETTINGS = ("*.json", "*.txt", "*.model", "*.spm", "*.codes")
ADAPTER = "adapter_config.json"
_SAFE, _PICKLED = "*.safetensors", "*pytorch_model*.bin"
# Of the subfolders, only sentence-transformers' numbered ones belong to the model.
_OTHER_FOLDERS = "[!0-9]*/*"


@dataclass(frozen=True)
class Repository:
    uri: str = field(compare=False)
    folder: Path = field(compare=False)
    sha256: str


def without_weights(uri: str, options: PyTorch, context: Context) -> Repository:
    patterns = [*_SETTINGS, *(["*.py"] if options.trust_remote_code else [])]
    return context.once(("repository", uri, *patterns), lambda: _open(uri, patterns, context))


def with_weights(uri: str, options: PyTorch, context: Context) -> Repository:
    patterns = [*_SETTINGS, _SAFE, *(["*.py"] if options.trust_remote_code else [])]
    found = _open(uri, [*patterns, *([_PICKLED] if options.allow_pickle else [])], context)
    if (found.folder / ADAPTER).exists():  # transformers applies it only if peft is installed
        raise TrtflowError(
            f"{uri} holds an adapter. Save the whole model to a new folder, with peft's"
            " merge_and_unload() and then save_pretrained()."
        )
    if not (found.folder / "config.json").exists():
        raise TrtflowError(
            f"{uri} has no config.json, so it is no transformers, sentence-transformers or timm model."
        )
    if not (any(found.folder.glob(_SAFE)) or any(found.folder.glob(_PICKLED))):
        from trtflow.samples.files.processors import ALLOW_PICKLE

        raise TrtflowError(
            f"{uri} has no weights in a .safetensors file.\n"
            f"  For an ONNX file in it:  model={uri.rstrip('/')}/FILE.onnx\n"
            f"  {ALLOW_PICKLE}"
        )
    return found


def _open(uri: str, patterns: Sequence[str], context: Context) -> Repository:
    if uri.startswith("hf://"):
        home, uri = hub.fetch_folder(uri, patterns, [_OTHER_FOLDERS])
    else:
        home = Path(uri).expanduser().absolute()
        if not home.is_dir():
            raise TrtflowError(f"there is no folder at {home}. For the hub:  hf://OWNER/REPO")
        uri = str(home)
    allowed = {
        path.relative_to(home).as_posix(): path
        for path in sorted([*home.glob("[!.]*"), *home.glob("[0-9]*/[!.]*")])
        if path.is_file() and any(fnmatch(path.name, pattern) for pattern in patterns)
    }
    context.watch(allowed.values())
    folder = context.cache.new_folder()
    for name, path in allowed.items():
        refuse_lfs_pointer(path)
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).symlink_to(path)
    return Repository(uri, folder, digest(allowed))
