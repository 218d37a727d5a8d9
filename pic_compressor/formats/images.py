"""Opens image files. What is too large, or is damaged in a way that its header or checksums show, is never decoded."""

import io
import re
import warnings
from typing import Any, BinaryIO

from ..model.inputs.pixels import MAX_PIXELS, TooManyPixels, check_pixels
from ..model.inputs.vision import NEEDS_PILLOW
from .document import Refusal, check_bytes, shown

MAX_IMAGE_BYTES = 200_000_000
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "TIFF", "BMP", "AVIF")  # of the others, Pillow hands some to outside programs
SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".gif", ".tif", ".tiff", ".bmp", ".avif", ".heic")
START = re.compile(
    rb"(?s)\xff\xd8\xff|\x89PNG|RIFF....WEBP|GIF8[79]a|II\*\0|MM\0\*|BM....\0\0\0\0|....ftyp(avif|hei|mif)"
)


def is_image_file(start: bytes, suffix: str = "") -> bool:
    return bool(START.match(start)) or suffix in SUFFIXES


def load_image(stream: BinaryIO, name: str) -> Any:
    """A PIL image, read whole. `name` stands for it in errors."""
    try:
        from PIL import Image
    except ImportError as error:
        raise ValueError(NEEDS_PILLOW) from error
    data = stream.read(MAX_IMAGE_BYTES + 1)
    check_bytes(len(data), MAX_IMAGE_BYTES, name)
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            trial, image = (Image.open(io.BytesIO(data), formats=FORMATS) for _ in range(2))
            check_pixels(image, name)
            trial.verify()
            # A camera's further frames are previews and depth maps.
            if image.format != "MPO" and (frames := getattr(image, "n_frames", 1)) > 1:
                raise Refusal(f"{name} has {frames:,} pages or frames. Save the one that is meant by itself.")
            image.load()
    except Image.UnidentifiedImageError:
        raise ValueError(f"{name} is damaged, or is not one of {', '.join(FORMATS)}.") from None
    except Image.DecompressionBombError:
        raise ValueError(f"{name} has more than the limit of {MAX_PIXELS:,} pixels.") from None
    except (Refusal, TooManyPixels):
        raise
    except Exception as error:  # each decoder has errors of its own
        raise ValueError(f"{name} is damaged: {shown(error)}") from error
    return image
