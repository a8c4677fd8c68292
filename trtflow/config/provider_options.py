"""The options of ONNX Runtime's TensorRT provider, as trtflow's settings."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from trtflow.system.errors import TrtflowError, unknown

_BUILD, _CONVERT = "stages.build.", "stages.convert."
OPTIONS: dict[str, tuple[type, str]] = {
    "device_id": (int, "device"),
    "has_user_compute_stream": (bool, "stream"),
    "user_compute_stream": (int, "stream"),
    "trt_max_partition_iterations": (int, "partition.max_iterations"),
    "trt_min_subgraph_size": (int, "partition.min_subgraph_size"),
    "trt_dump_subgraphs": (bool, "partition.dump_subgraphs"),
    "trt_max_workspace_size": (int, _BUILD + "workspace"),
    "trt_fp16_enable": (bool, "precision"),
    "trt_int8_enable": (bool, "precision"),
    "trt_int8_calibration_table_name": (str, _CONVERT + "table"),
    "trt_int8_use_native_calibration_table": (bool, _CONVERT + "native_table"),
    "trt_dla_enable": (bool, _BUILD + "dla_core"),
    "trt_dla_core": (int, _BUILD + "dla_core"),
    "trt_engine_cache_enable": (bool, "cache.enabled"),
    "trt_engine_cache_path": (str, "cache.dir"),
    "trt_engine_decryption_enable": (bool, "encryption.library"),
    "trt_engine_decryption_lib_path": (str, "encryption.library"),
    "trt_force_sequential_engine_build": (bool, "jobs"),
    "trt_profile_min_shapes": (str, "shapes.min"),
    "trt_profile_opt_shapes": (str, "shapes.opt"),
    "trt_profile_max_shapes": (str, "shapes.max"),
}
_OTHERS = {  # of the provider's later options
    "trt_bf16_enable": "precision=bf16",
    "trt_builder_optimization_level": "build.optimization_level",
    "trt_auxiliary_streams": "build.max_aux_streams",
    "trt_sparsity_enable": "build.sparsity",
    "trt_timing_cache_enable": "build.timing_cache",
    "trt_timing_cache_path": "build.timing_cache",
    "trt_engine_hw_compatible": "build.hardware_compatibility",
    "trt_extra_plugin_lib_paths": "tensorrt.plugins",
    "trt_layer_norm_fp32_fallback": "convert.fp32",
}
# A switch, the option that it turns on, and that option's value if it is left out.
_SWITCHES = {
    "has_user_compute_stream": ("user_compute_stream", None),
    "trt_dla_enable": ("trt_dla_core", 0),
    "trt_engine_decryption_enable": ("trt_engine_decryption_lib_path", None),
}


def translate(given: Mapping[str, Any], current: Callable[[str], Any]) -> dict[str, Any]:
    """Settings by dotted key. `current` gives what the user has set a key to otherwise, or None."""
    options = {
        name: _typed(name, value) for name, value in given.items() if value not in (None, "")
    }
    wanted: dict[str, tuple[str, Any]] = {}

    def want(name: str, value: Any, key: str | None = None) -> None:
        wanted[key or OPTIONS[name][1]] = (name, value)

    for switch, (detail, default) in _SWITCHES.items():
        on, value = options.pop(switch, None), options.pop(detail, default)
        if on and value is None:
            raise TrtflowError(f"ort.{switch} needs ort.{detail}.")
        if on or (on is None and value and switch == "has_user_compute_stream"):
            want(detail, value)
        elif value:
            raise TrtflowError(f"ort.{detail} has no effect without ort.{switch}=true.")
        elif on is False:
            want(switch, None)
    fp16, int8 = options.pop("trt_fp16_enable", None), options.pop("trt_int8_enable", None)
    if int8:
        want("trt_int8_enable", "int8")
        want("trt_fp16_enable", "fp16" if fp16 else "fp32", _CONVERT + "around")
    elif fp16:
        want("trt_fp16_enable", "fp16")
    for name, on, precision in (
        ("trt_fp16_enable", fp16, "fp16"),
        ("trt_int8_enable", int8, "int8"),
    ):
        if on is False and str(current("precision")).lower() == precision:
            raise TrtflowError(f"ort.{name}=false contradicts precision={precision}.")
    if options.pop("trt_force_sequential_engine_build", None):
        want("trt_force_sequential_engine_build", 1)
    if options.get("trt_max_workspace_size") == 0:  # to the provider, that is no limit
        options["trt_max_workspace_size"] = None
    if table := options.get("trt_int8_calibration_table_name"):  # the provider looks in its cache
        options["trt_int8_calibration_table_name"] = str(
            Path(options.get("trt_engine_cache_path", "")) / table
        )
    if profiles := _several_profiles(options):
        want("trt_profile_opt_shapes", profiles, "profiles")
    for name, value in options.items():
        want(name, value)
    for key, (name, value) in wanted.items():
        if (other := current(key)) not in (None, []) and not _same(other, value):
            raise TrtflowError(
                f"ort.{name} sets {key} to {value}, which contradicts {key}={other}."
            )
    settings = {key: value for key, (_, value) in wanted.items() if value is not None}
    if (
        any(key.startswith("partition.") for key in settings)
        and current("partition.enabled") is None
    ):
        settings["partition.enabled"] = True
    return settings


def _typed(name: str, value: Any) -> Any:
    if name in _OTHERS:
        raise TrtflowError(f"ort.{name} is not taken. Its nearest setting is {_OTHERS[name]}")
    if name not in OPTIONS:
        raise TrtflowError(unknown("provider option", name, OPTIONS))
    try:
        return TypeAdapter(OPTIONS[name][0]).validate_python(value)
    except ValueError:
        raise TrtflowError(
            f"ort.{name}={value!r} is not of type {OPTIONS[name][0].__name__}."
        ) from None


def _same(other: Any, value: Any) -> bool:
    from pydantic import ByteSize

    if (
        type(value) is int
        and isinstance(other, str)
        and re.fullmatch(r"[\d.]+\s*[kmgt]i?b", other, re.I)
    ):
        other = int(TypeAdapter(ByteSize).validate_python(other))
    return bool(other == value or (isinstance(other, str) and other.lower() == value))


def _several_profiles(options: dict[str, Any]) -> list[dict[str, Any]]:
    """The provider spells a second profile by naming each input again."""
    profiles: list[dict[str, Any]] = []
    for corner in ("min", "opt", "max"):
        seen: list[str] = []
        for item in filter(None, options.get(f"trt_profile_{corner}_shapes", "").split(",")):
            name = item.rpartition(":")[0].strip()
            if seen.count(name) == len(profiles):
                profiles.append({"shapes": {}})
            profiles[seen.count(name)]["shapes"].setdefault(corner, []).append(item)
            seen.append(name)
    if len(profiles) < 2:
        return []
    for corner in ("min", "opt", "max"):
        options.pop(f"trt_profile_{corner}_shapes", None)
    return profiles
