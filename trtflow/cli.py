"""`python -m trtflow`."""

import signal
import sys

import trtflow
from trtflow.flow.errors import TrtflowError


def main() -> None:
    words = sys.argv[1:]
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # a scheduler's stop is a Ctrl-C
    try:
        _dispatch(words)
    except KeyboardInterrupt:
        sys.exit(130)
    except (TrtflowError, OSError) as error:
        from trtflow.entry.job import explain

        sys.exit(explain(error))


def _dispatch(words: list[str]) -> None:
    if {"-h", "--help"} & {*words}:
        from trtflow.entry.reference import help_text

        print(help_text(words))
        return
    from trtflow.entry.arguments import prepare
    from trtflow.mlflow_worker import mlflow_worker

    mlflow_worker.start_early(words)
    arguments = prepare(words)
    if "version" in arguments.flags:
        print(f"trtflow {trtflow.__version__}")
    elif "cfg" in arguments.flags:
        from trtflow.entry.compose import compose
        from trtflow.entry.job import Job
        from trtflow.entry.pipelines import to_yaml

        print(to_yaml(Job.of(compose(arguments.overrides), arguments.overrides).config), end="")
    elif "multirun" in arguments.flags or any(o.startswith("resume=") for o in arguments.overrides):
        if not trtflow.sweep(words).ok:
            sys.exit(1)
    else:
        trtflow.run(words)
