"""A vision-language model's eyes: they turn an image into a `Picture`, which is read and compressed as tokens are."""

import hashlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm
from transformers import AutoModelForCausalLM, AutoProcessor, PreTrainedModel
from transformers.utils import is_vision_available

from .pixels import MAX_PARTS, count_parts, cut, to_rgb
from .segments import Segment, Tokens

NEEDS_PILLOW = "Images need the images extra: pip install 'brillm-pic[images]'."
SALIENCE = 5.0  # of every token of a picture: that of an ordinary word

_towers: WeakKeyDictionary[PreTrainedModel, PreTrainedModel] = WeakKeyDictionary()


def language_model(model: Any) -> PreTrainedModel:
    """A vision-language model's own layers as a causal language model, by which `tower_of` finds the rest."""
    with torch.device("meta"):
        decoder = AutoModelForCausalLM.from_config(model.config.text_config)
    decoder.model, decoder.lm_head = model.model.text_model, model.lm_head
    decoder.name_or_path, decoder.generation_config = model.name_or_path, model.generation_config
    _towers[decoder] = model
    return decoder


def tower_of(decoder: PreTrainedModel) -> PreTrainedModel | None:
    return _towers.get(decoder)


@dataclass(eq=False)
class Picture(Tokens):
    """An image as the decoder's tokens: a grid of tiles, then the whole image as one more, with marks between them.

    A tall image is several such parts, one after another. It has no characters. The vision tower runs when
    `embeddings` are first needed, and its `features` are kept.
    """

    image: Any
    grid: tuple[int, int]  # rows and columns of a part's tiles; none where it is not split
    vision: "Vision" = field(repr=False)
    parts: int = 1
    features: list[Tensor] = field(default_factory=list, repr=False)  # each (tokens, hidden)

    __eq__, __hash__ = object.__eq__, object.__hash__

    @property
    def digest(self) -> str:
        return hashlib.sha256(f"{self.image.size}{self.grid}".encode() + self.image.tobytes()).hexdigest()

    @property
    def is_patch(self) -> np.ndarray:
        """Which tokens show a part of the image."""
        return np.array(self.ids) == self.vision.processor.image_token_id

    def look(self) -> Iterator[None]:
        """Run the tower on what it has not seen; on a CPU a tile at a time, between which other work may go."""
        tower, tiles, size = self.vision.tower, math.prod(self.grid) + 1, self.vision.side**2
        if (seen := sum(map(len, self.features)) // size) == tiles * self.parts:
            return
        process = partial(self.vision.processor.image_processor, do_image_splitting=tiles > 1, return_tensors="pt")
        inputs = torch.cat([process(part)["pixel_values"] for part in cut(self.image, self.parts)], dim=1)
        steps = inputs[:, seen:].split(1 if tower.device.type == "cpu" else tiles, dim=1)
        for pixels in tqdm(steps, desc="Looking", delay=3, leave=False, disable=None):
            with torch.no_grad():
                self.features.append(torch.cat([*tower.get_image_features(pixels.to(tower.device)).pooler_output]))
            yield

    @property
    def embeddings(self) -> Tensor:
        """(tokens, hidden), as the plain model would make them."""
        list(self.look())
        table = self.vision.tower.get_input_embeddings()
        words = table(torch.tensor(self.ids, device=table.weight.device)).detach()
        words[torch.from_numpy(self.is_patch)] = torch.cat(self.features).to(words)
        return words

    def maps(self, values: np.ndarray) -> tuple[np.ndarray | None, np.ndarray]:
        """A value for each token, laid out as the image is: over its tiles, if it is split, and over its whole."""
        side, (rows, columns) = self.vision.side, self.grid
        tiles = values[self.is_patch].reshape(self.parts, -1, side, side)
        mosaic = tiles[:, :-1].reshape(self.parts * rows, columns, side, side).swapaxes(1, 2)
        return mosaic.reshape(-1, columns * side) if rows else None, tiles[:, -1].reshape(-1, side)

    def segment(self, slots: int) -> Segment:
        """All of it as one segment. Blocks are runs along each tile's Z-order curve, and so patches of neighbours."""
        is_patch, side = self.is_patch, self.vision.side
        tile, place = np.divmod(np.arange(is_patch.sum()), side**2)
        bits = [(axis >> bit) & 1 for bit in range(side.bit_length()) for axis in np.divmod(place, side)[::-1]]
        order = np.arange(len(self.ids))
        order[is_patch] = order[is_patch][np.lexsort([*bits, tile])]
        # Marks join the patch that follows them, unless they are needed to fill the slots.
        counted = is_patch if slots <= len(tile) else np.ones_like(is_patch)
        blocks = np.empty_like(order)
        blocks[order] = ((counted.cumsum() - counted) * slots // counted.sum()).clip(max=slots - 1)
        edges = np.concatenate([[0], np.bincount(blocks).cumsum()])
        return Segment(np.array(self.ids), np.full(len(order), SALIENCE, np.float32), edges, 0, blocks, self.embeddings)


class Vision:
    """The processor and tower of the model `name`. `side` counts the tokens along a tile's edge."""

    def __init__(self, tower: PreTrainedModel, name: str, **hub_options: Any) -> None:
        if not is_vision_available():
            raise ValueError(NEEDS_PILLOW)
        self.tower, self.processor = tower, AutoProcessor.from_pretrained(name, **hub_options)
        self.side = math.isqrt(self.processor.image_seq_len)

    def picture(self, image: Any, is_split: bool = True) -> Picture:
        """Unless it `is_split`, the image is shrunk to a single tile. One of half a tile's size needs no more."""
        images = self.processor.image_processor
        longest, tile = images.size["longest_edge"], images.max_image_size["longest_edge"]
        image = to_rgb(image, 2 * longest)
        parts, rows, columns = 1, 0, 0
        if is_split and 2 * max(image.size) > tile:
            if (parts := count_parts(image.width, image.height, longest)) > MAX_PARTS:
                raise ValueError(
                    f"The image is too tall: it needs {parts} parts, and the limit is {MAX_PARTS}. Cut it."
                )
            part = cut(image, parts)[0]
            _, rows, columns = images.get_number_of_image_patches(part.height, part.width, {})
        spelt = self.processor.replace_image_token({"rows": [[rows]], "cols": [[columns]]}, 0)
        ids = self.processor.tokenizer(spelt * parts, add_special_tokens=False)["input_ids"]
        return Picture("", ids, [0] * len(ids), image, (rows, columns), self, parts)
