"""Running a graph on ONNX Runtime's CPU provider."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime as ort

from trtflow.config.precisions import FP32, precision_named
from trtflow.system.errors import CannotRun, OutOfResources, TrtflowError, lacks_memory

_WEIGHTS_FOLDER = "session.model_external_initializers_file_folder_path"


class Session:
    def __init__(
        self,
        model: Path | bytes,
        *,
        optimize: bool = True,
        timed: bool = False,
        precision: str = FP32,
    ) -> None:
        try:
            self.session = _open(model, partial(_options, optimize, timed, precision))
        except Exception as error:
            raise _failure("load", error) from None
        self._outputs = [output.name for output in self.session.get_outputs()]

    def __call__(self, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        # NumPy's bfloat16 can't cross into ONNX Runtime; a rounding session takes float32 for it.
        inputs = {k: v.astype(np.float32) if v.dtype.kind == "V" else v for k, v in inputs.items()}
        try:
            return dict(zip(self._outputs, self.session.run(None, dict(inputs)), strict=True))
        except Exception as error:
            raise _failure("run", error) from None


def _options(optimize: bool, timed: bool, precision: str, fuses: bool) -> ort.SessionOptions:
    options = ort.SessionOptions()
    options.log_severity_level = 4
    if not timed:
        # A check runs once a shape: holding memory or spinning only slows what runs beside it.
        options.enable_cpu_mem_arena = False
        options.enable_mem_pattern = False
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    # fp8's Q/DQ is taken for int8's: fused into kernels that refuse it, and a Relu is dropped.
    is_mistaken = (row := precision_named(precision)).is_quantized and not row.on_cpu
    if is_mistaken or not fuses:
        options.add_session_config_entry("session.disable_quant_qdq", "1")
    if is_mistaken:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    if not optimize:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.execution_order = ort.ExecutionOrder.PRIORITY_BASED  # the order of the file
    # On an x86 CPU without VNNI, the usual int8 kernels saturate and give wrong sums.
    options.add_session_config_entry("session.x64quantprecision", str(int(fuses)))
    return options


def _open(
    model: Path | bytes, options_for: Callable[[bool], ort.SessionOptions]
) -> ort.InferenceSession:
    options = options_for(True)
    try:
        return ort.InferenceSession(model, options, ["CPUExecutionProvider"])
    except Exception as error:
        problem = str(error)
        if "Batchwise recurrent" in problem:
            from trtflow.graph.time_major import time_major

            if isinstance(model, Path):
                options.add_session_config_entry(_WEIGHTS_FOLDER, str(model.parent))
            return ort.InferenceSession(time_major(model), options, ["CPUExecutionProvider"])
        if "replace the existing tensor" not in problem:
            raise
    # ONNX Runtime 1.32 can't prepare a weight that two nodes share for the exact kernels.
    return ort.InferenceSession(model, options_for(False), ["CPUExecutionProvider"])


def _failure(action: str, error: Exception) -> TrtflowError:
    reason = " ".join(str(error).split())[:600]
    if isinstance(error, MemoryError) or lacks_memory(reason):
        return OutOfResources(
            f"ONNX Runtime is out of memory. Free some, or use smaller shapes: {reason}"
        )
    return CannotRun(f"ONNX Runtime can't {action} the model: {reason}")
