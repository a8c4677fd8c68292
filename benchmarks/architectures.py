"""Real architectures with their real weights, through the default pipeline in fp16.

    python benchmarks/architectures.py FOLDER [NAME ...]

Exporting needs torch, timm, transformers and onnxscript, and happens only for a model that FOLDER
lacks. With --export, nothing else is done, so that can be another environment.
"""

import sys
import warnings
from pathlib import Path

IMAGES = ["+dims.batch=[1,2,4]", "convert.scales=[normal,unit]"]
TEXT = ["+dims.batch=[1,2,4]", "+dims.length=[2,16,64]"]
SENTENCES = ["+dims.batch_size=[1,2,4]", "+dims.sequence_length=[2,16,64]"]
CUT = ["partition.enabled=true"]
HUB = "model=hf://Xenova/all-MiniLM-L6-v2/onnx"
PIPER = "model=hf://rhasspy/piper-voices/en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
# A name that ends in -dynamo uses PyTorch's newer exporter.
RUNS = {
    "resnet50": IMAGES,
    "resnet18-dynamo": IMAGES,
    "vit-dynamo": IMAGES,
    "distilbert": TEXT,
    "distilbert-dynamo": TEXT,
    "gpt2-cached": ["+dims.batch=[1,2,4]", "+dims.past=[1,16,64]"],
    "whisper-encoder": ["+dims.batch=1"],
    "ssdlite": CUT,
    "fasterrcnn": CUT,
    "minilm": [f"{HUB}/model.onnx", *SENTENCES],
    "minilm-quantized": [f"{HUB}/model_quantized.onnx", *SENTENCES, *CUT],
    "piper": [PIPER, "+dims.batch_size=1", "+dims.phonemes=[4,16,32]", *CUT],
}


def module_of(name):
    """A module, its inputs, and each input's dynamic axes."""
    import timm
    import torch
    import transformers

    class Call(torch.nn.Module):
        def __init__(self, inner, call):
            super().__init__()
            self.inner, self.call = inner, call

        def forward(self, *inputs):
            return self.call(self.inner, *inputs)

    image, ids = {"x": torch.randn(2, 3, 224, 224)}, torch.randint(999, (2, 8))
    if name.startswith("resnet"):
        return timm.create_model(f"{name}.a1_in1k", pretrained=True), image, [{0: "batch"}]
    if name == "vit":
        inner = transformers.ViTForImageClassification.from_pretrained(
            "google/vit-base-patch16-224"
        )
        return Call(inner, lambda m, x: m(x).logits), image, [{0: "batch"}]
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

    def step(model, token, *past):
        cache = transformers.DynamicCache()
        for layer in range(6):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        logits = model(token, past_key_values=cache).logits
        return logits, *(each for layer in cache.layers for each in (layer.keys, layer.values))

    inner = transformers.AutoModelForCausalLM.from_pretrained(
        "distilbert/distilgpt2", attn_implementation="eager"
    )
    inputs = {"input_ids": ids[:, :1]} | {f"past{i}": torch.randn(2, 12, 5, 64) for i in range(12)}
    return Call(inner, step), inputs, [{0: "batch"}, *[{0: "batch", 2: "past"}] * 12]


def export(name, path):
    import models
    import torch

    if name in ("ssdlite", "fasterrcnn"):  # these have random weights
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


def run(name, words):
    import trtflow

    try:
        result = trtflow.run([*words, "precision=fp16", "tracking.enabled=false"], quiet=True)
    except trtflow.RunFailed as failed:
        result = failed.result
    error = f"error {result.validation.error:.2g}" if result.validation else ""
    shares = result.conversion.arithmetic if result.conversion else ""
    time = f"{result.benchmark.main.latency_ms.median:.3f} ms" if result.benchmark else ""
    parts = f"{len(result.partition)} parts" if result.partition else ""
    print(
        name,
        result.status,
        error,
        shares,
        parts,
        time,
        f"{result.seconds:.0f} s",
        result.error or "",
        flush=True,
    )


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    for name in [word for word in sys.argv[2:] if word != "--export"] or RUNS:
        path, words = folder / f"{name}.onnx", RUNS[name]
        if not words[0].startswith("model="):
            words = [f"model={path}", *words]
            if not path.exists():
                export(name, path)
        if "--export" not in sys.argv:
            run(name, [*words, f"output_dir={folder}/outputs"])
