"""A convolution on an image's few channels, with more channels in their place.

At stride 2, each 2x2 block of pixels becomes one pixel with four times the channels, and a filter of
k taps becomes one of about k/2 taps at stride 1. Zeros then fill the channels up for the tensor cores.
"""

import numpy as np
import onnx_ir as ir

from trtflow.optimize.building import Builder, const, in_blocks, ints, sizes
from trtflow.optimize.matching import Convolution, convolution, require

ROOTS = ("Conv",)
_MOST_FAST_FILTERS = 32  # up to there, TensorRT-RTX has a fast kernel for few channels


def replace(op: Builder, y: ir.Value, node: ir.Node) -> ir.Value:
    conv = convolution(y)
    require(conv.groups == 1 and conv.channels <= 4, "it has channels enough")
    require(conv.strides in ((1, 1), (2, 2)) and min(conv.kernel) > 1, "it is no stem")
    require(len(conv.filters) > _MOST_FAST_FILTERS, "it is fast as it is")

    image, filters, pads = conv.x, conv.filters, list(conv.pads)
    if conv.strides == (2, 2):
        image, filters, pads = _space_to_depth(op, conv)
    spare = (32 if conv.strides == (2, 2) and min(conv.kernel) > 4 else 16) - filters.shape[1]
    image = op.Pad(image, ints(op, 0, 0, 0, 0, 0, spare, 0, 0))
    filters = np.pad(filters, [(0, 0), (0, spare), (0, 0), (0, 0)])
    return op.Conv(image, const(op, filters), const(op, conv.bias), pads=pads)


def _space_to_depth(op: Builder, conv: Convolution) -> tuple[ir.Value, np.ndarray, list[int]]:
    # Zero taps put the filter's ends on the edges of blocks.
    before = [pad % 2 for pad in conv.pads[:2]]
    after = [(first + taps) % 2 for first, taps in zip(before, conv.kernel, strict=True)]
    filters = np.pad(conv.filters, [(0, 0), (0, 0), *zip(before, after, strict=True)])
    count, channels, high, wide = filters.shape
    filters = filters.reshape(count, channels, high // 2, 2, wide // 2, 2)
    filters = filters.transpose(0, 1, 3, 5, 2, 4).reshape(count, -1, high // 2, wide // 2)

    starts = [(pad + 1) // 2 for pad in conv.pads[:2]]
    ends = [pad + taps for pad, taps in zip(conv.pads[2:], after, strict=True)]
    image, ends = _evened(op, conv.x, ends)
    blocks = op.Transpose(in_blocks(op, image, channels, (2, 2)), perm=[0, 1, 3, 5, 2, 4])
    shape = op.Concat(ints(op, 0, 4 * channels), sizes(op, blocks, 4, 6), axis=0)
    return op.Reshape(blocks, shape), filters, [*starts, *ends]


def _evened(op: Builder, x: ir.Value, ends: list[int]) -> tuple[ir.Value, list[int]]:
    """The image with even sides, and the blocks of zeros that must follow it.

    Together they hold all whole blocks of the image followed by `ends` zeros.
    """
    blocks = [max(end - 1, 0) // 2 for end in ends]
    zeros = (end - 2 * count for end, count in zip(ends, blocks, strict=True))
    size, two = sizes(op, x, 2, 4), ints(op, 2)
    even = op.Mul(op.Div(op.Add(size, ints(op, *zeros)), two), two)
    added = op.Concat(ints(op, 0, 0, 0, 0, 0, 0), op.Sub(even, size), axis=0)
    return op.Pad(x, added), blocks
