"""Export the models that the benchmarks use: `python benchmarks/models.py FOLDER NAME...`.

Needs torch, timm and transformers. Weights are seeded random ones, which time like real ones.
"""

import sys
import warnings
from pathlib import Path

import numpy as np
import torch

IMAGE_MODELS = {
    "resnet50": "resnet50",
    "resnet18": "resnet18",
    "vit": "vit_small_patch16_224",
    "vit_base": "vit_base_patch16_224",
    "mobilenet": "mobilenetv3_large_100",
    "mixer": "mixer_s32_224",
    "convnext": "convnext_tiny",
    "swin": "swin_tiny_patch4_window7_224",
    "resnext": "resnext50_32x4d",
    "efficientnet": "efficientnet_b0",
    "regnet": "regnety_016",
    "inception": "inception_v3",
    "densenet": "densenet121",
    "mobilevit": "mobilevit_s",
}


def image_model(name):
    import timm

    # timm zeroes each block's last scale, which would let a builder drop whole branches.
    options = {"zero_init_last": False} if name.startswith(("resne", "regnet")) else {}
    if name == "convnext":  # whose blocks start scaled by 1e-6
        options = {"ls_init_value": 0.5}
    model = timm.create_model(IMAGE_MODELS[name], **options)
    if name == "mixer":  # whose head starts as zeros
        model.head.reset_parameters()
    if name in ("efficientnet", "regnet", "inception", "densenet", "mobilevit"):
        # Else their values grow or fade out of fp16's range, and trtflow keeps those layers in fp32.
        fit_batch_norms(model, torch.randn(4, 3, 224, 224))
    return model, {"x": torch.randn(2, 3, 224, 224)}


def fit_batch_norms(module, images):
    """Give them these images' statistics, as training would."""
    for layer in module.eval().modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.train().momentum = 1.0
    with torch.no_grad():
        module(images)


class Bert(torch.nn.Module):
    """Six layers, width 384, length 128."""

    def __init__(self):
        from transformers import BertConfig, BertModel

        super().__init__()
        config = BertConfig(
            hidden_size=384,
            num_hidden_layers=6,
            num_attention_heads=12,
            intermediate_size=1536,
            attn_implementation="eager",
        )
        self.bert = BertModel(config, add_pooling_layer=False)

    def forward(self, input_ids, attention_mask):
        return self.bert(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state


def bert():
    mask = torch.ones(2, 128, dtype=torch.int64)
    mask[1, 100:] = 0
    return Bert(), {"input_ids": torch.randint(0, 30000, (2, 128)), "attention_mask": mask}


class Call(torch.nn.Module):
    def __init__(self, inner, call):
        super().__init__()
        self.inner, self.call = inner, call

    def forward(self, *inputs):
        return self.call(self.inner, *inputs)


def bert_base():
    from transformers import BertConfig, BertModel

    model = BertModel(BertConfig(), add_pooling_layer=False)
    return Call(model, lambda m, ids, mask: m(ids, mask).last_hidden_state), bert()[1]


def llama():
    """A prompt of 128 tokens through eight layers, with no cache and no head."""
    from transformers import LlamaConfig, LlamaModel

    config = LlamaConfig(
        hidden_size=1024,
        intermediate_size=2816,
        num_hidden_layers=8,
        num_attention_heads=16,
        num_key_value_heads=4,
        use_cache=False,
    )
    return Call(LlamaModel(config), lambda m, ids, mask: m(ids, mask).last_hidden_state), bert()[1]


def t5():
    """The encoder of t5-small."""
    from transformers import T5Config, T5EncoderModel

    model = T5EncoderModel(T5Config())
    return Call(model, lambda m, ids, mask: m(ids, mask).last_hidden_state), bert()[1]


def whisper():
    """The encoder of whisper-tiny, on 30 seconds of sound."""
    from transformers import WhisperConfig, WhisperModel

    encoder = WhisperModel(WhisperConfig()).encoder
    return Call(encoder, lambda m, x: m(x).last_hidden_state), {"x": torch.randn(2, 80, 3000)}


def wav2vec2():
    """wav2vec2-base, on five seconds of sound."""
    from transformers import Wav2Vec2Config, Wav2Vec2Model

    model = Wav2Vec2Model(Wav2Vec2Config())
    return Call(model, lambda m, x: m(x).last_hidden_state), {"x": torch.randn(2, 80000)}


def minilm_config():
    from transformers import BertConfig

    return BertConfig(
        hidden_size=384, num_hidden_layers=6, num_attention_heads=12, intermediate_size=1536
    )


def minilm():
    """all-MiniLM-L6-v2 as sentence-transformers has it: with mean pooling, to unit length."""
    from transformers import BertModel

    def embed(model, ids, mask):
        weights = mask[..., None].float()
        total = (model(ids, mask).last_hidden_state * weights).sum(1)
        return torch.nn.functional.normalize(total / weights.sum(1).clamp(min=1e-9))

    inputs = bert()[1]
    axes = {name: {0: "batch", 1: "length"} for name in inputs}
    model = BertModel(minilm_config(), add_pooling_layer=False)
    model.set_attn_implementation("eager")
    return Call(model, embed), inputs, axes


def decoder_step(model):
    """One token, and the cache of keys and values, in; the logits and the longer cache out."""
    from transformers import DynamicCache

    def step(model, token, *past):
        cache = DynamicCache()
        for layer in range(len(past) // 2):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        logits = model(token, past_key_values=cache).logits
        return logits, *(each for layer in cache.layers for each in (layer.keys, layer.values))

    past = {f"past{i}": torch.randn(2, 12, 5, 64) for i in range(2 * model.config.n_layer)}
    axes = {"input_ids": {0: "batch"}} | {name: {0: "batch", 2: "past"} for name in past}
    return Call(model, step), {"input_ids": torch.randint(999, (2, 1))} | past, axes


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    return decoder_step(GPT2LMHeadModel(GPT2Config(attn_implementation="eager")))


def detr():
    from transformers import DetrConfig, DetrForObjectDetection

    model = DetrForObjectDetection(DetrConfig(num_labels=91, use_pretrained_backbone=False))
    both = Call(model, lambda m, x: ((found := m(x)).logits, found.pred_boxes))
    return both, {"x": torch.randn(1, 3, 480, 640)}, {"x": {2: "height", 3: "width"}}


def detector(name):
    """Batch norms are fitted to noise first; untouched, every score would be all but the same."""
    from torchvision.models import detection

    if name == "ssdlite":
        module = detection.ssdlite320_mobilenet_v3_large(
            weights_backbone=None, num_classes=3, detections_per_img=10, topk_candidates=20
        )
    else:
        limits = {
            "rpn_pre_nms_top_n_test": 30,
            "rpn_post_nms_top_n_test": 10,
            "box_detections_per_img": 5,
        }
        module = detection.fasterrcnn_mobilenet_v3_large_320_fpn(
            weights_backbone=None, num_classes=3, **limits
        )
    fit_batch_norms(module, torch.rand(4, 3, 320, 320))
    return module, {"x": torch.rand(1, 3, 320, 320)}


def batched(name):
    """A model whose only dynamic dimension is the batch, and example inputs."""
    torch.manual_seed(0)
    module, inputs = image_model(name) if name in IMAGE_MODELS else globals()[name]()
    return module.eval(), inputs


def export(name, folder):
    path = Path(folder) / f"{name}.onnx"
    if not path.exists():
        torch.manual_seed(0)
        outputs = ["y"]
        if name in ("minilm", "gpt2", "detr"):
            module, inputs, axes = globals()[name]()
        elif name in ("ssdlite", "fasterrcnn"):
            module, inputs = detector(name)
            outputs = ["y0", "y1", "y2"]
            axes = {tensor: {0: "found"} for tensor in outputs}
        else:
            module, inputs = batched(name)
            axes = {tensor: {0: "batch"} for tensor in [*inputs, "y"]}
        path.parent.mkdir(parents=True, exist_ok=True)
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                module.eval(),
                tuple(inputs.values()),
                path,
                input_names=list(inputs),
                output_names=outputs,
                dynamic_axes=axes,
                opset_version=17,
                dynamo=False,
            )
    return path


def sample(name, batch):
    random = np.random.default_rng(0)
    if name == "whisper":
        return {"x": random.standard_normal((batch, 80, 3000), np.float32)}
    if name == "wav2vec2":
        return {"x": random.standard_normal((batch, 80000), np.float32)}
    if name in ("bert", "bert_base", "llama", "t5"):
        ids = random.integers(0, 30000, (batch, 128))
        return {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    return {"x": random.standard_normal((batch, 3, 224, 224), np.float32)}


if __name__ == "__main__":
    for name in sys.argv[2:]:
        print(export(name, sys.argv[1]))
