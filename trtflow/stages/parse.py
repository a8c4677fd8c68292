from pathlib import Path

from trtflow import backends
from trtflow.artifacts import Context, Model, Network, Settings, Tensor
from trtflow.backends.onnxruntime import OnnxRuntime
from trtflow.graph.cached import facts_of, without_links
from trtflow.records.encryption import cipher_for
from trtflow.sources.models import find_model, keep_derived
from trtflow.system import gpu
from trtflow.system.errors import OutOfResources, TrtflowError


def parse(settings: Settings, context: Context) -> tuple[Model, Network]:
    """Fetch the model, and read it as the backend does."""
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

    def describe(_: Path) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
        try:
            return backend.parse(model.path, context)
        except TrtflowError as error:
            if not settings.partition.enabled or isinstance(error, OutOfResources):
                raise
            return OnnxRuntime(settings.machine).parse(model.path, context)

    inputs, outputs = context.cached(
        (model.sha256, backend.library, backend.fingerprint(), settings.partition.enabled),
        describe,
    )
    facts = facts_of(model.path, context)
    path = without_links(model.path, context) if model.is_derived else model.path
    return model, Network(path, inputs, outputs, facts.operators, model.sha256, facts.precision)
