"""Settling how files become a model's inputs: from `preprocess.*`, a processor and the graph."""

from dataclasses import replace
from pathlib import Path

from trtflow.artifacts import Context, Medium, Model, Preprocessing, Processor
from trtflow.config.settings import Preprocess, PyTorch
from trtflow.graph.cached import versions
from trtflow.graph.images import channel_axis, image_input, image_size
from trtflow.sources import repositories
from trtflow.system import extras
from trtflow.system.errors import TrtflowError

_USUAL = "'preprocess.mean=[0.485,0.456,0.406]' 'preprocess.std=[0.229,0.224,0.225]'"


def find_processor(
    uri: str, medium: Medium | None, options: PyTorch, context: Context
) -> Processor | None:
    """The repository's processor for this medium, or for its own; None if it has none."""
    from trtflow.samples.files.processors import medium_in

    repository = repositories.without_weights(uri, options, context)
    if not (own := medium_in(repository.folder)):
        return None
    medium = medium or own
    if medium not in (own, "text"):
        raise _other_medium(medium, f"{uri} is for", own)

    def examine(_: Path) -> Processor:
        extras.require("transformers", f"the processor of {uri}")
        arguments = (repository.folder, repository.sha256, medium, options.trust_remote_code)
        found: Processor = context.extras.call("samples.files.processors.examine", *arguments)
        return found

    key = (repository, medium, options.trust_remote_code, versions(extras.LIBRARIES))
    found = context.cached(key, examine, given=[repository.folder])
    return replace(found, does=replace(found.does, processor=repository.uri))


def _other_medium(given: Medium, subject: str, wanted: Medium) -> TrtflowError:
    advice = (
        " To read a table's texts, name their column with preprocess.columns."
        if wanted == "text"
        else ""
    )
    return TrtflowError(f"data holds {given}s, but {subject} {wanted}s.{advice}")


def settle(
    model: Model, processor: Processor | None, medium: Medium | None, asked: Preprocess
) -> Preprocessing | None:
    """`medium` is that of `data`, if it holds files."""
    is_for_images = bool(asked.size or asked.mean or asked.std or asked.in_engine)
    wanted = (processor and processor.does.medium) or medium or ("image" if is_for_images else None)
    if wanted is None:
        return None
    if medium and medium != wanted:
        raise _other_medium(medium, "the model takes", wanted)
    if is_for_images and wanted != "image":
        raise TrtflowError(
            f"preprocess.size, mean, std and in_engine are for images, but the model takes {wanted}s."
        )
    if wanted != "image" and not processor:
        raise TrtflowError(
            f"data holds {wanted}s. Say whose {'tokenizer' if wanted == 'text' else 'processor'}"
            " turns them into the model's inputs:  preprocess.from=hf://OWNER/REPO"
        )
    found = processor.does if processor else Preprocessing(wanted)
    found = replace(
        found, columns=asked.columns, max_samples=asked.max_samples, classes=asked.classes
    )
    if wanted == "image" and (is_for_images or not processor):
        return _for_images(model, found, asked, needs_size=medium is not None)
    return found


def _for_images(
    model: Model, found: Preprocessing, asked: Preprocess, *, needs_size: bool
) -> Preprocessing:
    tensor = image_input(model.inputs)
    channels, fixed = tensor.shape[channel_axis(tensor)], image_size(tensor)
    size = (asked.size * 2)[:2]
    if not found.processor or (size and not (found.mean and size == found.size)):
        size = size or fixed
        if needs_size and not size:
            raise TrtflowError(
                f'"{tensor.name}" takes images of any size. Give the one to scale them to:  preprocess.size=224'
            )
        found = replace(found, size=size, crops=True)
    if fixed and found.size and found.size != fixed:
        raise TrtflowError(
            f'"{tensor.name}" takes images of {list(fixed)}, not {list(found.size)}:'
            f"  'preprocess.size=[{fixed[0]},{fixed[1]}]'"
        )
    if found.processor and not (found.mean or found.crops):
        raise TrtflowError(
            f"the processor of {found.processor} does more than scale each channel, so that can't be"
            f" changed or put in the engine. To do without it:  preprocess.size=224 {_USUAL}"
        )
    mean, std = asked.mean or found.mean, asked.std or found.std
    if tensor.dtype == "uint8":  # the graph normalizes, as one that a run has kept does
        return replace(found, mean=mean, std=std, in_engine=True)
    if not (mean and std):
        raise TrtflowError(
            "say how the model's images are normalized, by naming its processor:"
            f"  preprocess.from=hf://OWNER/REPO\n  or the values, which for ImageNet are:  {_USUAL}"
            "\n  For pixels of 0 to 1:  preprocess.mean=0 preprocess.std=1"
        )
    for name, values in (("mean", mean), ("std", std)):
        if len(values) not in (1, channels):
            raise TrtflowError(
                f"preprocess.{name} has {len(values)} values for {channels} channels."
            )
        if max(values) > 2:
            scaled = ",".join(f"{value / 255:.6g}" for value in values)
            raise TrtflowError(
                f"preprocess.{name} is for pixels of 0 to 1, not 255:  'preprocess.{name}=[{scaled}]'"
            )
    mean, std = ((values * channels)[:channels] for values in (mean, std))
    return replace(found, mean=mean, std=std, in_engine=asked.in_engine)
