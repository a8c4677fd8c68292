"""mAP as the score of DETR, on images with COCO's annotations. Needs torchmetrics and pycocotools.

Copy this file beside a folder images/ and its annotations.json, and run:

    python -m trtflow model=hf://facebook/detr-resnet-50 data=coco.samples precision=fp16 \
        +dims.batch=1 validate.score=coco.mean_ap validate.max_drop=0.005 validate.detector=softmax

Every image is run on the CPU as the reference, which takes seconds each. Start with a few hundred.
"""

import json
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torchmetrics.functional.detection import mean_average_precision
from torchvision.ops import box_convert
from transformers import AutoImageProcessor


def samples():
    """Each image's inputs, with its boxes as shares of its size. The first axis is the batch."""
    processor = AutoImageProcessor.from_pretrained("facebook/detr-resnet-50")
    coco = json.loads(Path("annotations.json").read_bytes())
    objects = defaultdict(list)
    for each in coco["annotations"]:
        objects[each["image_id"]].append(each)
    for entry in coco["images"]:
        image, own = Image.open(Path("images", entry["file_name"])), objects[entry["id"]]
        boxes = np.reshape([each["bbox"] for each in own], (1, -1, 4)) / (image.size * 2)
        labels = np.array([[each["category_id"] for each in own]], np.int64)
        yield dict(processor(image.convert("RGB"))) | {"boxes": boxes, "labels": labels}


def mean_ap(outputs, samples):
    scores, labels = torch.tensor(outputs["logits"]).softmax(-1)[..., :-1].max(-1)
    boxes = box_convert(torch.tensor(outputs["pred_boxes"]), "cxcywh", "xywh")
    found = [
        {"boxes": b, "scores": s, "labels": c}
        for b, s, c in zip(boxes, scores, labels, strict=True)
    ]
    truth = [
        {"boxes": torch.tensor(b), "labels": torch.tensor(c)}
        for b, c in zip(samples["boxes"], samples["labels"], strict=True)
    ]
    return mean_average_precision(found, truth, box_format="xywh")["map"].item()
