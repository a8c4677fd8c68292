"""Parsing and building in a process of their own, because the native code can abort."""

import functools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from trtflow.artifacts import Context, Library, Manifest, Plan, Profiles, Tensor
from trtflow.backends.base import Backend
from trtflow.backends.options import BuildOptions, CannotBuild, NoPlan, Refusal, Unsupported
from trtflow.backends.tensorrt import dla, library, packages
from trtflow.config.precisions import FP16, PRECISIONS, precision_named
from trtflow.flow.digest import digest
from trtflow.graph import reader
from trtflow.graph.cached import facts_of
from trtflow.graph.importing import import_onnx_ir
from trtflow.system import files, gpu
from trtflow.system.errors import TrtflowError
from trtflow.system.forking import forget_after_fork
from trtflow.system.worker import Crashed, Worker


class TensorRT(Backend):
    name = "tensorrt"
    file_name = "model.engine"
    loader = "trtflow.runtime.tensorrt.load"
    uses_gpu = True
    precisions = tuple(PRECISIONS)
    precisions_to_tune = tuple(dict.fromkeys([FP16, *PRECISIONS]))
    around = FP16
    can_partition = True

    @functools.cached_property
    def library(self) -> Library:
        return library.find(self.machine.tensorrt.library, to_build=True)

    @property
    def _plugins(self) -> tuple[Path, ...]:
        return tuple(path.absolute() for path in self.machine.tensorrt.plugins)

    @classmethod
    def requirements(cls, built: Library) -> list[str]:
        pinned = packages.requirement(built.name, built.version)
        return [packages.bindings_requirement(built.name), "nvidia-ml-py", pinned]

    @classmethod
    def compiles_at_load(cls, built: Library) -> bool:
        return built.name == "rtx"

    @classmethod
    def can_hang_on_loops(cls, built: Library) -> bool:
        return built.name == "rtx"

    @classmethod
    def triton_backend(cls, manifest: Manifest) -> str | None:
        # In the plan, an input that is also an output has another name.
        is_renamed = {t.name for t in manifest.inputs} & {t.name for t in manifest.outputs}
        return "tensorrt" if manifest.library.name == "standard" and not is_renamed else None

    @property
    def can_drop_tf32(self) -> bool:
        return self.library.name == "standard"

    @property
    def never(self) -> Mapping[str, str]:
        return library.refused_by_builder(self.library)

    def lacking(self, precision: str) -> dict[str, str]:
        return library.lacking(self.library, precision)

    @property
    def fuses_pairs(self) -> bool:
        return self.library.name == "standard"

    @property
    def builds_quickly(self) -> bool:
        return self.library.name == "rtx"  # it leaves the kernels for the load

    def advice_on_plugins(self, operators: Sequence[str]) -> str:
        if self.library.name == "rtx" and any(map(library.is_shipped_plugin, operators)):
            return (
                "That is a plugin of standard TensorRT, which TensorRT-RTX does not have.\n"
                f"  {packages.install_hint('standard')}\n"
                "  Then build with it, on a GPU:  tensorrt.library=standard"
            )
        return (
            f"{super().advice_on_plugins(operators)}\n"
            "  If a plugin of yours has it, give its library:  'tensorrt.plugins=[FILE]'"
        )

    def refusals(self, path: Path, profiles: Profiles, context: Context) -> list[Refusal]:
        """A node may parse and have no kernel. At level 0, the builder takes the first that it finds."""
        folder, options = context.cache.new_folder(), BuildOptions()
        if not self.builds_quickly:
            options = BuildOptions(optimization_level=0, timing_cache=folder / "timings")
        try:
            self.build(path, Profiles(profiles.items[:1]), options, folder, context)
        except CannotBuild as error:
            return list(error.refusals)
        return []

    def start(self) -> None:
        """Have a worker ready, if this build can take a shared one."""
        if not (spare or self._plugins or library.needs_gpu(self.library, BuildOptions())):
            worker = _without_gpu()
            worker.send(f"{__package__}.builder.load", self.library.name)
            spare.append(worker)

    def parse(self, path: Path, context: Context) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
        device = self._gpu(BuildOptions())
        facts = facts_of(path, context)
        light = reader.as_external(path) if facts.is_mostly_inline_floats else None
        parsed = self._call("parser.describe", context, None, device, path, light, facts)
        if self.library.name == "rtx" and "Conv" in facts.operators:  # for mending a race
            for worker in spare:
                worker.send(f"{import_onnx_ir.__module__}.import_onnx_ir")
        return parsed[0], parsed[1]

    @property
    def slow_precisions(self) -> tuple[str, ...]:
        return library.slow_precisions(self.library, self.device.capability) if self.device else ()

    def rewrites(self, precision: str) -> tuple[str, ...]:
        return library.rewrites(self.library, precision)

    def variations(self) -> list[dict[str, Any]]:
        return library.variations(self.library)

    def check(self, options: BuildOptions, precision: str, context: Context) -> object:
        library.check_options(self.library, options)
        if options.dla_core is not None:
            dla.require_precision(self.library, precision)
        self._require_hardware(options, precision)
        if options.tf32 is False and not self.can_drop_tf32:
            context.warn(
                "build.tf32=false is set, but on an H100 TensorRT-RTX 1.6 rounds to TF32 regardless."
            )
        return self._gpu(options)

    def _require_hardware(self, options: BuildOptions, precision: str) -> None:
        """An engine for any GPU must still run on this one, which validates it."""
        if not (least := precision_named(precision).least_capability):
            return
        targets = [each for each in options.target_gpus if each != "current"]
        if options.hardware_compatibility == "ampere_plus":
            targets.append("sm80")
        if self.device and ("current" in options.target_gpus or not options.target_gpus):
            targets.append(self.device.capability)
        for target in targets:
            if (found := re.fullmatch(r"sm(\d+)", target)) and int(found[1]) < least:
                raise TrtflowError(
                    f"{precision} needs a GPU of sm{least} or later, and this engine is for {target}."
                    " Ask for:  precision=fp16"
                )

    def remarks(self, plan: Plan) -> list[str]:
        on_dla, on_gpu = (plan.settings.get(key) for key in ("dla_layers", "gpu_layers"))
        if isinstance(on_dla, list) and isinstance(on_gpu, list):
            return [dla.summary(on_dla, on_gpu)]
        return []

    def fingerprint(self) -> object:
        return library.fingerprint(), self._plugins

    def build(
        self, path: Path, profiles: Profiles, options: BuildOptions, folder: Path, context: Context
    ) -> Plan:
        if options.dla_core is not None:
            dla.require_one_shape(profiles)
        folder_to_share = self.machine.kernel_cache
        if self.library.name == "standard" and folder_to_share and not options.timing_cache:
            name = digest((self.library, self._gpu(options)))[:16]
            options = replace(options, timing_cache=folder_to_share / f"{name}.timings")
        arguments = (self._gpu(options), path, profiles, options, folder / self.file_name)
        with gpu.working(arguments[0]):
            plan: Plan = self._call("builder.build", context, options.timeout, *arguments)
        return plan

    def _gpu(self, options: BuildOptions) -> gpu.Gpu | None:
        if library.needs_gpu(self.library, options):
            return gpu.require(self.machine.device, f"this build with {self.library}")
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
                    # A builder with a GPU may be timing kernels.
                    meanwhile=None if arguments[0] else context.spare_work,
                )
            except TrtflowError as error:
                files.write_text(log, worker.output())
                who = f"TensorRT's {role} " if isinstance(error, Crashed) else ""
                raise type(error)(f"{who}{error}\n  Its log: {log}") from None
            if role == "builder":
                files.write_text(log, worker.output())
        if isinstance(answer, list):
            raise Unsupported(self.library, answer)
        if isinstance(answer, NoPlan):
            raise CannotBuild(
                f"{self.library} could not build the engine: {answer.reason}\n  Its log: {log}"
            )
        return answer


spare: list[Worker] = []
"""Starting a worker takes longer than building a small model, so a small one is kept."""
_MOST_SPARE_BYTES = 7e8
_MALLOC = "glibc.malloc.hugetlb=1:glibc.malloc.tcache_count=60000"
"""RTX's builder copies the weights several times, and makes many small objects."""
forget_after_fork(spare.clear)


def _without_gpu() -> Worker:
    """RTX's builder needs none, but opens one that it sees: a second, and half a gigabyte."""
    tunables = ":".join(filter(None, [_MALLOC, os.environ.get("GLIBC_TUNABLES")]))
    return Worker(CUDA_VISIBLE_DEVICES="", GLIBC_TUNABLES=tunables)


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
