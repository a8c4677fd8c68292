"""Importing onnx-ir without SymPy, which takes longer than all the rest.

onnx-ir needs it only for arithmetic on named dimensions, and then gets it as usual.
"""

import importlib
import sys
from types import ModuleType
from typing import Any

_DEFERRED = ("sympy", "onnx_ir._symbolic_shapes")


class _Deferred(ModuleType):
    def __getattr__(self, name: str) -> Any:
        self.withdraw()
        return getattr(importlib.import_module(self.__name__), name)

    def withdraw(self) -> None:
        if sys.modules.get(self.__name__) is self:
            del sys.modules[self.__name__]


def import_onnx_ir() -> None:
    stand_ins = [_Deferred(name) for name in _DEFERRED if name not in sys.modules]
    importlib.import_module("onnx")
    sys.modules.update({each.__name__: each for each in stand_ins})
    try:
        importlib.import_module("onnx_ir")
    finally:
        for each in stand_ins:
            each.withdraw()
