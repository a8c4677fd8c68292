"""Tune under a budget that plain fp16 misses: halfway, as a ratio, between its error and fp32's.

python benchmarks/rounding.py model=model.onnx data=samples.npz +dims.batch=8 [OVERRIDE...]
"""

import math
import sys
import time

import trtflow


def line(name, result):
    shares = result.conversion.arithmetic if result.conversion else {}
    point = result.benchmark.main
    print(
        f"{name}: {(point.gpu_ms or point.latency_ms).median:.3f} ms,"
        f" error {result.validation.error:.2g}, {shares.get('fp16', 0):.1%} of the arithmetic in fp16"
    )


def main(words):
    plain = trtflow.sweep(
        [*words, "precision=fp16,fp32", "validate.tolerance=1", "benchmark.seconds=0.1"], quiet=True
    )
    fp16, fp32 = plain
    line("plain fp16", fp16)
    line("fp32", fp32)
    budget = float(f"{math.sqrt(fp16.validation.error * fp32.validation.error):.2g}")
    start = time.perf_counter()
    tuned = trtflow.run(["pipeline=tune", *words, f"validate.tolerance={budget}"], quiet=True)
    line(f"tuned to {budget} in {time.perf_counter() - start:.0f} s", tuned)
    for key, value in tuned.description.facts.items():
        print(f"    {key}: {value}")
    kept = tuned.conversion.kept if tuned.conversion else ()
    print(f"    kept for their range: {sum('values reach' in each.reason for each in kept)}")


if __name__ == "__main__":
    main(sys.argv[1:])
