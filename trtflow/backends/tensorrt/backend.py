"""Parsing and building in a process of their own, because the native code can abort."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from trtflow.artifacts import Context, Plan, Profiles, Settings, Tensor
from trtflow.backends import gpu
from trtflow.backends.options import BuildOptions, Refusal, Unsupported
from trtflow.backends.tensorrt import library
from trtflow.flow import files
from trtflow.flow.digest import digest
from trtflow.flow.errors import TrtflowError
from trtflow.flow.worker import Crashed, Worker, forget_after_fork
from trtflow.graph.facts import facts_of


class TensorRT:
    def __init__(self, settings: Settings) -> None:
        self.library = library.find(settings.tensorrt.library, to_build=True)
        self._device, self._loose = settings.device, settings.kernel_cache
        self._plugins = tuple(path.absolute() for path in settings.tensorrt.plugins)
        self.never: Mapping[str, str] = library.refused_by_builder(self.library)

    def lacking(self, precision: str) -> dict[str, str]:
        return library.lacking(self.library, precision)

    def refusals(self, path: Path, profiles: Profiles, context: Context) -> list[Refusal]:
        try:
            if library.needs_gpu(self.library, BuildOptions()):  # such a build takes minutes
                self.parse(path, context)
            else:
                self.build(
                    path,
                    Profiles(profiles.items[:1]),
                    BuildOptions(),
                    context.cache.new_folder(),
                    context,
                )
        except Unsupported as error:
            return error.refusals
        return []

    def start_builder(self) -> None:
        """Have a worker ready, if this build can take a shared one."""
        if not (spare or self._plugins or library.needs_gpu(self.library, BuildOptions())):
            worker = _without_gpu()
            worker.send(f"{__package__}.builder.load", self.library.name)
            spare.append(worker)

    def parse(self, path: Path, context: Context) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
        device = self._gpu(BuildOptions())
        facts = facts_of(path, context)
        parsed = self._call("parser.describe", context, None, device, path, facts)
        return parsed[0], parsed[1]

    def variations(self) -> list[dict[str, Any]]:
        return library.variations(self.library)

    def target(self, options: BuildOptions) -> object:
        library.check_options(self.library, options)
        return self._gpu(options)

    def fingerprint(self) -> object:
        return self.library, library.fingerprint(), self._plugins

    def build(
        self, path: Path, profiles: Profiles, options: BuildOptions, folder: Path, context: Context
    ) -> Plan:
        if self.library.name == "standard" and self._loose and not options.timing_cache:
            shared = digest((self.library, self._gpu(options)))[:16]
            options = replace(options, timing_cache=self._loose / f"{shared}.timings")
        arguments = (self._gpu(options), path, profiles, options, folder / "model.engine")
        with gpu.working(arguments[0]):
            plan: Plan = self._call("builder.build", context, options.timeout, *arguments)
        return plan

    def _gpu(self, options: BuildOptions) -> gpu.Gpu | None:
        if library.needs_gpu(self.library, options):
            return gpu.require(self._device, f"this build with {self.library}")
        return None

    def _call(self, name: str, context: Context, timeout: float | None, *arguments: Any) -> Any:
        role = name.partition(".")[0]
        log = context.folder / f"{role}.log"
        # One that holds a GPU or plugins is not left for a later run, which may want others.
        with _worker(shared=not (arguments[0] or self._plugins)) as worker:
            try:
                answer = worker.call(
                    f"{__package__}.{name}",
                    self.library.name,
                    self._plugins,
                    *arguments,
                    progress=context.progress,
                    timeout=timeout,
                )
            except TrtflowError as error:
                files.write_text(log, worker.output())
                who = f"TensorRT's {role} " if isinstance(error, Crashed) else ""
                raise type(error)(f"{who}{error}\n  Its log: {log}") from None
            if role == "builder":
                files.write_text(log, worker.output())
        if isinstance(answer, list):
            raise Unsupported(self.library, answer)
        return answer


spare: list[Worker] = []
"""Starting a worker takes longer than building a small model, so a small one is kept."""
_MOST_SPARE_BYTES = 7e8
forget_after_fork(spare.clear)


def _without_gpu() -> Worker:
    """RTX's builder needs none, but opens one that it sees: a second, and half a gigabyte."""
    return Worker(CUDA_VISIBLE_DEVICES="")


@contextmanager
def _worker(*, shared: bool) -> Iterator[Worker]:
    worker = None
    with suppress(IndexError):
        worker = spare.pop() if shared else None
    if not (worker and worker.alive):
        worker = _without_gpu() if shared else Worker()
    worker.clear_output()
    try:
        yield worker
    except BaseException:
        worker.stop()
        raise
    if shared and not spare and worker.memory() < _MOST_SPARE_BYTES:
        spare.append(worker)
    else:
        worker.stop()
