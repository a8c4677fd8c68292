"""`python -m trtflow`."""

import gc
import signal
import sys
from contextlib import suppress
from pathlib import Path

import trtflow
from trtflow.system import hashing
from trtflow.system.errors import TrtflowError
from trtflow.system.worker import cores, set_up_own_process


def main() -> None:
    words = sys.argv[1:]
    set_up_own_process()
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # a scheduler's stop is a Ctrl-C
    try:
        dispatch(words)
    except KeyboardInterrupt:
        sys.exit(130)
    except (TrtflowError, OSError) as error:
        from trtflow.entry.job import explain

        sys.exit(explain(error))
    finally:
        gc.freeze()  # or Python spends a tenth of a second on garbage as it exits


def dispatch(words: list[str]) -> None:
    if {"-h", "--help"} & {*words}:
        from trtflow.entry.reference import help_text

        print(help_text(words))
        return
    from trtflow.entry.arguments import prepare
    from trtflow.sources.mlflow_worker import mlflow_worker

    is_sweep = bool({"-m", "--multirun"} & {*words})
    models = [word.removeprefix("model=") for word in words if word.startswith("model=")]
    mlflow_worker.start_early(words, is_sweep=is_sweep)
    _start_hashing(models)
    if models and "pipeline=inspect" in words and not is_sweep:
        _start_inspecting()
    arguments = prepare(words)
    if "--version" in arguments.flags:
        print(f"trtflow {trtflow.__version__}")
    elif arguments.flags.keys() - {"--multirun"}:
        from trtflow.entry.hydra_flags import show

        show(arguments)
    elif arguments.flags or any(word.startswith("resume=") for word in arguments.overrides):
        _sweep(words)
    else:
        from trtflow.entry.api import IsSweep

        try:
            trtflow.run(words)
        except IsSweep:
            _sweep(words)


def _start_hashing(models: list[str]) -> None:
    """Every cache key starts from the model's hash, which is then ready when the imports are."""
    for model in models:
        for weights in ("", ".data", "_data"):  # as exporters name them
            hashing.start(Path(model + weights))


def _start_inspecting() -> None:
    """Importing is most of its time, so ONNX and TensorRT are each imported by a worker."""
    if cores() < 4:  # they would only slow the command, which needs neither if it is cached
        return
    from trtflow.graph import reader

    reader.start()
    from trtflow import backends
    from trtflow.config.settings import Settings

    defaults = Settings()
    with suppress(TrtflowError):  # the stage says what is wrong
        backends.create(defaults.backend, defaults.machine).start()


def _sweep(words: list[str]) -> None:
    if not trtflow.sweep(words).ok:
        sys.exit(1)
