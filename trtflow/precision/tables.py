"""Calibration tables: each tensor's largest magnitude, in TensorRT's and ONNX Runtime's formats."""

import codecs
import json
import math
import struct
from collections.abc import Mapping
from pathlib import Path

from trtflow.config.precisions import precision_named
from trtflow.system.errors import TrtflowError

FILE = "calibration.cache"


def write(peaks: Mapping[str, float]) -> str:
    """TensorRT's own format: a header, then each scale as the bits of a float."""
    lines = [f"{name}: {struct.pack('>f', peak / 127).hex()}" for name, peak in peaks.items()]
    return "\n".join(["TRT-100000-MinMaxCalibration", *lines, ""])


def read(path: Path, native: bool | None = None) -> dict[str, float]:
    """`native` insists on TensorRT's format, or on one of ONNX Runtime's three."""
    try:
        content = path.read_bytes()
        if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            raise ValueError("it is in UTF-16. Save it as UTF-8.")
        peaks = _flatbuffers(content) if b"\0" in content[:8] else None
        text = "" if peaks is not None else content.decode("utf-8-sig").strip()
        is_native = text.startswith("TRT-")
        if peaks is None:
            peaks = _json(text) if text.startswith("{") else _lines(text, is_native)
        if not peaks or not all(math.isfinite(peak) for peak in peaks.values()):
            raise ValueError("it has no ranges, or one that is not finite")
    except (
        OSError,
        ValueError,
        KeyError,
        TypeError,
        IndexError,
        AttributeError,
        struct.error,
    ) as error:
        raise TrtflowError(f"cannot read the calibration table {path}: {error}") from None
    if native not in (None, is_native):
        raise TrtflowError(f"{path} is {'' if is_native else 'not '}in TensorRT's native format.")
    return {name: abs(peak) for name, peak in peaks.items()}


def _lines(text: str, native: bool) -> dict[str, float]:
    peaks = {}
    for line in filter(str.strip, text.splitlines()[native:]):
        name, value = line.strip().rsplit(":" if native else None, 1)
        value = value.strip()
        if native and len(value) != 8 and value != "0":
            raise ValueError(f'the scale of "{name}" is cut short: {value}')
        peaks[name] = (
            struct.unpack(">f", bytes.fromhex(value.zfill(8)))[0] * 127 if native else float(value)
        )
    return peaks


def _json(text: str) -> dict[str, float]:
    def number(value: object) -> float:
        value = value["data"] if isinstance(value, dict) else value
        return abs(float(value[0] if isinstance(value, list) else value))  # type: ignore[arg-type]

    tree = json.loads(text)
    return {
        name: max(
            map(number, (ends["lowest"], ends["highest"]) if isinstance(ends, dict) else ends)
        )
        for name, ends in (tree["data"] if tree.get("CLS") else tree).items()
    }


def _flatbuffers(content: bytes) -> dict[str, float]:
    from onnxruntime.quantization.CalTableFlatBuffers.TrtTable import TrtTable

    table = TrtTable.GetRootAs(content, 0)
    entries = map(table.Dict, range(table.DictLength()))
    return {entry.Key().decode(): float(entry.Value()) for entry in entries}


def under_both_names(peaks: Mapping[str, float], originals: Mapping[str, str]) -> dict[str, float]:
    """For a rewritten graph, so that a table serves it and the original alike."""
    old = {original: peaks[name] for name, original in originals.items() if name in peaks}
    new = {name: peaks[original] for name, original in originals.items() if original in peaks}
    return old | new | dict(peaks)


def require_ranges(precision: str, data: str | None, table: object) -> None:
    if precision_named(precision).is_quantized and not (data or table):
        raise TrtflowError(f"{precision} is calibrated on real samples:  data=samples.npz")
