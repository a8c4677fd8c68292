"""`trtflow.compile`."""

import uuid
import warnings
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from trtflow import backends
from trtflow.entry.api import run
from trtflow.entry.arguments import key_of, prepare
from trtflow.entry.compose import Composer
from trtflow.entry.job import settings_from
from trtflow.measure.runners import open_engine
from trtflow.records import manifest
from trtflow.sources.pytorch import source
from trtflow.system import extras
from trtflow.system.errors import TrtflowError

if TYPE_CHECKING:
    from trtflow.sources.pytorch.compiled import CompiledModule
    from trtflow.sources.pytorch.modules import Axes


def compile(
    module: Any,
    example_inputs: Any,
    overrides: Iterable[str] = (),
    *,
    axes: "Axes | None" = None,
    quiet: bool = False,
) -> "CompiledModule":
    """Run the pipeline on a PyTorch module, and return one that is called like it, for inference.

    Args:
        module: It is left as it is. The engine has its weights of this moment.
        example_inputs: A tensor, a tuple of arguments, or a dict of keyword arguments.
        overrides: As on the command line. `precision` is by default that of the weights.
        axes: By input, the names of the axes that vary, such as {"ids": ["batch", "sequence"]}.
            The first axis of any other input is `batch`.
    """
    extras.require("torch", "trtflow.compile")
    from trtflow.sources.pytorch import copying, modules
    from trtflow.sources.pytorch.compiled import CompiledModule, half_type

    words = list(prepare(overrides).overrides)
    if "model" in map(key_of, words):
        raise TrtflowError("trtflow.compile takes the module in place of `model=`.")
    composed = Composer()(words)
    settings = settings_from(composed.tree)
    if not backends.create(settings.backend, settings.machine).can_run:
        raise TrtflowError(
            "a compiled module runs its engine, and there is no GPU.\n"
            '  To run it on the CPU:  ["backend=onnxruntime"]'
        )
    if settings.preprocess.in_engine:
        raise TrtflowError("preprocess.in_engine would change what the module is called with.")
    arguments = modules.arguments_of(module, example_inputs)
    is_on_gpu = any(tensor.is_cuda for tensor in arguments.tensors().values())
    if is_on_gpu and not backends.named(settings.backend).uses_gpu:
        raise TrtflowError(
            f"backend={settings.backend} runs on the CPU, but the inputs are on a GPU."
        )
    if (half := half_type(module)) and "precision" not in composed.given:
        words.append(f"precision={copying.HALVES[half]}")
    uri = f"{source.IN_MEMORY}{type(module).__name__}@{uuid.uuid4().hex[:8]}"
    program = source.modules[uri] = modules.program_of(module, arguments, axes)
    try:
        result = run([*words, f"model={uri}"], quiet=quiet)
    finally:
        del source.modules[uri]
    if result.engine is None:
        raise TrtflowError(f"pipeline={settings.pipeline} builds no engine.")
    if result.status != "verified":
        warnings.warn(" ".join([f"the engine is {result.status}.", *result.warnings]), stacklevel=2)
    engine = open_engine(manifest.open_engine(result.engine.path), settings.machine)
    engine.prepare()
    return CompiledModule(module, arguments, program, engine, result)
