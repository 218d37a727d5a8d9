"""Brings any image to upright 8-bit RGB, as a viewer would show it. Pillow is needed only once there is one."""

import math
import struct
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
from transformers.utils import is_vision_available

if is_vision_available():
    from PIL import ExifTags, Image, ImageOps

MAX_PIXELS = 120_000_000
WHITES = (1, 255, 4095, 65535)  # of floats, and of 8, 12 and 16 bits, whatever holds them
LIGHT = 230  # what is drawn in no darker grey would vanish on white
STRIP_PIXELS = 2_000_000  # so many are converted at a time
TALL = 2.5  # an image more times as tall as it is wide is read in parts
PART_HEIGHT = 2  # times its width, which fills two columns of tiles
MAX_PARTS = 12
OVERLAP = 0.04  # of a part's height, so that a line of text at its edge is whole in one of two parts


class TooManyPixels(ValueError):
    """An image is past the limit, or has no pixels at all."""


def is_image(value: object) -> bool:
    return "PIL.Image" in sys.modules and isinstance(value, sys.modules["PIL.Image"].Image)


def check_pixels(image: Any, name: str = "The image") -> None:
    """From the header alone, for an image that has been opened and not decoded."""
    if not 0 < image.width * image.height <= MAX_PIXELS:
        raise TooManyPixels(f"{name} has {image.width:,} × {image.height:,} pixels, and the limit is {MAX_PIXELS:,}.")


def count_parts(width: int, height: int, longest_side: int) -> int:
    """In how many parts an image is read, each of which the model shrinks to `longest_side`."""
    is_tall = height > max(TALL * width, longest_side)
    return max(height // max(PART_HEIGHT * width, longest_side), 2) if is_tall else 1


def cut(image: Any, count: int) -> list[Any]:
    """Parts of one size, from the top, that overlap a little."""
    height = min(math.ceil(image.height / count * (1 + OVERLAP)), image.height)
    tops = np.linspace(0, image.height - height, count).round().astype(int).tolist()
    return [image.crop((0, top, image.width, top + height)) for top in tops]


def to_rgb(image: Any, longest_side: int, name: str = "The image") -> Any:
    """A copy, shrunk to `longest_side` if it is larger. A tall one may have that for each of its parts."""
    check_pixels(image, name)
    try:
        image.load()
    except (OSError, SyntaxError) as error:
        raise ValueError(f"{name} is damaged: {error}") from error
    orientation = _orientation(image)
    width, height = image.size[::-1] if orientation > 4 else image.size
    longest_side *= count_parts(width, height, longest_side)
    image = _reduced(image, max(max(image.size) // longest_side, 1))
    image.thumbnail((longest_side, longest_side), Image.Resampling.LANCZOS)
    image.getexif()[ExifTags.Base.Orientation] = orientation  # this tag alone: Pillow fails to rewrite odd ones
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode == "RGB":
        return image
    shown = np.asarray(image.convert("L"))[np.asarray(image.getchannel("A")) > 0]
    ground = Image.new("RGB", image.size, "black" if len(shown) and shown.min() >= LIGHT else "white")
    ground.paste(image, mask=image)
    return ground


def _orientation(image: Any) -> int:
    """EXIF's number for how to turn the image. As in a viewer, one whose EXIF is broken is not turned."""
    try:
        orientation = image.getexif().get(ExifTags.Base.Orientation)
    except (OSError, SyntaxError, TypeError, ValueError, struct.error):
        return 1
    return int(orientation) if orientation in range(1, 9) else 1


def _reduced(image: Any, factor: int) -> Any:
    """In RGB or RGBA, `factor` times smaller. It is made in strips, so that no second copy is held at full size."""
    mode = "RGBA" if image.has_transparency_data else "RGB"
    reduced, top = Image.new(mode, [math.ceil(side / factor) for side in image.size]), 0
    is_deep = image.mode.startswith(("I", "F"))  # Pillow would clip these at 255
    for strip in _eight_bit_strips(image, factor) if is_deep else _strips(image, factor):
        reduced.paste(small := strip.convert(mode).reduce(factor), (0, top))
        top += small.height
    return reduced


def _strips(image: Any, factor: int) -> Iterator[Any]:
    rows = factor * math.ceil(STRIP_PIXELS / image.width / factor)
    return (image.crop((0, top, image.width, min(top + rows, image.height))) for top in range(0, image.height, rows))


def _eight_bit_strips(image: Any, factor: int) -> Iterator[Any]:
    def strips() -> Iterator[np.ndarray]:
        return (np.nan_to_num(np.asarray(strip), posinf=0, neginf=0) for strip in _strips(image, factor))

    ends = [float(end) for levels in strips() for end in (levels.min(), levels.max())]
    low, high = min(*ends, 0), next((white for white in WHITES if white >= max(ends)), max(ends))
    is_white_zero = getattr(image, "tag_v2", {}).get(ExifTags.Base.PhotometricInterpretation) == 0
    for levels in strips():
        grey = ((levels.astype(np.float32) - low) * (255 / (high - low))).round().astype(np.uint8)
        strip = Image.fromarray(255 - grey if is_white_zero else grey)
        if "transparency" in image.info:
            strip.putalpha(Image.fromarray(levels != image.info["transparency"]))
        yield strip
