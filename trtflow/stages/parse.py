from pathlib import Path

from trtflow import backends
from trtflow.artifacts import Context, Model, Network, Settings, Tensor
from trtflow.backends.onnxruntime import OnnxRuntime
from trtflow.backends.options import CannotBuild
from trtflow.graph.cached import content_hash, facts_of, for_next_stage
from trtflow.graph.tidying import expanded
from trtflow.partition import advice
from trtflow.records.encryption import cipher_for
from trtflow.sources.models import find_model, keep_derived
from trtflow.system import gpu
from trtflow.system.errors import OutOfResources, TrtflowError


def parse(settings: Settings, context: Context) -> tuple[Model, Network]:
    """Fetch the model, tidy its graph, and read it as the backend does."""
    if settings.engine:
        raise TrtflowError("this pipeline starts from a model. For an engine:  pipeline=verify")
    if settings.require_gpu:
        gpu.require(settings.device, "require_gpu=true")
    if not settings.model:
        context.warn("no `model` was given, so this is the built-in one.")
    context.watch(path for path in settings.tensorrt.plugins if path.is_file())
    backend = backends.create(settings.backend, settings.machine)
    model = find_model(settings.model, settings.sourcing, context)
    if not cipher_for(settings.encryption):
        keep_derived(model, context)
    path = expanded(model.path, _unquantized(model, backend, context), context)
    if model.is_derived:
        path = for_next_stage(path, context)
    sha256 = content_hash(path, context)

    def describe(_: Path) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
        try:
            return backend.parse(path, context)
        except TrtflowError as error:
            if settings.partition.enabled and not isinstance(error, OutOfResources):
                return OnnxRuntime(settings.machine).parse(path, context)
            if isinstance(error, CannotBuild):
                remedy = advice.for_graph(path, error.refusals, backend, context, converted=False)
                raise CannotBuild(f"{error}\n  {remedy}") from None
            raise

    inputs, outputs = context.cached(
        (sha256, backend.library, backend.fingerprint(), settings.partition.enabled), describe
    )
    facts = facts_of(path, context)
    return model, Network(path, inputs, outputs, facts.operators, sha256, facts.precision)


def _unquantized(model: Model, backend: backends.Backend, context: Context) -> list[str]:
    """The operators that arrive quantized, and that the backend builds only in floats."""
    facts = facts_of(model.path, context)
    lacking = backend.lacking(facts.precision)
    operators = [each for each in facts.with_quantized_weights if each in lacking]
    for reason in dict.fromkeys(lacking[each] for each in operators):
        context.warn(f"{reason}, so those nodes compute the same values in floats.")
    return operators
