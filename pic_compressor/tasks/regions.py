"""Which regions of an image its memory keeps."""

import os
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ..model.hub.saving import replacing
from ..model.modeling_pic import PicCompressorModel
from .inspection import PICTURE, PIXELS, REGIONS_TITLE, is_inspection


@dataclass
class Regions:
    """Each map holds, for every token, the share of the decoder's heads that keep it."""

    image: Any
    tiles: np.ndarray | None  # the tiles side by side, if the image was split
    whole: np.ndarray  # the tile that shows all of the image, or one for each of a tall image's parts
    tokens: int
    slots: int


def find_regions(model: PicCompressorModel, image: Any, ratio: float | None = None) -> Regions:
    picture: Any = model.layout.tokenize(image)
    memory = model.compress(picture, ratio)
    places = memory.full_routes().places
    tokens = ((places + 0.5) * (memory.num_tokens / len(memory)) - 0.5).round().long()
    kept = torch.bincount(tokens.flatten(), minlength=memory.num_tokens) / places.shape[:2].numel()
    mosaic, whole = picture.maps(kept.cpu().numpy())
    return Regions(picture.image, mosaic, whole, memory.num_tokens, len(memory))


def draw_regions(regions: Regions, path: str | os.PathLike[str]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(*PIXELS, "px"), dpi=100, layout="constrained")
    maps = {"The image": None, "In its tiles": regions.tiles, "In the whole, as one tile": regions.whole}
    maps = {title: own for title, own in maps.items() if own is not None or title == "The image"}
    peak, (width, height) = max(own.max() for own in maps.values() if own is not None), regions.image.size
    panels = figure.subplots(*((len(maps), 1) if width > 3 * height else (1, len(maps))))
    for axes, (title, own) in zip(panels, maps.items(), strict=True):
        axes.imshow(regions.image if own is None else regions.image.convert("L").convert("RGB"))
        if own is not None:
            shown = axes.imshow(own, "inferno", vmin=0, vmax=peak, alpha=0.7, extent=(0, width, height, 0))
        axes.set(title=title, xticks=[], yticks=[])
    figure.colorbar(shown, ax=panels, label="Share of the heads that keep a token", shrink=0.6)
    figure.suptitle(f"{REGIONS_TITLE}: {regions.tokens:,} tokens in {regions.slots:,} slots")
    with replacing(path, PICTURE, is_inspection) as draft:
        figure.savefig(draft, dpi="figure", bbox_inches=figure.bbox_inches, metadata={"Title": REGIONS_TITLE})
