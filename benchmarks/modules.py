"""`trtflow.compile` beside torch.compile, on BERT-base at batch 1, with seeded weights.

    python benchmarks/modules.py

It prints how long each takes to be ready, and a call's time with the wait for the GPU, in fp16.
Without a GPU it runs one layer on the CPU, which only shows that the script works.
"""

import tempfile
import time
from contextlib import ExitStack
from functools import partial

import torch
from timing import medians
from transformers import BertConfig, BertModel

import trtflow


def main():
    words = ["+dims.batch=1", "tracking.enabled=false", f"output_dir={tempfile.mkdtemp()}"]
    if has_gpu := torch.cuda.is_available():
        module = BertModel(BertConfig()).eval().half().cuda()
    else:
        module = BertModel(BertConfig(num_hidden_layers=1)).eval()
        words.append("backend=onnxruntime")
    ids = torch.randint(1000, (1, 128), device=module.device)
    example = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}

    def call(function):
        function(**example)
        if has_gpu:
            torch.cuda.synchronize()

    makers = {"trtflow": partial(trtflow.compile, module, example, words, quiet=True)}
    for mode in ("default", "reduce-overhead"):
        makers[f"torch.compile, {mode}"] = partial(torch.compile, module, mode=mode)
    ready = {}
    for name, make in makers.items():
        start = time.perf_counter()
        ready[name] = make()
        for _ in range(3):
            call(ready[name])
        print(f"{name}: ready in {time.perf_counter() - start:.1f} s", flush=True)
    result, engine = ready["trtflow"].result, ready["trtflow"].engine
    print("its stages:", ", ".join(f"{each.name} {each.seconds:.1f} s" for each in result.stages))
    print(f"its GPU time: {result.benchmark.main.time.median:.3f} ms")
    calls = {name: partial(call, each) for name, each in ready.items()}
    with ExitStack() as stack:
        if has_gpu:
            inputs = {name: tensor.cpu().numpy() for name, tensor in example.items()}
            slot = stack.enter_context(engine.slot(inputs, None))
            calls["only launching its graph"] = partial(call, lambda **_: slot.launch(slot.stream))
        for name, ms in medians(calls).items():
            print(f"{name}: {ms:.3f} ms a call")


if __name__ == "__main__":
    torch.manual_seed(0)
    with torch.no_grad():
        main()
