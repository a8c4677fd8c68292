"""TensorRT's builder. Runs in a worker."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from trtflow.artifacts import Plan, Profile, Profiles, Range
from trtflow.backends.options import BuildOptions, NoPlan, Refusal
from trtflow.backends.tensorrt import dla, timing_cache
from trtflow.backends.tensorrt.library import Api, tidy
from trtflow.backends.tensorrt.parser import Parsed, all_refusals, start
from trtflow.backends.tensorrt.races import can_race, racing_kernels
from trtflow.graph.importing import import_onnx_ir
from trtflow.system import hashing, worker
from trtflow.system.errors import OutOfResources, TrtflowError, lacks_memory
from trtflow.system.gpu import Gpu

_MOST_REBUILDS = 8  # unfusing changes the order of the kernels, which can show new races
_MOST_THREADS = 16  # as many as were measured to gain
_FLAGS = {
    "tf32": "TF32",
    "sparsity": "SPARSE_WEIGHTS",
    "refit": "REFIT",
    "version_compatible": "VERSION_COMPATIBLE",
}
_ATTRIBUTES = {
    "max_aux_streams": "max_aux_streams",
    "optimization_level": "builder_optimization_level",
}


class _Built(NamedTuple):
    plan: Plan
    content: memoryview


def load(name: str) -> None:
    """Import the library ahead of a call."""
    start(name, (), None)


def build(
    name: str,
    plugins: Sequence[Path],
    gpu: Gpu | None,
    path: Path,
    profiles: Profiles,
    options: BuildOptions,
    target: Path,
) -> Plan | NoPlan | list[Refusal]:
    """A plan whose kernels would race is built again, with the nodes that cause it unfused."""
    api = start(name, plugins, gpu)
    built, model = _build(api, plugins, gpu, path, None, profiles, options, target), None
    for _ in range(_MOST_REBUILDS):
        if not (api.is_rtx and isinstance(built, _Built) and _may_race(built.plan)):
            break
        if not (kernels := racing_kernels(built.content)):
            break
        import_onnx_ir()
        import onnx_ir

        from trtflow.graph import io, unfusing

        worker.report("unfusing kernels that would race")
        is_first, model = model is None, model or io.read(path)
        # Reading the model makes its nodes' names unique, so the next plan may be clearer.
        if not (unfusing.unfuse(model, kernels) or is_first):
            break
        content = onnx_ir.to_proto(model).SerializeToString()
        del built  # or two plans would be in memory
        built = _build(api, plugins, gpu, path, content, profiles, options, target)
    if not isinstance(built, _Built):
        return built
    hashing.write(target, built.content)
    return built.plan


def _may_race(plan: Plan) -> bool:
    return any(each == "any" or can_race(each) for each in plan.target_gpus)


def _build(
    api: Api,
    plugins: Sequence[Path],
    gpu: Gpu | None,
    path: Path,
    content: bytes | None,
    profiles: Profiles,
    options: BuildOptions,
    target: Path,
) -> _Built | NoPlan | list[Refusal]:
    parsed = Parsed(api, path, content, for_dla=options.dla_core is not None)
    if not parsed.ok:
        return all_refusals(api, path, parsed)
    if api.is_rtx:
        parsed.builder.max_threads = min(worker.cores(), _MOST_THREADS)
    config = parsed.builder.create_builder_config()
    settings = _configure(api, config, options)
    packed = []
    if options.version_compatible:
        packed = api.pack_plugins(parsed.builder, parsed.parser, config)
    settings["plugins"] = [each.name for each in plugins if each not in packed]
    targets = api.set_targets(config, options)
    if options.dla_core is not None:
        api.use_dla(parsed.builder, config, options)
        settings["dla_core"] = config.DLA_core
    if not all(profile.is_one_shape for profile in profiles):
        api.let_memory_shrink(config)
    timings = timing_cache.attach(config, options.timing_cache) if options.timing_cache else None
    applied = Profiles(tuple(_add_profile(parsed, config, profile) for profile in profiles))
    config.progress_monitor = monitor = _monitor(api)

    # At min and max, TensorRT only warns of shapes that the engine will then refuse.
    broken: list[str] = []
    said: list[str] = []
    log = api.listener

    def listen(severity: str, message: str) -> None:
        if log:
            log(severity, message)
        if severity == "INFO":
            said.append(message)
        if ("not self-consistent" in message and not options.lenient) or "violate shape" in message:
            broken.append(tidy(message))
            monitor.go_on = False

    api.listener = listen
    plan = parsed.builder.build_serialized_network(parsed.network, config)
    api.listener = log
    if broken:
        raise TrtflowError(f"the graph can't take the sizes of a profile: {broken[0]}")
    if plan is None:
        reason = api.errors()
        if lacks_memory(reason) and options.workspace is None:
            raise OutOfResources(f"{api.library} ran out of memory in the build: {reason}")
        return _blamed(path, reason) or NoPlan(reason)
    if options.dla_core is not None:
        settings |= dla.placement(said)
    if options.timing_cache:
        timing_cache.merge(config, timings, options.timing_cache)
    gpus = tuple(gpu.capability if each == "current" and gpu else each for each in targets)
    return _Built(Plan(target, api.library, gpus, applied, settings), memoryview(plan))


def _configure(api: Api, config: Any, options: BuildOptions) -> dict[str, object]:
    """Apply the options, and return every one as TensorRT then has it."""
    trt, given = api.trt, options.given()
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED  # keeps the ONNX nodes' names
    actual: dict[str, object] = {}
    for name, flag_name in _FLAGS.items():
        flag = getattr(trt.BuilderFlag, flag_name)
        if name in given:
            (config.set_flag if given[name] else config.clear_flag)(flag)
        actual[name] = config.get_flag(flag)
    for name, attribute in _ATTRIBUTES.items():
        if name in given:
            setattr(config, attribute, given[name])
        actual[name] = getattr(config, attribute)
    if options.workspace is not None:
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, options.workspace)
        actual["workspace"] = config.get_memory_pool_limit(trt.MemoryPoolType.WORKSPACE)
    for name in given.keys() & actual.keys():
        if actual[name] != given[name]:
            raise TrtflowError(f"{api.library} can't honour build.{name}={given[name]}.")
    return actual


def _add_profile(parsed: Parsed, config: Any, profile: Profile) -> Profile:
    """Set a profile, and return what TensorRT says that it holds."""
    native = parsed.builder.create_optimization_profile()
    native.extra_memory_target = profile.extra_memory_target
    ranges = []
    for name, tensor in parsed.inputs().items():
        asked = profile[name]
        if tensor.is_shape_tensor:
            native.set_shape_input(tensor.name, asked.min, asked.opt, asked.max)
            held = native.get_shape_input(tensor.name)
        else:
            native.set_shape(tensor.name, asked.min, asked.opt, asked.max)
            held = native.get_shape(tensor.name)
        low, opt, high = (tuple(shape) for shape in held) if asked.opt else ((), (), ())
        ranges.append(Range(name, low, opt, high, tensor.is_shape_tensor))
        if ranges[-1] != asked:
            raise TrtflowError(f'TensorRT holds {ranges[-1]} for "{asked.name}", not {asked}.')
    if config.add_optimization_profile(native) < 0:
        raise TrtflowError(f"TensorRT refuses the profile {profile}.")
    return Profile(tuple(ranges), round(native.extra_memory_target, 6))


def _monitor(api: Api) -> Any:
    class Monitor(api.trt.IProgressMonitor):  # type: ignore[name-defined]
        go_on = True

        def phase_start(self, phase: str, parent: str | None, steps: int) -> None:
            worker.report(phase)

        def step_complete(self, phase: str, step: int) -> bool:
            return self.go_on

        def phase_finish(self, phase: str) -> None:
            pass

    return Monitor()


def _blamed(path: Path, reason: str) -> list[Refusal]:
    """The nodes that a builder's error names as having no implementation."""
    signs = "no runners|any implementation|not supported|unsupported|infer output types"
    if not re.search(signs, reason, re.I):
        return []
    from trtflow.graph import io

    words = set(re.findall(r"[^\s{}\[\](),+]+", reason.replace("...", " ")))
    words |= {re.sub(r"(_\d+)?[.:]?$", "", word) for word in words}
    nodes = io.read_proto(path).graph.node
    return [Refusal(node.name, node.op_type, reason) for node in nodes if node.name in words]
