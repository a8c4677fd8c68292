"""Parsing an ONNX file without the bytes of its large weights, which are read when they are used.

Protobuf would copy them all twice, and most readers of a graph need none. A message is a run of
fields, and parsing those one after another gives the same message, so some can be left out.
"""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError, Message

_FEWEST_BYTES = 2**16
_FLOATS = (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16)
_IN_THE_FILE = "\0"  # as an external tensor's location, which no other file can have
_VARINT, _SIZED, _FIXED_SIZES = 0, 2, {1: 8, 5: 4}  # protobuf's wire types


def parse(path: Path, location: str = _IN_THE_FILE) -> onnx.ModelProto:
    """The large weights look external, until the model that is made of it goes to `attach`."""
    model = onnx.ModelProto()
    with path.open("rb") as file:
        for graph in _parse_but_large("graph", model, file, range(path.stat().st_size)):
            for initializer in _parse_but_large("initializer", model.graph, file, graph):
                tensor = model.graph.initializer.add()
                for raw in list(_parse_but_large("raw_data", tensor, file, initializer)):
                    if tensor.data_type in _FLOATS and tensor.data_location != tensor.EXTERNAL:
                        _leave_in_the_file(tensor, raw, location)
                    else:
                        tensor.raw_data = _read(file, raw)
    return model


def as_external(path: Path) -> bytes:
    """The model, with its own file as the external one that holds its large weights."""
    return parse(path, path.name).SerializeToString()


def _leave_in_the_file(tensor: onnx.TensorProto, raw: range, location: str) -> None:
    tensor.data_location = tensor.EXTERNAL
    del tensor.external_data[:]
    for key, value in (("location", location), ("offset", raw.start), ("length", len(raw))):
        tensor.external_data.add(key=key, value=str(value))


def attach(model: ir.Model, path: Path) -> ir.Model:
    for value in model.graph.initializers.values():
        tensor = value.const_value
        if isinstance(tensor, ir.ExternalTensor) and tensor.location == _IN_THE_FILE:
            read = functools.partial(_read_tensor, path.absolute(), tensor)
            value.const_value = ir.LazyTensor(read, tensor.dtype, tensor.shape, name=tensor.name)
    return model


def _read_tensor(path: Path, tensor: ir.ExternalTensor) -> ir.Tensor:
    raw = np.fromfile(path, np.uint8, tensor.length or 0, offset=tensor.offset or 0)
    return ir.Tensor(raw.view(tensor.dtype.numpy()).reshape(tensor.shape.numpy()))


def _parse_but_large(name: str, message: Message, file: BinaryIO, span: range) -> Iterator[range]:
    """Parse these bytes into the message, but give the place of each large field of this name."""
    wanted = message.DESCRIPTOR.fields_by_name[name].number << 3 | _SIZED
    parsed = start = span.start
    while start < span.stop:
        tag, content = _field_at(file, start)
        if content.stop > span.stop:
            raise DecodeError("a field is cut short")
        if tag == wanted and len(content) >= _FEWEST_BYTES:
            message.MergeFromString(_read(file, range(parsed, start)))
            yield content
            parsed = content.stop
        start = content.stop
    message.MergeFromString(_read(file, range(parsed, span.stop)))


def _field_at(file: BinaryIO, start: int) -> tuple[int, range]:
    file.seek(start)
    tag = _varint(file)
    if (kind := tag & 7) == _SIZED:
        size = _varint(file)
    elif kind == _VARINT:
        _varint(file)
        size = 0
    elif (size := _FIXED_SIZES.get(kind, 0)) == 0:
        raise DecodeError("ONNX has no such field")
    return tag, range(file.tell(), file.tell() + size)


def _varint(file: BinaryIO) -> int:
    """Seven bits a byte, the lowest first, up to a byte whose top bit is clear."""
    number = 0
    for shift in range(0, 70, 7):
        if not (byte := file.read(1)):
            break
        number |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return number
    raise DecodeError("a number is cut short")


def _read(file: BinaryIO, span: range) -> bytes:
    file.seek(span.start)
    return file.read(len(span))
