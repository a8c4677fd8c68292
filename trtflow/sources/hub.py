"""Files of the Hugging Face Hub. Its library loads on first use."""

import re
from pathlib import Path

from trtflow.system.errors import TrtflowError, describe

_HUB = re.compile(r"hf://([^/@]+/[^/@]+)(?:@(refs/\w+/\w+|[^/]+))?/(.+)")


def fetch(uri: str, sibling: str | None = None) -> tuple[Path, str]:
    """A file of the hub, or the one of that name beside it, and its URI at the exact commit."""
    from huggingface_hub import hf_hub_download

    match = _HUB.fullmatch(uri)
    if not match:
        raise TrtflowError(f'cannot read "{uri}". Write it as hf://OWNER/REPO[@REVISION]/FILE')
    repo, revision, name = match.groups()
    name = (Path(name).parent / sibling).as_posix() if sibling else name
    try:
        path = Path(hf_hub_download(repo, name, revision=revision))
    except Exception as error:
        reason = " ".join(describe(error).split())[:300]
        raise TrtflowError(f'cannot fetch "{name}" of {repo} from the hub: {reason}') from None
    commit = path.parents[len(Path(name).parts) - 1].name
    return path, f"hf://{repo}@{commit}/{name}"
