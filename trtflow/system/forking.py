"""What a forked child must not keep: its parent's workers, threads and their locks."""

import os
from collections.abc import Callable


def forget_after_fork(forget: Callable[[], None]) -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=forget)
