"""An image file as 8-bit RGB."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from trtflow.system.errors import TrtflowError

_OVERSHOOT = 0.1


def _is_deep(image: Image.Image) -> bool:
    """Grey in 16 or 32 bits, which `convert` would clip at 255."""
    return image.mode.startswith(("I", "F"))


def white_of(paths: Sequence[Path]) -> float:
    """The value of white in the deep images. Their files don't say it, so the set's range must."""
    ranges, is_float = {}, False
    for path in paths:
        with suppress(Exception), Image.open(path) as image:  # `open_image` names a damaged one
            if _is_deep(image):
                values, is_float = np.asarray(image), is_float or image.mode == "F"
                ranges[path] = (float(values.min()), float(values.max()))
    low, high = (
        np.min([0, *(r[0] for r in ranges.values())]),
        np.max([0, *(r[1] for r in ranges.values())]),
    )
    if not is_float and low == 0 and high <= 255:
        return 255
    for white in (1, 255, 2**16 - 1):
        # Filters overshoot a little. Up to a quarter, it may be an image of fewer bits.
        fits = low >= -white * _OVERSHOOT and high <= white * (1 + _OVERSHOOT)
        if fits and (white == 1 or high > white / 4):
            return white
    raise TrtflowError(
        f"data: images such as {next(iter(ranges))} hold values from {low:g} to {high:g}, which does"
        " not tell which value is white.\n  Save them in 8 bits, or give arrays:  data=samples.npz"
    )


def open_image(path: Path, white: float) -> Image.Image:
    with Image.open(path) as stored:
        image = ImageOps.exif_transpose(stored)
        if _is_deep(image):
            values = np.rint(np.asarray(image) * (255 / white))
            image = Image.fromarray(values.clip(0, 255).astype(np.uint8))
        colours = image.convert("RGB")
        if image.has_transparency_data and (only := colours.getcolors(1)):
            # The picture is all in the alpha channel, which processors drop.
            paper = "white" if np.mean(only[0][1]) < 128 else "black"
            alpha = image.convert("RGBA").getchannel("A")
            return Image.composite(colours, Image.new("RGB", image.size, paper), alpha)
        return colours
