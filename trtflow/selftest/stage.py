"""The selftest stage."""

import time
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, Field

from trtflow import backends
from trtflow.artifacts import Context, Description, Settings
from trtflow.backends import Backend
from trtflow.config.precisions import precision_named
from trtflow.entry.environment import environment
from trtflow.selftest.checks import CHECKS, Check
from trtflow.system import gpu
from trtflow.system.errors import Rejected, TrtflowError, listed, unknown
from trtflow.system.worker import Worker


def _known(name: str) -> str:
    if name not in CHECKS:
        raise ValueError(unknown("check", name, CHECKS))
    return name


def selftest(
    settings: Settings,
    context: Context,
    *,
    checks: Annotated[
        tuple[Annotated[str, AfterValidator(_known)], ...], "The checks to run; by default all."
    ] = (),
    timeout: Annotated[float, Field(gt=0), "Seconds after which a check has failed."] = 300,
) -> Description:
    """Build, verify and time small models, each in a way that a GPU or a library may get wrong."""
    facts = {k: v for k, v in environment(settings.device).items() if not k.startswith("git_")}
    backend = backends.create(settings.backend, settings.machine)
    try:
        facts["library"] = str(backend.library)
        if settings.require_gpu:
            gpu.require(settings.device, "require_gpu=true")
        if not backend.can_run:
            facts["gpu"] = "none was found, so engines are only built"
    except TrtflowError as error:
        raise Rejected(str(error), Description(facts)) from None
    overrides = [f"backend={settings.backend}", f"device={settings.device}"]
    if library := settings.tensorrt.library:
        overrides.append(f"tensorrt.library={library}")
    failed, worker = [], Worker()
    try:
        for name in dict.fromkeys(checks or CHECKS):
            if obstacle := _obstacle(CHECKS[name], backend):
                facts[f"check {name}"] = f"left out: {obstacle}"
                continue
            context.progress(name)
            arguments, started = (name, context.folder / name, overrides), time.monotonic()
            try:
                outcome = worker.call(
                    f"{__package__}.running.run_check", *arguments, timeout=timeout
                )
            except TrtflowError as error:
                outcome = f"FAILED: {_in_short(error, context.folder)}"
                worker.stop()  # after a fault, CUDA may refuse all further work
                worker = Worker()
            if outcome.startswith(("FAILED", "unverified")):
                failed.append(name)
            facts[f"check {name}"] = f"{outcome} ({time.monotonic() - started:.1f} s)"
    finally:
        worker.stop()
    if failed:
        message = f"these checks failed: {listed(failed)}. Their logs are in {context.folder}"
        raise Rejected(message, Description(facts))
    return Description(facts)


def _obstacle(check: Check, backend: Backend) -> str | None:
    if check.library not in (None, backend.library.name):
        return f"it is not for {backend.library}"
    if check.precision not in backend.precisions:
        return f"backend={backend.name} has no {check.precision}"
    least, device = precision_named(check.precision).least_capability, backend.device
    if device and int(device.capability.removeprefix("sm")) < least:
        return f"{check.precision} needs sm{least}"
    return None


def _in_short(error: TrtflowError, folder: Path) -> str:
    """Without this machine's paths, since the table is for others to read."""
    lines = str(error).replace(f"{folder}/", "").splitlines()
    return " ".join(line.strip() for line in lines[:2])[:300]
