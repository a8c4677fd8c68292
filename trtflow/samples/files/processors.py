"""transformers' tokenizers and processors: loading one, and trying what it does. Runs in a worker."""

import functools
import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from trtflow.artifacts import Medium, Preprocessing, Processor, Tensor
from trtflow.samples.records import Arrays
from trtflow.system.errors import TrtflowError, describe

_LOADERS = {"image": "AutoImageProcessor", "sound": "AutoFeatureExtractor", "text": "AutoTokenizer"}
_NO_LIMIT = 10**6  # a tokenizer without one says 1e30
# These count their positions from the padding's id on, so they hold fewer tokens than positions.
_POSITIONS_AFTER_PADDING = re.compile(
    ".*roberta.*|camembert|mpnet|data2vec-text|ibert|luke|xmod|esm|lilt|markuplm|layoutlmv3"
    "|(clap|altclip|bridgetower)_text_model"
)
ALLOW_PICKLE = (
    "pytorch_model.bin is a pickle, which can run code. If you trust it:  pytorch.allow_pickle=true"
)


def settings_in(folder: Path, name: str) -> Any:
    return json.loads((folder / name).read_bytes()) if (folder / name).exists() else {}


def medium_in(folder: Path) -> Medium | None:
    """What the processor in this folder is for. A speech model also has a tokenizer, for its output."""
    several = settings_in(folder, "processor_config.json")
    settings = settings_in(folder, "preprocessor_config.json")
    if "sampling_rate" in settings or "feature_extractor" in several:
        return "sound"
    is_timm = "pretrained_cfg" in settings_in(folder, "config.json")
    if settings or "image_processor" in several or is_timm:
        return "image"
    has_tokenizer = any(folder.glob("tokenizer*")) or any(folder.glob("vocab.*"))
    return "text" if has_tokenizer else None


def default_prompt(folder: Path) -> str:
    """What a sentence-transformers model puts before each text."""
    settings = settings_in(folder, "config_sentence_transformers.json")
    return str(settings.get("prompts", {}).get(settings.get("default_prompt_name")) or "")


@functools.cache
def load(folder: Path, medium: Medium, trust_remote_code: bool) -> Any:
    import transformers

    loader = getattr(transformers, _LOADERS[medium])
    try:
        return loader.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except Exception as error:
        raise cannot_load(f"its processor for {medium}s", error, folder) from None


def cannot_load(what: str, error: Exception, folder: Path) -> TrtflowError:
    if "trust_remote_code" in str(error):
        return TrtflowError(
            f"loading {what} would run the repository's own code.\n"
            "  If you trust it:  pytorch.trust_remote_code=true"
        )
    if "pytorch_model.bin" in str(error):  # the library is not shown a pickle unasked
        return TrtflowError(f"a part of {what} has no .safetensors file.\n  {ALLOW_PICKLE}")
    reason = " ".join(describe(error).replace(str(folder), "the repository").split())[:400]
    return TrtflowError(f"cannot load {what}: {reason}")


def apply(processor: Any, sample: Any) -> Arrays:
    """A batch of one, from a Pillow image or from the samples of a sound."""
    options = {"sampling_rate": processor.sampling_rate} if isinstance(sample, np.ndarray) else {}
    arrays = {name: np.asarray(value) for name, value in processor(sample, **options).items()}
    names = sorted(arrays, key=lambda name: "mask" in name)  # the image or the sound comes first
    return {name: arrays[name] for name in names if arrays[name].dtype.kind in "fiub"}


def examine(folder: Path, sha256: str, medium: Medium, trust_remote_code: bool) -> Processor:
    library = load(folder, medium, trust_remote_code)
    config = settings_in(folder, "config.json")
    names = config.get("id2label") or dict(enumerate(_timm_classes(config)))
    classes = tuple(str(name) for _, name in sorted(names.items(), key=lambda pair: int(pair[0])))
    blank = Processor(folder, sha256, Preprocessing(medium), (), trusts_code=trust_remote_code)
    found = {"image": _for_images, "sound": _for_sounds, "text": _for_texts}[medium](library, blank)
    return replace(found, does=replace(found.does, own_classes=classes))


def _timm_classes(config: dict[str, Any]) -> list[str]:
    """A timm model that was trained on ImageNet does not list its classes."""
    if config.get("label_names") or "pretrained_cfg" not in config:
        return list(config.get("label_names") or ())
    from timm.data import ImageNetInfo, infer_imagenet_subset

    if not (subset := infer_imagenet_subset(config)):
        return []
    info = ImageNetInfo(subset)
    return [f"{name}, {info.label_name_to_description(name)}" for name in info.label_names()]


def _for_texts(tokenizer: Any, blank: Processor) -> Processor:
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise TrtflowError(
            f"{type(tokenizer).__name__} is not built on the `tokenizers` library. Tokenize the"
            " texts yourself:  data=module.function"
        )
    from tokenizers import normalizers

    model = settings_in(blank.folder, "config.json")
    model = model.get("text_config") or model
    embedder = settings_in(blank.folder, "sentence_bert_config.json")
    pad_ids = (tokenizer.pad_token_id, model.get("pad_token_id"), 0)
    pad_id = next(each for each in pad_ids if each is not None and each >= 0)
    positions = model.get("max_position_embeddings")
    if positions and _POSITIONS_AFTER_PADDING.fullmatch(model.get("model_type", "")):
        positions -= (model.get("pad_token_id") or 0) + 1
    limits = (tokenizer.model_max_length, positions, embedder.get("max_seq_length"))
    limit = min((each for each in limits if each and 0 < each < _NO_LIMIT), default=None)
    backend = tokenizer.backend_tokenizer
    if embedder.get("do_lower_case"):
        steps = [normalizers.Lowercase(), backend.normalizer]
        backend.normalizer = normalizers.Sequence([each for each in steps if each is not None])
    backend.enable_padding(direction=tokenizer.padding_side, pad_id=pad_id)
    backend.enable_truncation(limit or _NO_LIMIT, direction=tokenizer.truncation_side)
    config = {"tokenizer": type(tokenizer).__name__, "padding_side": tokenizer.padding_side}
    if prompt := default_prompt(blank.folder):
        config["prompt"] = prompt
    vocabulary = hashlib.sha256(
        json.dumps(backend.get_vocab(with_added_tokens=False), sort_keys=True).encode()
    ).hexdigest()
    return replace(
        blank,
        does=Preprocessing("text", config=config, max_length=limit, vocabulary=vocabulary),
        gives=token_inputs(tokenizer.model_input_names),
        limits={"sequence": (max(tokenizer.num_special_tokens_to_add(), 1), limit or _NO_LIMIT)},
        tokenizer=backend.to_str(),
    )


def token_inputs(names: Sequence[str]) -> tuple[Tensor, ...]:
    return tuple(
        Tensor(index, name, "int64", (1, 7), ("batch", "sequence"))
        for index, name in enumerate(names)
    )


def _for_sounds(extractor: Any, blank: Processor) -> Processor:
    rate, noise = extractor.sampling_rate, np.random.default_rng(0)
    trials = [apply(extractor, noise.uniform(-1, 1, rate * n).astype(np.float32)) for n in (1, 2)]
    longest = getattr(extractor, "n_samples", None)
    does = Preprocessing("sound", config=_config(extractor), sample_rate=rate, max_length=longest)
    return replace(blank, does=does, gives=_seen(trials, {-1: "time", -2: "frames"}))


def _for_images(processor: Any, blank: Processor) -> Processor:
    from PIL import Image

    colours = ((0, 0, 0), (255, 255, 255), (200, 100, 30))
    sizes = ((640, 480), (320, 640), (640, 320))
    mode = "L" if _takes_grey(settings_in(blank.folder, "config.json")) else "RGB"
    plain = [Image.new("RGB", *each).convert(mode) for each in zip(sizes, colours, strict=True)]
    trials = [apply(processor, image) for image in plain]
    gives = _seen(trials, {-2: "height", -1: "width"})
    does, limits = Preprocessing("image", config=_config(processor)), {}
    images = [trial[gives[0].name] for trial in trials]
    if images[0].ndim == 4 and images[0].shape[1] == len(mode):
        black, white, mixed = (
            image[0, :, image.shape[2] // 2, image.shape[3] // 2].astype(float) for image in images
        )
        if np.allclose(
            black + (white - black) * np.asarray(plain[2])[0, 0] / 255, mixed, 1e-4, 1e-4
        ):
            mean, std = (tuple(np.round(v / (white - black), 6).tolist()) for v in (0 - black, 1))
            does = replace(does, mean=mean, std=std)
        if any(gives[0].dims[2:]):
            sides = [side for image in images for side in image.shape[2:]]
            limits = dict.fromkeys(("height", "width"), (min(sides), max(sides)))
        else:
            does = replace(does, size=images[0].shape[2:])
    return replace(blank, does=does, gives=gives, limits=limits)


def _takes_grey(config: dict[str, Any]) -> bool:
    of_timm = config.get("pretrained_cfg", {}).get("input_size", [3])[0]
    return bool(config.get("num_channels", of_timm) == 1)


def _seen(trials: Sequence[Arrays], names: Mapping[int, str]) -> tuple[Tensor, ...]:
    """The first trial's tensors. Axes that differed in another have these names; those that
    differed alike share one."""
    tensors, named = [], dict[tuple[int, ...], str]()
    for index, (name, array) in enumerate(trials[0].items()):
        dims: list[str | None] = []
        for axis in range(1 - array.ndim, 0):
            sizes = tuple(trial[name].shape[axis] for trial in trials)
            own = names.get(axis, f"{name}_{array.ndim + axis}")
            dims.append(named.setdefault(sizes, own) if len(set(sizes)) > 1 else None)
        tensors.append(Tensor(index, name, array.dtype.name, array.shape, ("batch", *dims)))
    return tuple(tensors)


def _config(processor: Any) -> dict[str, Any]:
    plain: dict[str, Any] = json.loads(processor.to_json_string())
    return plain
