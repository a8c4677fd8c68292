"""A convolution with narrow groups, as one with fewer and wider groups.

The filters of neighbouring groups go on the diagonal of one, with zeros elsewhere. That is more
arithmetic, but TensorRT-RTX runs it several times faster.
"""

import numpy as np
import onnx_ir as ir

from trtflow.optimize.building import Builder, const
from trtflow.optimize.matching import NoMatch, convolution, require

ROOTS = ("Conv",)
_WIDTHS = range(32, 129, 8)


def replace(op: Builder, y: ir.Value, node: ir.Node) -> ir.Value:
    conv = convolution(y)
    count, width = conv.filters.shape[:2]
    require(conv.groups > 1 and 1 < width < 16, "it has no narrow groups")
    widths = [each for each in _WIDTHS if each % width == 0 and conv.channels % each == 0]
    if not widths:
        raise NoMatch("no wider group divides its channels")
    joined = widths[0] // width

    filters = np.zeros((count, joined, width, *conv.kernel), np.float32)
    places = np.arange(count) // (count // conv.groups) % joined
    filters[np.arange(count), places] = conv.filters
    return op.Conv(
        conv.x,
        const(op, filters.reshape(count, -1, *conv.kernel)),
        const(op, conv.bias),
        group=conv.groups // joined,
        strides=conv.strides,
        pads=conv.pads,
    )
