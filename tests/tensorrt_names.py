"""Prints what trtflow asks of TensorRT's bindings, and they lack: `tensorrt_names.py MODULE`."""

import ast
import importlib
import json
import sys
from pathlib import Path

SOURCE = Path(__file__).parents[1] / "trtflow/backends/tensorrt"
# The class of a variable or attribute, by its name; where needed, in one file or function only.
CLASSES = {
    "config": "IBuilderConfig",
    "builder": "Builder",
    "network": "INetworkDefinition",
    "parser": "OnnxParser",
    "_runtime": "Runtime",
    "inspector": "EngineInspector",
    "get_plugin_registry()": "IPluginRegistry",
    "features": "PreviewFeature",
    ("builder.py", "native"): "IOptimizationProfile",
    ("builder.py", "tensor"): "ITensor",
    ("parser.py", "error"): "ParserError",
    ("tensors", "tensor"): "ITensor",
    ("timing_cache.py", "stored"): "ITimingCache",
    ("engine.py", "_native"): "IExecutionContext",
    ("engine.py", "native"): "IExecutionContext",
    ("layers", "context"): "IExecutionContext",
    ("can_capture", "context"): "IExecutionContext",
    ("NativeEngine", "engine"): "ICudaEngine",
    ("NativeEngine", "_engine"): "ICudaEngine",
    ("library.py", "engine"): "ICudaEngine",
    ("create_context", "config"): "IRuntimeConfig",
}
# Those that the code looks up by a string.
SPELLED = {
    "BuilderFlag": "TF32 SPARSE_WEIGHTS REFIT VERSION_COMPATIBLE GPU_FALLBACK FP16 PREFER_PRECISION_CONSTRAINTS",
    "IBuilderConfig": "max_aux_streams builder_optimization_level",
    "HardwareCompatibilityLevel": "AMPERE_PLUS SAME_COMPUTE_CAPABILITY",
    "ExecutionContextAllocationStrategy": "STATIC ON_PROFILE_CHANGE USER_MANAGED",
    "NetworkDefinitionCreationFlag": "STRONGLY_TYPED",
}


def last_name(tree):
    if isinstance(tree, ast.Call):
        return f"{last_name(tree.func)}()"
    return getattr(tree, "attr", None) or getattr(tree, "id", None)


def dotted(tree, scopes):
    """An attribute as a path from the module, if it is TensorRT's."""
    if not isinstance(tree, ast.Attribute):
        return None
    owner = last_name(tree.value)
    if owner == "trt":
        return tree.attr
    keys = [*((scope, owner) for scope in reversed(scopes)), owner]
    found = next((CLASSES[key] for key in keys if key in CLASSES), None)
    if not found and isinstance(tree.value, ast.Attribute):  # as in trt.BuilderFlag.REFIT
        found = dotted(tree.value, scopes) if tree.value.attr[0].isupper() else None
    return found and f"{found}.{tree.attr}"


def uses(tree, scopes):
    """Each name, with the keywords that it is called with."""
    if isinstance(tree, ast.ClassDef | ast.FunctionDef):
        scopes = [*scopes, tree.name]
    if name := dotted(tree, scopes):
        yield name, []
    if isinstance(tree, ast.Call) and (name := dotted(tree.func, scopes)):
        yield name, [keyword.arg for keyword in tree.keywords]
    for child in ast.iter_child_nodes(tree):
        yield from uses(child, scopes)


def main(module):
    found = [(f"{kind}.{name}", []) for kind, names in SPELLED.items() for name in names.split()]
    for file in SOURCE.glob("*.py"):
        found += uses(ast.parse(file.read_text()), [file.name])
    bindings, lacking = importlib.import_module(module), set()
    for name, keywords in found:
        item = bindings
        for part in name.split("."):
            item = getattr(item, part, None)
        if item is None or not all(f"{keyword}:" in item.__doc__ for keyword in keywords):
            lacking.add(name)
    print(json.dumps({"used": len(dict(found)), "lacking": sorted(lacking)}))


if __name__ == "__main__":
    main(sys.argv[1])
