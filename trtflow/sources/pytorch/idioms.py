"""Ordinary PyTorch code that tracing would fix to one size, or turn into what TensorRT lacks."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch.export import _patches
from torch.overrides import TorchFunctionMode


@contextlib.contextmanager
def any_length() -> Iterator[None]:
    """Else tracing unrolls an LSTM or GRU for its example's length. torch.onnx does the same."""
    with (
        _patches.register_lstm_while_loop_decomposition(),
        _patches.register_gru_while_loop_decomposition(),
    ):
        yield


def _length(sized: Any) -> Any:
    return sized.shape[0] if isinstance(sized, torch.Tensor) and sized.ndim else len(sized)


@contextlib.contextmanager
def any_batch(model: torch.nn.Module) -> Iterator[None]:
    """Python's `len` must give an int, so the files that define the model get another."""
    names = {kind.__module__ for each in model.modules() for kind in type(each).__mro__}
    own = (name for name in names if name.partition(".")[0] not in ("torch", "builtins"))
    scopes = [vars(sys.modules[name]) for name in own if name in sys.modules]
    scopes = [scope for scope in scopes if "len" not in scope]
    for scope in scopes:
        scope["len"] = _length
    try:
        yield
    finally:
        for scope in scopes:
            del scope["len"]


class FilledUnderMasks(TorchFunctionMode):
    """`x[mask] = 0` would be exported with NonZero."""

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.Tensor.__setitem__:
            target, mask, value = args
            if getattr(mask, "dtype", None) is torch.bool and isinstance(value, int | float):
                mask = mask[(..., *[None] * (target.ndim - mask.ndim))]
                if target.dtype is torch.bool:  # ONNX Runtime has no Where for booleans
                    target.copy_(target | mask if value else target & ~mask)
                else:
                    target.masked_fill_(mask, value)
                return None
        return function(*args, **kwargs or {})
