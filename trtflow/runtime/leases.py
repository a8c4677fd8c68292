"""Arrays in pinned memory that goes back to a pool once nothing refers to them."""

import threading
from collections import defaultdict
from typing import cast

import numpy as np

from trtflow.runtime import cuda

LEASE_FROM = 2**16  # below 64 KiB, a copy of an output costs less than a lease
KEEP_FROM = 2**18  # a smaller input is copied again anyway, to travel with its neighbours
_MOST_LENT_BYTES, _MOST_LENT_OF_A_SIZE, _MOST_WAITING_OF_A_SIZE = 2**29, 16, 320
_lock = threading.Lock()


class _Lease:
    """The base of arrays that sit in pinned memory. The last of them gives it back."""

    kept_address = 0

    def __init__(self, block: cuda.Pinned, home: list[cuda.Pinned]) -> None:
        self._block, self._home = block, home
        self.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": (block.size,),
            "data": (block.address, False),
        }

    def __del__(self) -> None:
        self._home.append(self._block)


_idle: defaultdict[int, list[cuda.Pinned]] = defaultdict(list)
_made: defaultdict[int, int] = defaultdict(int)


def kept(device: cuda.Device, array: np.ndarray) -> np.ndarray:
    """A copy of an input that waits. A large one is pinned, and so needs no further copy."""
    is_large = array.nbytes >= KEEP_FROM
    if not (lent := is_large and lease(device, array.nbytes, _MOST_WAITING_OF_A_SIZE)):
        return array.copy()
    cast(_Lease, lent[0].base).kept_address = lent[1]
    copy = np.ndarray(array.shape, array.dtype, lent[0])
    copy[...] = array
    return copy


def kept_address(array: np.ndarray) -> int:
    """Where an array that `kept` pinned is; 0 for any other."""
    owner = array.base.base if type(array.base) is np.ndarray else None
    return owner.kept_address if type(owner) is _Lease else 0


def lease(
    device: cuda.Device, size: int, most: int = _MOST_LENT_OF_A_SIZE
) -> tuple[np.ndarray, int] | None:
    """Pinned bytes that the caller may keep, and their address; None once too many are kept."""
    size = 1 << (size - 1).bit_length()
    with _lock:
        home = _idle[size]
        if home:
            block = home.pop()
        else:
            with device:
                if _made[size] >= most or not _make_room(size):
                    return None
                block = cuda.Pinned()
                block.reserve(size)
            _made[size] += 1
    return np.asarray(_Lease(block, home)), block.address


def _make_room(size: int) -> bool:
    def fits() -> bool:
        return size + sum(each * count for each, count in _made.items()) <= _MOST_LENT_BYTES

    for other, blocks in _idle.items():
        while blocks and size <= _MOST_LENT_BYTES and not fits():
            blocks.pop().close()
            _made[other] -= 1
    return fits()
