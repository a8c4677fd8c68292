"""Files of the Hugging Face Hub. Its library loads on first use."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from trtflow.system.errors import TrtflowError, describe

_HUB = re.compile(r"hf://([^/@]+/[^/@]+)(?:@(refs/\w+/\w+|[^/]+))?(?:/(.*))?")


def _parts(uri: str) -> tuple[str, str | None, str | None]:
    match = _HUB.fullmatch(uri)
    if not match:
        raise TrtflowError(
            f'cannot read "{uri}". Write it as hf://OWNER/REPO[@REVISION], and for an ONNX file'
            " add /FILE"
        )
    return match[1], match[2], match[3]


def is_repository(uri: str) -> bool:
    return uri.startswith("hf://") and not _parts(uri)[2]


def repository_of(uri: str) -> str:
    repo, revision, _ = _parts(uri)
    return f"hf://{repo}@{revision}" if revision else f"hf://{repo}"


@contextmanager
def _fetching(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        reason = " ".join(describe(error).split())[:300]
        raise TrtflowError(f"cannot fetch {what} from the hub: {reason}") from None


def fetch(uri: str, sibling: str | None = None) -> tuple[Path, str]:
    """A file of the hub, or the one of that name beside it, and its URI at the exact commit."""
    from huggingface_hub import hf_hub_download

    repo, revision, name = _parts(uri)
    assert name
    name = (Path(name).parent / sibling).as_posix() if sibling else name
    with _fetching(f'"{name}" of {repo}'):
        path = Path(hf_hub_download(repo, name, revision=revision))
    commit = path.parents[len(Path(name).parts) - 1].name
    return path, f"hf://{repo}@{commit}/{name}"


def fetch_folder(uri: str, patterns: Sequence[str], unwanted: Sequence[str]) -> tuple[Path, str]:
    """A folder with the repository's files that match, and its URI at the exact commit."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import tqdm

    class Bar(tqdm):
        """Only in a terminal, and gone when it is done."""

        def __init__(self, *args: object, **options: object) -> None:
            super().__init__(*args, **options | {"leave": False, "disable": None})

    repo, revision, _ = _parts(uri)
    with _fetching(repo):
        folder = snapshot_download(
            repo,
            revision=revision,
            allow_patterns=list(patterns),
            ignore_patterns=list(unwanted),
            tqdm_class=Bar,
        )
    return Path(folder), f"hf://{repo}@{Path(folder).name}"
