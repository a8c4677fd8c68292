"""Real architectures through the default pipeline, and their speed beside ONNX Runtime's on the CPU.

    python benchmarks/architectures.py FOLDER [NAME ...]

Exporting needs torch, timm, transformers and onnxscript, and happens only for a model that FOLDER
lacks. With --export, nothing else is done, so that can be another environment. The pipelines run
side by side; then each verified engine is timed alone, at its opt shapes, NumPy in and NumPy out.
"""

import os
import shutil
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np

IMAGES = ["precision=fp16", "+dims.batch=[1,2,4]", "convert.scales=[normal,unit]"]
TEXT = ["precision=fp16", "+dims.batch=[1,2,4]", "+dims.length=[2,16,64]"]
SENTENCES = ["+dims.batch_size=[1,2,4]", "+dims.sequence_length=[2,16,64]"]
CUT = "partition.enabled=true"
# A name that ends in -dynamo uses PyTorch's newer exporter.
RUNS = {
    "piper": [CUT, "+dims.batch_size=1", "+dims.phonemes=16", "data=piper.npz"],
    "minilm-quantized": [*SENTENCES, CUT],
    "fasterrcnn": [CUT],
    "ssdlite": [CUT],
    "detr": ["+dims.batch=1"],
    "gpt2-cached": ["precision=fp16", "+dims.batch=[1,2,4]", "+dims.past=[1,16,64]"],
    "vit-dynamo": IMAGES,
    "resnet50": IMAGES,
    "resnet18-dynamo": IMAGES,
    "mobilenet": IMAGES,
    "distilbert-dynamo": TEXT,
    "whisper-encoder": ["precision=fp16", "+dims.batch=1"],
    "minilm": ["precision=fp16", *SENTENCES],
}
PUBLISHED = {
    "minilm": ("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
    "minilm-quantized": ("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"),
    "piper": ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"),
}


def module_of(name):
    """A module, its inputs, and each input's dynamic axes."""
    import timm
    import torch
    import transformers
    from models import Call, decoder_step

    image, ids = {"x": torch.randn(2, 3, 224, 224)}, torch.randint(999, (2, 8))
    if name.startswith("resnet"):
        return timm.create_model(f"{name}.a1_in1k", pretrained=True), image, [{0: "batch"}]
    if name == "vit":
        inner = transformers.ViTForImageClassification.from_pretrained(
            "google/vit-base-patch16-224"
        )
        return Call(inner, lambda m, x: m(x).logits), image, [{0: "batch"}]
    if name == "detr":
        inner = transformers.DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50")
        both = Call(inner, lambda m, x: ((found := m(x)).logits, found.pred_boxes))
        return both, {"x": torch.randn(2, 3, 480, 640)}, [{0: "batch"}]
    if name == "distilbert":
        inner = transformers.AutoModel.from_pretrained("distilbert/distilbert-base-uncased")
        inputs = {
            "input_ids": ids,
            "attention_mask": (torch.arange(8) < torch.tensor([[8], [5]])).long(),
        }
        return (
            Call(inner, lambda m, *x: m(*x).last_hidden_state),
            inputs,
            [{0: "batch", 1: "length"}] * 2,
        )
    if name == "whisper-encoder":
        inner = transformers.WhisperModel.from_pretrained("openai/whisper-tiny").encoder
        return (
            Call(inner, lambda m, x: m(x).last_hidden_state),
            {"x": torch.randn(2, 80, 3000)},
            [{0: "batch"}],
        )

    inner = transformers.AutoModelForCausalLM.from_pretrained(
        "distilbert/distilgpt2", attn_implementation="eager"
    )
    module, inputs, axes = decoder_step(inner)
    return module, inputs, list(axes.values())


def export(name, path):
    if name in PUBLISHED:
        from huggingface_hub import hf_hub_download

        return shutil.copyfile(hf_hub_download(*PUBLISHED[name]), path)
    import models
    import torch

    if name in ("ssdlite", "fasterrcnn", "mobilenet"):  # these have random weights
        return models.export(name, path.parent)
    module, inputs, axes = module_of(name.removesuffix("-dynamo"))
    options = {
        "dynamo": False,
        "opset_version": 17,
        "dynamic_axes": dict(zip(inputs, axes, strict=True)),
    }
    if name.endswith("-dynamo"):
        options = {
            "dynamo": True,
            "dynamic_shapes": tuple(axes) if "resnet" in name else (tuple(axes),),
        }
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        torch.onnx.export(
            module.eval(),
            tuple(inputs.values()),
            path,
            input_names=list(inputs),
            verbose=False,
            **options,
        )


def run(name):
    import trtflow

    words = [f"model={name}.onnx", *RUNS[name], "~stages.benchmark", "tracking.enabled=false"]
    try:
        result = trtflow.run(words, quiet=True)
    except trtflow.RunFailed as failed:
        result = failed.result
    error = f"error {result.validation.error:.2g}" if result.validation else ""
    parts = f"{len(result.partition)} parts" if result.partition else ""
    print(
        name, result.status, error, parts, f"{result.seconds:.0f} s", result.error or "", flush=True
    )
    return result


def compare(name, result):
    import onnxruntime
    from timing import medians

    import trtflow
    from trtflow.graph.survey import survey
    from trtflow.samples.synthetic import generate

    facts, shapes = survey(Path(f"{name}.onnx")), result.profiles[0].at("opt")
    inputs = generate(facts.inputs, facts.domains, shapes, [0])
    inputs = dict(np.load(result.data.uri)) if result.data else inputs
    session = onnxruntime.InferenceSession(f"{name}.onnx")
    with trtflow.load(result.folder, kernel_cache="outputs/cache/loose") as engine:
        engine.warm(inputs)
        calls = {"ours": lambda: engine(inputs), "peer": lambda: session.run(None, inputs)}
        ours, peer = medians(calls, rounds=2).values()
    print(f"{name}: {ours:.2f} ms, ONNX Runtime {peer:.1f} ms, {peer / ours:.1f} x", flush=True)


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    names = [word for word in sys.argv[2:] if word != "--export"] or list(RUNS)
    for name in names:
        if not (path := Path(f"{name}.onnx").absolute()).exists():
            export(name, path)
    phonemes = np.random.default_rng(0).integers(3, 60, (1, 16))
    no_noise = np.float32([0, 1, 0])
    np.savez("piper.npz", input=phonemes, input_lengths=[16], scales=no_noise)
    if "--export" not in sys.argv:
        with ProcessPoolExecutor(max(os.cpu_count() // 2, 1), get_context("spawn")) as pool:
            results = dict(zip(names, pool.map(run, names), strict=True))
        for name, result in results.items():
            if result.status == "verified":
                compare(name, result)
