"""The images and files that come inside a request. No address or path that a client names is ever opened."""

import base64
import io
import re
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import PurePosixPath

from ..files import load_stream, shown
from ..formats.images import FORMATS, load_image
from ..model.inputs.vision import Picture, Vision
from .errors import Refusal, refusing
from .schemas import File, ImageUrl

MAX_IMAGES = 32
MAX_IMAGE_PIXELS = 52_000_000  # a phone's largest photos
MAX_REQUEST_PIXELS = 130_000_000
INLINE = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)

_decoding = threading.Lock()  # an image takes far more memory while it is decoded than once it has been shrunk


def pictures(vision: Vision | None, images: Sequence[ImageUrl]) -> list[Picture]:
    if not images:
        return []
    if vision is None:
        raise Refusal(400, "This model takes no image_url parts.", "unsupported_parameter", "image_url")
    if len(images) > MAX_IMAGES:
        raise Refusal(400, f"A request may hold {MAX_IMAGES} images.", "invalid_value", "messages")
    if not all(INLINE.match(image.url) for image in images):
        raise Refusal(400, "An image must be inline, as data:image/...;base64,...", "invalid_value", "image_url")
    files = [_decoded(image.url, "image_url") for image in images]
    sizes = list(map(_count_pixels, files))
    if max(sizes) > MAX_IMAGE_PIXELS or sum(sizes) > MAX_REQUEST_PIXELS:
        limits = f"{MAX_IMAGE_PIXELS:,} pixels, and all of a request's {MAX_REQUEST_PIXELS:,}"
        raise Refusal(400, f"An image may have {limits}. Make them smaller.", "invalid_value", "image_url")
    found = []
    for image, data in zip(images, files, strict=True):
        with _decoding, refusing("image_url"):
            found.append(vision.picture(load_image(io.BytesIO(data), "The image"), is_split=image.detail != "low"))
    return found


def _count_pixels(data: bytes) -> int:
    """From the header alone. `load_image` names what is wrong with one that cannot be read."""
    from PIL import Image

    with suppress(Exception), Image.open(io.BytesIO(data), formats=FORMATS) as image:
        return image.width * image.height
    return 0


def file_text(file: File) -> str:
    if file.file_data is None:
        raise Refusal(400, "A file needs a file_id, or its file_data in base64.", "invalid_value", "file")
    name = file_name(file.filename)
    with refusing("file"):
        return load_stream(io.BytesIO(_decoded(file.file_data, "file")), name, PurePosixPath(name).suffix.lower()).text


def file_name(given: str) -> str:
    return shown(PurePosixPath(given[-4096:].replace("\\", "/")).name)[-255:] or "upload"


def _decoded(text: str, param: str) -> bytes:
    start = INLINE.match(text)
    try:
        return base64.b64decode(text[start.end() if start else 0 :])
    except ValueError:
        raise Refusal(400, f"The data of {param} is not base64.", "invalid_value", param) from None
