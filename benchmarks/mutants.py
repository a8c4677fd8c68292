"""Seeded faults in four kinds of model, against the check that the validate stage makes.

    python benchmarks/mutants.py FOLDER [--mutants N] [--seeds N] [OVERRIDE ...]

A mutant is the model's graph with one fault. It runs on the CPU in the engine's place, under fp16's
default budget. Whether it changes a decision is found apart from that check, on other samples and by
the task's own rule. Right engines are built in fp16 for real, and checked under one seed after another:
on a GPU the TensorRT engine, and else its graph with every result rounded.
"""

import argparse
import os
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

import trtflow
from trtflow.artifacts import Context, Engine, Model, Network, Settings
from trtflow.config.precisions import PRECISIONS
from trtflow.flow.cache import Cache
from trtflow.measure import runners
from trtflow.measure.budget import Budget
from trtflow.measure.reference import Reference
from trtflow.measure.validation import Comparison
from trtflow.samples.cases import cases_for
from trtflow.samples.probes import largest_float
from trtflow.system import gpu

BATCH = "+dims.batch=[1,4,12]"
FAULTS = ("zeroed", "negated", "swapped", "shifted")
PLACES = ("weight", "weight row", "channel", "row", "output")
SHAPES = {
    "every shape": lambda batch: True,
    "odd batches from 3": lambda batch: batch % 2 and batch > 1,
    "between opt and max": lambda batch: 4 < batch < 12,
    "batch 1": lambda batch: batch == 1,
}
NEAR_TIE = 0.1  # of the RMS of the scores: a decision by less than this is not counted as changed

TRUNK = """a = Conv<pads=[1,1,1,1]>(x, w1)\n b = Relu(a)
    c = Conv<pads=[1,1,1,1], strides=[2,2]>(b, w2)\n d = Relu(c)"""
TRUNK_WEIGHTS = {"w1": (16, 3, 3, 3), "w2": (16, 16, 3, 3)}
IMAGE = "(float[batch,3,16,16] x)"
MODELS = {
    "classifier": (
        f"""{IMAGE} => (float[batch,20] logits) {{ {TRUNK}
        f = Flatten(d)\n g = MatMul(f, w3)\n h = Tanh(g)\n logits = MatMul(h, w4) }}""",
        TRUNK_WEIGHTS | {"w3": (1024, 32), "w4": (32, 20)},
    ),
    "encoder": (
        """(int64[batch,12] x) => (float[batch,12,32] states) {
        e = Gather(table, x)\n p = Add(e, places)
        q = MatMul(p, wq)\n k = MatMul(p, wk)\n v = MatMul(p, wv)
        t = Transpose<perm=[0,2,1]>(k)\n s = MatMul(q, t)\n a = Softmax(s)\n m = MatMul(a, v)
        r = Add(m, p)\n n = LayerNormalization(r, ones)
        g = MatMul(n, w1)\n h = Relu(g)\n o = MatMul(h, w2)\n states = Add(o, n) }""",
        {"table": (40, 32), "places": (12, 32), "w1": (32, 64), "w2": (64, 32)}
        | dict.fromkeys(("wq", "wk", "wv"), (32, 32)),
    ),
    "detector": (
        f"""{IMAGE} => (float[batch,64,5] boxes, int64[batch,64] labels) {{ {TRUNK}
        f = Reshape(d, cells)\n t = Transpose<perm=[0,2,1]>(f)
        g = MatMul(t, w3)\n h = Add(g, rare)\n s = Sigmoid(h)\n z = Mul(s, extent)
        boxes = Add(z, grid)\n classes = MatMul(t, w4)
        labels = ArgMax<axis=2, keepdims=0>(classes) }}""",
        TRUNK_WEIGHTS | {"w3": (16, 5), "w4": (16, 6)},
    ),
    "segmenter": (
        f"""{IMAGE} => (uint8[batch,16,16] parts, bool[batch,1,16,16] mask) {{ {TRUNK}
        u = ConvTranspose<strides=[2,2]>(d, w3)\n s = Conv(u, w4)
        best = ArgMax<axis=1, keepdims=0>(s)\n parts = Cast<to=2>(best)
        l = Conv(u, w5)\n p = Sigmoid(l)\n mask = Greater(p, half) }}""",
        TRUNK_WEIGHTS | {"w3": (16, 8, 2, 2), "w4": (5, 8, 1, 1), "w5": (1, 8, 1, 1)},
    ),
}
CONSTANTS = {
    "ones": np.ones(32, np.float32),
    "half": np.float32(0.5),
    "cells": np.array([0, 16, 64]),
    "rare": np.float32([0, 0, 0, 0, -1]),
    "extent": np.float32([80, 80, 300, 300, 1]),
    "grid": np.float32([[80 * (cell % 8), 80 * (cell // 8), 0, 0, 0] for cell in range(64)]),
}
SCORES = {"classifier": ["logits"], "encoder": ["states"], "detector": ["h", "classes"]}
SCORES["segmenter"] = ["s", "l"]


def write_model(name):
    text, shapes = MODELS[name]
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> {name} {text}')
    random = np.random.default_rng(0)
    used = {value for node in model.graph.node for value in node.input}
    arrays = {key: value for key, value in CONSTANTS.items() if key in used}
    for key, shape in shapes.items():
        inputs = np.prod(shape[1:]) if len(shape) == 4 else shape[0]
        scale = 0.5 if key in ("table", "places") else (2 / inputs) ** 0.5
        arrays[key] = (random.standard_normal(shape) * scale).astype(np.float32)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(v, k) for k, v in arrays.items())
    onnx.save(model, f"{name}.onnx")
    return model


def session(model, weights=(), taps=()):
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    for tensor in copy.graph.initializer:
        if tensor.name in weights:
            tensor.CopyFrom(onnx.numpy_helper.from_array(weights[tensor.name], tensor.name))
    present = {output.name for output in copy.graph.output}
    copy.graph.output.extend(onnx.ValueInfoProto(name=tap) for tap in taps if tap not in present)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    running = onnxruntime.InferenceSession(copy.SerializeToString(), options)
    names = [output.name for output in running.get_outputs()]
    return lambda inputs: dict(zip(names, running.run(None, inputs), strict=True))


def damage(array, fault, axis, index):
    """One slice, or with no axis the whole array."""
    array = array.copy()
    view = array[None] if axis is None else np.moveaxis(array, axis, 0)
    index %= len(view)
    if fault == "zeroed":
        view[index] = 0
    elif fault == "negated":
        view[index] = ~view[index] if array.dtype.kind in "bu" else -view[index]
    elif fault == "swapped" and axis is not None:
        view[[index, index - 1]] = view[[index - 1, index]]
    else:
        moved = view[index][::-1] if fault == "swapped" else np.roll(view[index], 1)
        view[index] = moved if np.size(moved) > 1 else view[index - 1]
    return array


def mutant(name, model, number):
    """A description, and a function from inputs to outputs."""
    random = np.random.default_rng([number, len(name)])
    fault, place = FAULTS[number % 4], PLACES[number // 4 % 5]
    when, index = list(SHAPES)[number // 20 % 4], int(random.integers(1000))
    right = session(model)
    if place.startswith("weight"):
        target = str(random.choice(sorted(MODELS[name][1])))
        (tensor,) = (each for each in model.graph.initializer if each.name == target)
        weight = onnx.numpy_helper.to_array(tensor)
        axis = None if place == "weight" else int(random.integers(2))
        wrong = session(model, {target: damage(weight, fault, axis, index)})
    else:
        target = str(random.choice([output.name for output in model.graph.output]))
        axis = {"channel": -1, "row": 0, "output": None}[place]

        def wrong(inputs):
            outputs = right(inputs)
            return outputs | {target: damage(outputs[target], fault, axis, index)}

    def run(inputs):
        return (wrong if SHAPES[when](len(inputs["x"])) else right)(inputs)

    return f"{fault} {place} of {target}, at {when}", run


def rms(values):
    return np.sqrt(np.mean(np.square(values, dtype=np.float64)))


def other_choice(scores, choice):
    """Whether a choice along the last axis scores clearly under the best."""
    inside = (choice >= 0) & (choice < scores.shape[-1])
    chosen = np.take_along_axis(scores, np.where(inside, choice, 0).astype(int)[..., None], -1)
    return (~inside | (scores.max(-1) - chosen[..., 0] > NEAR_TIE * rms(scores))).any()


def other_side(logits, side):
    return (((logits > 0) != side) & (np.abs(logits) > NEAR_TIE * rms(logits))).any()


def changes_a_decision(name, own, got):
    if name == "classifier":
        return other_choice(own["logits"], got["logits"].argmax(-1))
    if name == "encoder":  # each token's tag, by a head of the user's
        head = np.random.default_rng(1).standard_normal((32, 9))
        return other_choice(own["states"] @ head, (got["states"] @ head).argmax(-1))
    if name == "segmenter":
        parts = other_choice(np.moveaxis(own["s"], 1, -1), got["parts"])
        return parts or other_side(own["l"], got["mask"])
    found = own["boxes"][..., 4] > 0.5
    moved = np.abs(got["boxes"] - own["boxes"])[found, :4] > 0.25 * own["boxes"][found, 2:4].max(
        -1, keepdims=True
    )
    scores = other_side(own["h"][..., 4], got["boxes"][..., 4] > 0.5)
    return moved.any() or scores or other_choice(own["classes"], got["labels"])


def other_samples(name):
    random = np.random.default_rng(99)
    for batch in range(1, 13):
        if name == "encoder":
            yield {"x": random.integers(0, 40, (batch, 12))}
        else:
            yield {"x": random.standard_normal((batch, 3, 16, 16), np.float32)}


def verdict(run, engine, model, settings, context):
    """None for an engine that would be verified, and else why not."""
    budget = Budget(PRECISIONS["fp16"].tolerance)
    cases = cases_for(model, engine.manifest.inputs, engine.profiles, settings.sampling, context)
    comparison = Comparison(cases, Reference(model, context), run, budget, context)
    found = comparison.findings(largest_float(engine.manifest))
    problems = [*map(budget.breach, found.outputs), *found.unexercised.values()]
    return next(filter(None, problems), None), found.error


def trial(
    engine: Engine,
    model: Model,
    network: Network,
    settings: Settings,
    context: Context,
    *,
    name: str,
    mutants: int,
    seeds: int,
) -> None:
    """A stage, in the place of validate."""
    graph, counts, worst = onnx.load(model.path), Counter(), 0.0
    scored = session(graph, taps=SCORES[name])
    others = [(inputs, scored(inputs)) for inputs in other_samples(name)]
    with Cache(context.cache.new_folder(), 0, enabled=False) as cache:
        context = replace(context, cache=cache, metrics=context.metrics)
        for number in range(mutants):
            what, run = mutant(name, graph, number)
            seeded = replace(settings, seed=number)
            caught, _ = verdict(lambda c, run=run: [run(c.inputs)], engine, model, seeded, context)
            matters = any(changes_a_decision(name, own, run(inputs)) for inputs, own in others)
            counts["decisive" if matters else "harmless"] += 1
            counts["decisive caught" if matters else "harmless caught"] += bool(caught)
            if matters and not caught:
                print(f"MISSED: {name} {number}: {what}", flush=True)
        with runners.OnEngine(engine, settings.machine, context) as run:
            if settings.backend == "tensorrt" and not gpu.find(settings.device):
                run = runners.on_cpu(network.path, context)
            for seed in range(seeds):
                refused, error = verdict(run, engine, model, replace(settings, seed=seed), context)
                counts["right refused"] += bool(refused)
                worst = max(worst, error)
                if refused:
                    print(f"REFUSED: {name}, seed {seed}: {refused}", flush=True)
    for key, value in {**counts, "right": seeds, "worst right error": worst}.items():
        context.log_metric(key, value)


def study(name, mutants, seeds, overrides=()):
    write_model(name)
    stage = {"_target_": "mutants.trial", "name": name, "mutants": mutants, "seeds": seeds}
    words = [f"model={name}.onnx", BATCH, "precision=fp16", "pipeline=build", *overrides]
    words += [f"+stages.trial.{key}={value}" for key, value in stage.items()]
    return trtflow.run([*words, "tracking.enabled=false"], quiet=True).metrics


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--mutants", type=int, default=240)
    parser.add_argument("--seeds", type=int, default=200)
    parser.add_argument("--models", nargs="+", default=list(MODELS))
    asked = parser.parse_intermixed_args()
    asked.folder.mkdir(parents=True, exist_ok=True)
    os.chdir(asked.folder)
    for name in asked.models:
        print(name, study(name, asked.mutants, asked.seeds, asked.overrides), flush=True)
