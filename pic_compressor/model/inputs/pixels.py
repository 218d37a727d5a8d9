"""Brings any image to upright 8-bit RGB, as a viewer would show it. Pillow is needed only once there is one."""

import sys
from typing import Any

import numpy as np
from transformers.utils import is_vision_available

if is_vision_available():
    from PIL import Image, ImageOps

MAX_PIXELS = 120_000_000
WHITES = (1, 255, 4095, 65535)  # of floats, and of 8, 12 and 16 bits, whatever holds them
LIGHT = 230  # what is drawn in no darker grey would vanish on white


def is_image(value: object) -> bool:
    return "PIL.Image" in sys.modules and isinstance(value, sys.modules["PIL.Image"].Image)


def check_pixels(image: Any, name: str = "The image") -> None:
    """From the header alone, for an image that has been opened and not decoded."""
    if not 0 < image.width * image.height <= MAX_PIXELS:
        raise ValueError(f"{name} has {image.width:,} × {image.height:,} pixels, and the limit is {MAX_PIXELS:,}.")


def to_rgb(image: Any, longest_side: int, name: str = "The image") -> Any:
    """A copy, shrunk to `longest_side` if it is larger."""
    check_pixels(image, name)
    try:
        image = ImageOps.exif_transpose(image)
    except (OSError, SyntaxError) as error:
        raise ValueError(f"{name} is damaged: {error}") from error
    if image.mode.startswith(("I", "F")):  # Pillow would clip these at 255
        levels = np.nan_to_num(np.asarray(image, dtype=np.float32), posinf=0, neginf=0)
        low, high = min(levels.min(), 0), next((white for white in WHITES if white >= levels.max()), levels.max())
        image = Image.fromarray(((levels - low) * (255 / (high - low))).round().astype(np.uint8))
    image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    image.thumbnail((longest_side, longest_side), Image.Resampling.LANCZOS)
    if image.mode == "RGB":
        return image
    shown = np.asarray(image.convert("L"))[np.asarray(image.getchannel("A")) > 0]
    ground = Image.new("RGBA", image.size, "black" if len(shown) and shown.min() >= LIGHT else "white")
    return Image.alpha_composite(ground, image).convert("RGB")
