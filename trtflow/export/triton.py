"""Writing a model into a Triton repository."""

import json
import shlex
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from trtflow import backends
from trtflow.artifacts import Engine, Manifest, Tensor
from trtflow.export import shipping
from trtflow.records.manifest import copy_engine
from trtflow.system import files
from trtflow.system.errors import TrtflowError, listed

_TYPES = {"float16": "FP16", "float32": "FP32", "float64": "FP64", "bool": "BOOL"}
_TYPES |= {f"{u}int{bits}": f"{u}int{bits}".upper() for u in ("", "u") for bits in (8, 16, 32, 64)}
_BATCHER = "dynamic_batching { }"
_MODEL_PY = '''\
"""Runs the engine in this folder through trtflow's runtime, which is here too."""

import sys
from pathlib import Path

import triton_python_backend_utils as triton

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE / "code"))


class TritonPythonModel:
    def initialize(self, args):
        from trtflow_loader import load

        plugins = sorted(HERE.glob("plugins/*/*"), key=lambda path: int(path.parent.name))
        self.engine = load(HERE, device=int(args["model_instance_device_id"]), plugins=plugins)

    def execute(self, requests):
        # All are submitted first, so that they can run as one batch. Each fails alone.
        futures = [self.engine.submit(self.inputs_of(request)) for request in requests]
        return [self.respond(future) for future in futures]

    def inputs_of(self, request):
        inputs = {}
        for tensor in self.engine.inputs:
            array = triton.get_input_tensor_by_name(request, tensor.name).as_numpy()
            inputs[tensor.name] = array if tensor.shape else array.reshape(())
        return inputs

    def respond(self, future):
        try:
            outputs = future.result()
        except Exception as error:
            return triton.InferenceResponse([], error=triton.TritonError(str(error)))
        return triton.InferenceResponse(
            [triton.Tensor(name, array.reshape(array.shape or 1)) for name, array in outputs.items()]
        )

    def finalize(self):
        self.engine.close()
'''


def backend_for(manifest: Manifest) -> str:
    """Triton's own backends read neither RTX's plans nor scalars; its Python backend runs both."""
    scalars = any(not tensor.shape for tensor in (*manifest.inputs, *manifest.outputs))
    own = backends.named(manifest.backend).triton_backend(manifest)
    return own if own and manifest.is_plain and not scalars else "python"


def export(
    engine: Engine, repository: Path, name: str, plugins: Sequence[Path] = ()
) -> dict[str, str]:
    manifest, home = engine.manifest, repository / name
    copies = _plugin_copies(manifest, plugins)
    backend, written = backend_for(manifest), home / "config.pbtxt"
    text = written.read_text("utf-8") if written.exists() else config(manifest, name)
    # A config that does not batch is right for any engine.
    if text not in (config(manifest, name), config(replace(manifest, batching=None), name)):
        raise TrtflowError(
            f"{written} is another config, which the versions there may need.\n"
            "  Choose another export.name, or move that folder away."
        )
    home.mkdir(parents=True, exist_ok=True)
    staged = Path(tempfile.mkdtemp(prefix=".", dir=home))  # a polling Triton sees whole versions
    try:
        file_name = "model.plan" if backend == "tensorrt" else backends.file_name(manifest)
        copy_engine(engine, staged / file_name)
        for place, source in copies.items():
            files.copy(source, staged / place)
        if backend == "python":
            shipping.copy_runtime(staged / "code")
            (staged / "model.py").write_text(_MODEL_PY)
            (staged / "requirements.txt").write_text(
                "\n".join(shipping.requirements(manifest)) + "\n"
            )
        staged.chmod(home.stat().st_mode)
        number = 1 + max(
            (int(old.name) for old in home.iterdir() if old.name.isdecimal()), default=0
        )
        files.write_text(written, text)
        version = staged.rename(home / str(number))
    finally:
        shutil.rmtree(staged, ignore_errors=True)
    facts = {"model": str(version), "Triton backend": backend, "needs": str(manifest.library)}
    obstacle = _obstacle_to_batching(manifest) or "the repository's config has none"
    facts["dynamic batching"] = "on" if text.endswith(_BATCHER + "\n") else f"off: {obstacle}"
    if backend == "python":
        facts["in Triton's Python"] = shlex.join(
            ["pip", "install", "-r", str(version / "requirements.txt")]
        )
    serve = ["tritonserver", f"--model-repository={repository}"]
    if backend == "tensorrt" and manifest.build.get("version_compatible"):
        facts["needs"] += " or later"
        serve.append("--backend-config=tensorrt,version-compatible=true")
    if backend == "tensorrt" and copies:
        paths = ";".join(str(version / place) for place in copies)
        serve.append(f"--backend-config=tensorrt,plugins={paths}")
    return facts | {"serve": shlex.join(serve)}


def _plugin_copies(manifest: Manifest, given: Sequence[Path]) -> dict[str, Path]:
    """By their places in a version's folder, which keep the order of loading.

    The manifest has only their names: a record does not get to choose the code that is shipped.
    """
    needed = manifest.build.get("plugins")
    if not (isinstance(needed, list) and needed):
        return {}
    names = [path.name for path in given]
    if lacking := [name for name in needed if name not in names]:
        raise TrtflowError(
            f"this engine was built with the plugins {listed(lacking)}, which Triton needs too.\n"
            "  Say where they are:  'tensorrt.plugins=[PATH]'"
        )
    return {f"plugins/{number}/{path.name}": path.expanduser() for number, path in enumerate(given)}


def config(manifest: Manifest, name: str) -> str:
    backend = backend_for(manifest)
    merges = not _obstacle_to_batching(manifest)
    batch = (
        _max_batch(manifest) if merges or (backend != "python" and _names_batch(manifest)) else 0
    )
    lines = [f"name: {_quoted(name)}", f'backend: "{backend}"', f"max_batch_size: {batch}"]
    for tensor in manifest.inputs:
        # The Python backend gets each request as it came, so their lengths may differ.
        is_ragged = batch and backend == "python" and -1 in tensor.shape[1:]
        ragged = " allow_ragged_batch: true" if is_ragged else ""
        lines.append(f"input {{ {_tensor(tensor, backend, batch)}{ragged} }}")
    lines += [f"output {{ {_tensor(tensor, backend, batch)} }}" for tensor in manifest.outputs]
    group = "kind: KIND_GPU" if backends.named(manifest.backend).uses_gpu else "kind: KIND_CPU"
    if backend == "tensorrt":
        group += f" profile: {json.dumps([str(index) for index in range(len(manifest.profiles))])}"
        if (core := manifest.build.get("dla_core")) is not None:
            group += f" secondary_devices {{ kind: KIND_NVDLA device_id: {int(str(core))} }}"
    lines.append(f"instance_group {{ {group} }}")
    if merges:
        lines.append(_BATCHER)
    return "\n".join(lines) + "\n"


def _obstacle_to_batching(manifest: Manifest) -> str | None:
    if not (manifest.batching and manifest.batching.rows):
        return "its rows have not been shown to be independent"
    if not _max_batch(manifest):
        return "that takes a batch from 1 up in every profile, and another axis in every tensor"
    return None


def _names_batch(manifest: Manifest) -> bool:
    leading = {tensor.dims[0] for tensor in (*manifest.inputs, *manifest.outputs)}
    return len(leading) == 1 and "batch" in str(leading.pop()).lower()


def _max_batch(manifest: Manifest) -> int:
    """For an engine whose tensors all lead with the batch; 0 if Triton can't take it as one."""
    if any(len(tensor.shape) < 2 for tensor in (*manifest.inputs, *manifest.outputs)):
        return 0
    ranges = [profile.ranges[0] for profile in manifest.profiles]
    most = max(each.max[0] for each in ranges)
    return most if all(each.min[0] <= 1 and each.max[0] == most for each in ranges) else 0


def _tensor(tensor: Tensor, backend: str, batch: int) -> str:
    types = _TYPES | ({"bfloat16": "BF16"} if backend == "tensorrt" else {})
    if tensor.dtype not in types:
        raise TrtflowError(
            f"Triton's {backend} backend can't pass \"{tensor.name}\", a {tensor.dtype}."
        )
    dims = list(tensor.shape[1:] if batch else tensor.shape) or [1]
    text = f"name: {_quoted(tensor.name)} data_type: TYPE_{types[tensor.dtype]} dims: {dims}"
    return text + (
        " is_shape_tensor: true" if tensor.is_shape_tensor and backend == "tensorrt" else ""
    )


def _quoted(text: str) -> str:
    from google.protobuf.text_encoding import CEscape

    return f'"{CEscape(text.encode(), False)}"'
