"""Pasting what a refusal prints, to see that it leads further."""

import re
import shlex
import tempfile

import trtflow
from trtflow.flow.hooks import Hook

_OVERRIDE = re.compile(r"[+~]?[a-z_][\w.]*=.+")
# The user must fill these in, or they start another job, or they are not meant as the cure.
_NOT_TO_PASTE = re.compile(
    r"FILE|PATH|NAME|OWNER|module\.function|samples\.npz|pipeline=|tensorrt\.library"
    r"|To rule out|Run it with|If you trust it"
)


def printed_overrides(message):
    """The first that can be pasted. They stand between pairs of spaces, or at a line's end."""
    for line in message.splitlines():
        for part in line.strip().split("  ")[1:] if not _NOT_TO_PASTE.search(line) else ():
            if part.count("'") % 2 == 0 and all(
                map(_OVERRIDE.fullmatch, words := shlex.split(part))
            ):
                return words
    return []


class _Passed(BaseException):
    pass


class _StopAfter(Hook):
    def __init__(self, stage):
        self.stage = stage

    def stage_finished(self, record):
        if self.stage in (None, record.name) and record.status != "failed":
            raise _Passed


def require_progress(words, error):
    """With the advice added, the stage that refused passes, or refuses for another reason."""
    if not (pasted := printed_overrides(str(error))):
        return
    stage = error.result.error.stage if hasattr(error, "result") else None
    with tempfile.TemporaryDirectory() as folder:
        try:
            again = [*words, *pasted, f"output_dir={folder}"]
            trtflow.run(again, quiet=True, hooks=[_StopAfter(stage)])
        except _Passed:
            pass
        except trtflow.TrtflowError as then:
            assert printed_overrides(str(then)) != pasted, f"{pasted} did not help: {then}"
            if stage:
                stages = [each.name for each in error.result.stages]
                assert hasattr(then, "result"), f"{pasted} is refused: {then}"
                assert stages.index(then.result.error.stage) >= stages.index(stage), then
                assert str(then).splitlines()[:2] != str(error).splitlines()[:2], then
