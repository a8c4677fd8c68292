from pathlib import Path

from trtflow import backends, lookup
from trtflow.artifacts import Context, Model, Network, Settings, Tensor
from trtflow.backends import gpu
from trtflow.backends.onnxruntime import OnnxRuntime
from trtflow.flow.errors import Shortage, TrtflowError
from trtflow.graph.facts import facts_of


def parse(settings: Settings, context: Context) -> tuple[Model, Network]:
    """Fetch the model, and read it as the backend does."""
    if settings.engine:
        raise TrtflowError("this pipeline starts from a model. For an engine:  pipeline=verify")
    if settings.require_gpu:
        gpu.require(settings.device, "require_gpu=true")
    if not settings.model:
        context.warn("no `model` was given, so this is the built-in one.")
    context.watch(path for path in settings.tensorrt.plugins if path.is_file())
    backend = backends.choose(settings)
    model = lookup.find_model(settings.model or lookup.DEMO, settings, context)

    def describe(_: Path) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
        try:
            return backend.parse(model.path, context)
        except TrtflowError as error:
            if not settings.partition.enabled or isinstance(error, Shortage):
                raise
            return OnnxRuntime().parse(model.path, context)

    inputs, outputs = context.cached(
        (model.sha256, backend.fingerprint(), settings.partition.enabled),
        describe,
    )
    facts = facts_of(model.path, context)
    return model, Network(
        model.path, inputs, outputs, facts.operators, model.sha256, facts.precision
    )
