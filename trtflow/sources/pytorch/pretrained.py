"""A transformers, sentence-transformers or timm model, as a `Program`."""

import inspect
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

from trtflow.artifacts import Tensor
from trtflow.config.settings import PyTorch
from trtflow.samples.files.processors import cannot_load, default_prompt, settings_in, token_inputs
from trtflow.sources.pytorch.program import Program, inference, same
from trtflow.system import extras
from trtflow.system.errors import TrtflowError, listed, unknown


def program_of(folder: Path, options: PyTorch, inputs: Sequence[Tensor]) -> Program:
    """`inputs` are what its processor gives, if it has one."""
    config = settings_in(folder, "config.json")
    architecture = next(iter(config.get("architectures") or ()), "")
    steps = settings_in(folder, "modules.json")
    if steps and not (options.model_class or architecture.endswith("ForSequenceClassification")):
        return _sentence_embedder(folder, steps, options, inputs)
    if "pretrained_cfg" in config:
        extras.require("timm", "this model")
        architecture = "AutoModelForImageClassification"
    whole, missing = _load(folder, config, architecture, options)
    model, note = whole, None
    if model.config.is_encoder_decoder and hasattr(model, "generate"):
        note = f"{type(model).__name__} generates step by step, so the engine is its encoder."
        model = model.get_encoder()
    _drop_untrained_pooler(model, whole, missing)
    inputs = inputs or _usual_inputs(model)
    if hasattr(model, "get_text_features") and hasattr(model, "get_image_features"):
        return _refuse_if_used(missing, whole, _tower(model, inputs))
    if model.config.is_encoder_decoder and hasattr(model, "classification_head"):
        return _refuse_if_used(missing, whole, _end_token_classifier(model, inputs))
    takes = inspect.signature(model.forward).parameters
    inputs = [tensor for tensor in inputs if tensor.name in takes]
    if not inputs:
        raise TrtflowError(f"{type(model).__name__} takes none of what its processor gives.")
    constants = {"use_cache": False} if "use_cache" in takes else {}

    def call(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        outputs = model(**tensors, **constants, return_dict=True)
        found = {name: value for name, value in outputs.items() if isinstance(value, torch.Tensor)}
        if "logits" in found and "pred_boxes" in found:  # the rest is for a detector's training
            return {n: value for n, value in found.items() if n.startswith(("logits", "pred_"))}
        if any("logits" in name for name in found):  # a head's model also returns what it read
            return {name: value for name, value in found.items() if "hidden_state" not in name}
        return found

    return _refuse_if_used(missing, whole, _program(model, call, inputs, note))


def _tower(model: Any, inputs: Sequence[Tensor]) -> Program:
    """Of a model such as CLIP, the half that takes these inputs."""
    medium = "text" if any(tensor.name == "input_ids" for tensor in inputs) else "image"
    features = getattr(model, f"get_{medium}_features")
    takes = inspect.signature(features).parameters

    def call(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        return {f"{medium}_features": features(**tensors, return_dict=True).pooler_output}

    note = (
        f"The engine is {type(model).__name__}'s get_{medium}_features. `data` chooses the tower."
    )
    return _program(model, call, [tensor for tensor in inputs if tensor.name in takes], note)


def _end_token_classifier(model: Any, inputs: Sequence[Tensor]) -> Program:
    """BART's and T5's read the last end token. Their own way to find it gives sizes that values decide."""

    def call(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        ids = tensors["input_ids"]
        if hasattr(model, "_shift_right"):  # BART's base model does this itself
            tensors = tensors | {"decoder_input_ids": model._shift_right(ids)}
        states = model.base_model(**tensors, use_cache=False)[0]
        ends = torch.where(ids == model.config.eos_token_id, torch.arange(ids.shape[1]), 0)
        last = ends.amax(1)[:, None, None].expand(-1, 1, states.shape[-1])
        return {"logits": model.classification_head(states.gather(1, last)[:, 0])}

    taken = [tensor for tensor in inputs if tensor.name in ("input_ids", "attention_mask")]
    end = model.config.eos_token_id
    example = {"input_ids": torch.tensor([[end + 1, end, end + 2, end, end + 3]])}
    with inference():
        if not same(call(example)["logits"], model(**example).logits):
            raise TrtflowError(f"{type(model).__name__} does not classify by its last end token.")
    return _program(model, call, taken)


def _load(
    folder: Path, config: dict[str, Any], architecture: str, options: PyTorch
) -> tuple[Any, list[str]]:
    """The model, and the names of the weights that its files lack."""
    name = options.model_class or architecture
    if not options.model_class and not hasattr(transformers, name):
        coded = config.get("auto_map", {})
        name = next(
            (auto for auto, of in coded.items() if str(of).endswith(f".{name}")), "AutoModel"
        )
    loader: Any = getattr(transformers, name, None)
    is_model = isinstance(loader, type) and issubclass(loader, transformers.PreTrainedModel)
    if not (is_model or (loader and name.startswith("AutoModel"))):
        known = [each for each in dir(transformers) if each.startswith("AutoModel")]
        raise TrtflowError(f"pytorch.model_class: {unknown('class', name, known)}")
    try:
        model, loading = loader.from_pretrained(
            folder,
            dtype=torch.float32,
            trust_remote_code=options.trust_remote_code,
            output_loading_info=True,
        )
    except Exception as error:
        raise cannot_load("the model", error, folder) from None
    return model.eval(), sorted(loading["missing_keys"])


def _drop_untrained_pooler(model: Any, whole: Any, missing: Sequence[str]) -> None:
    """An encoder's class has one, whether or not its weights do."""
    paths = (name for name, each in whole.named_modules() if each is getattr(model, "pooler", None))
    if any(key.startswith(f"{path}.") for path in paths for key in missing):
        model.pooler = None


def _refuse_if_used(missing: Sequence[str], model: Any, program: Program) -> Program:
    """Weights that the files lack would be random. Some are used only in training."""
    weights = model.state_dict()
    missing = [key for key in missing if key in weights]
    for key in (key for key in missing if weights[key].is_floating_point()):
        weights[key].fill_(torch.nan)
    if missing and any(each.isnan().any() for each in program.example_outputs.values()):
        raise TrtflowError(
            f"the weights of {type(model).__name__} lack {listed(missing, 4)}, which would be random."
            "\n  Name the class that they are for, such as:  pytorch.model_class=AutoModel"
        )
    return program


def _sentence_embedder(
    folder: Path, steps: Sequence[dict[str, str]], options: PyTorch, inputs: Sequence[Tensor]
) -> Program:
    extras.require("sentence_transformers", "this model")
    from sentence_transformers import SentenceTransformer

    settings = settings_in(folder, "config_sentence_transformers.json")
    kind = settings.get("model_type", "SentenceTransformer")
    if kind != "SentenceTransformer":  # that class would load it, with a pooling of its own
        raise TrtflowError(
            f"this is a {kind} model, whose last steps trtflow does not know.\n"
            "  Write a function that returns the module and example inputs:  model=module.function"
        )
    foreign = [
        step["type"] for step in steps if not step["type"].startswith("sentence_transformers.")
    ]
    if foreign and not options.trust_remote_code:
        raise cannot_load(listed(foreign), ValueError("trust_remote_code"), folder)
    try:
        model = SentenceTransformer(
            str(folder),
            device="cpu",
            trust_remote_code=options.trust_remote_code,
            model_kwargs={"dtype": torch.float32},
        ).eval()
    except Exception as error:
        raise cannot_load("the model", error, folder) from None
    note = None
    if prompt := default_prompt(folder):
        note = f'encode() puts "{prompt}" before each text. Do the same before you tokenize.'
        _leave_prompt_out_of_pooling(model, prompt)

    def call(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        embedding = model(tensors)["sentence_embedding"]
        return {"sentence_embedding": embedding[:, : model.truncate_dim]}

    return _program(model, call, inputs, note)


def _leave_prompt_out_of_pooling(model: Any, prompt: str) -> None:
    """As `encode` does where the model says so, but with no branch on the mask's values."""
    tokens = model.tokenizer(prompt)["input_ids"]
    count = len(tokens) - (tokens[-1] in model.tokenizer.all_special_ids)

    def hide(_: Any, arguments: tuple[dict[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
        mask = arguments[0]["attention_mask"]
        return {**arguments[0], "attention_mask": mask * (mask.cumsum(1) > count)}

    for step in (step for step in model if not getattr(step, "include_prompt", True)):
        step.register_forward_pre_hook(hide)


def _usual_inputs(model: Any) -> Sequence[Tensor]:
    """For weights that were saved without their processor."""
    size = getattr(model.config, "image_size", None)
    if model.main_input_name == "input_ids":
        return token_inputs(["input_ids", "attention_mask"])
    if model.main_input_name == "pixel_values" and isinstance(size, int):
        shape = (1, getattr(model.config, "num_channels", 3), size, size)
        return [Tensor(0, "pixel_values", "float32", shape, ("batch", None, None, None))]
    raise TrtflowError(
        f"no processor is saved with the model, so the shape of {model.main_input_name} is not"
        " known. Name one:  preprocess.from=hf://OWNER/REPO"
    )


def _program(model: Any, call: Any, inputs: Sequence[Tensor], note: str | None = None) -> Program:
    examples = {}
    for tensor in inputs:
        shape, dtype = (2, *tensor.shape[1:]), getattr(torch, tensor.dtype)
        examples[tensor.name] = torch.full(shape, int("type_ids" not in tensor.name), dtype=dtype)
        if "mask" in tensor.name:  # a mask that hides nothing may be dropped by tracing
            examples[tensor.name][1, ..., -1] = 0
    return Program(model, call, examples, {tensor.name: tensor.dims for tensor in inputs}, note)
