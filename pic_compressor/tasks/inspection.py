"""Inside a memory: its mask, which tokens each slot resembles, how alike the slots are, and what they rebuild."""

import os
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional as F

from ..model.decoder.branches import Tree
from ..model.hub.saving import replacing
from ..model.modeling_pic import PicCompressorModel
from ..model.writers.batch import SegmentBatch
from ..similarity import pair_cosines, slot_vectors, statistics

MAX_TOKENS = 2048  # the pictures have a column for each
CUE_TOKENS = 4
BARS, DARKEST = "#1d4ed8", "#08306b"  # the histogram's colour, and the mask's
PIXELS = (1200, 700)
COSINES_TITLE = "Cosine of each slot with each token"
REGIONS_TITLE = "What the memory keeps"
PICTURE = "a picture that `inspect` drew"


@dataclass
class Inspection:
    mask: Tensor  # (slots, tokens + slots) of the first segment: what its memory tokens see, besides the sink
    to_tokens: Tensor  # (slots, tokens): cosines
    between: Tensor  # the cosine of each pair of slots
    kept: Tensor | None  # (layers, kv heads): the share of the tokens that each head keeps
    slot_texts: list[str]
    cue: str
    rebuilt: str


@torch.no_grad()
def inspect(model: PicCompressorModel, text: str, ratio: float | None = None) -> Inspection:
    tokens = model.source_layout.tokenize(text)
    if len(tokens.ids) > MAX_TOKENS:
        raise ValueError(f"The text has {len(tokens.ids):,} tokens, and at most {MAX_TOKENS:,} can be drawn.")
    if len(memory := model.compress(text, ratio)) < 2:
        raise ValueError("The memory has a single slot, so there is nothing to compare. Give a longer text.")
    ids = model.layout.ids(text)
    is_kv = memory.carrier == "kv"
    if is_kv:
        cache, layers = model.reader.prefill([[model.layout.sink, ids]]), model.reader.architecture.compressed
        values = torch.cat([cache.layers[layer.cache_index].values.to(model.device) for layer in layers])
        plain = values[:, :, len(model.layout.sink) :].movedim(2, 0).flatten(1)
    else:
        plain = model.embed(ids)
    kept = None
    if memory.routes:
        shape = memory.routes.owners.shape[:2]
        kept = torch.bincount(memory.routes.owners.flatten().long(), minlength=shape.numel()).view(shape).cpu() / len(
            ids
        )
    first = SegmentBatch(model.compressor.segments(tokens, len(memory))[:1], model.device)

    # Only pre-training teaches <AE>. Other checkpoints go on from the text's first tokens, as a quotation.
    knows_rebuild = any(stage.get("objective") == "pretrain" for stage in model.record.get("stages", [])[-1:])
    cue = [] if knows_rebuild else ids[: min(CUE_TOKENS, len(ids) // 2)]
    start = [model.rebuild_id] if knows_rebuild else model.layout.ids("\n\n") + cue
    limit = min(len(ids) - len(cue), model.config.segment_size)
    (rebuilt,) = model.continue_trees([model.layout.context(memory)], [Tree([], [start])], limit, draft=text)
    return Inspection(
        mask=model.compressor.visible(first, 0)[0].cpu(),
        to_tokens=(F.normalize(slot_vectors(memory), dim=-1) @ F.normalize(plain.float(), dim=-1).T).cpu(),
        between=pair_cosines(memory),
        kept=kept,
        slot_texts=[text[start:end] for start, end in memory.spans],
        cue=model.layout.text(cue),
        rebuilt=model.layout.text(rebuilt),
    )


def draw(inspection: Inspection, path: str | os.PathLike[str]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(*PIXELS, "px"), dpi=100, layout="constrained")
    (mask, cosines), (pairs, kept) = figure.subplots(2, 2)
    picture = {"aspect": "auto", "interpolation": "nearest"}
    slots, width = inspection.mask.shape
    mask.imshow(inspection.mask.numpy(), cmap="Blues", **picture)
    mask.axvline(width - slots - 0.5, color="grey", linewidth=0.8)
    mask.set(
        title="What memory tokens see, in the first segment", xlabel="Tokens, then memory tokens", ylabel="Memory token"
    )
    figure.colorbar(cosines.imshow(inspection.to_tokens.numpy(), cmap="RdBu_r", vmin=-1, vmax=1, **picture))
    cosines.set(title=COSINES_TITLE, xlabel="Token", ylabel="Slot")
    pairs.hist(inspection.between.numpy(), bins=50, range=(-1, 1.000001), color=BARS)
    pairs.set(
        title="Cosines between slots: " + describe(statistics(inspection.between)), xlabel="Cosine", ylabel="Pairs"
    )
    if inspection.kept is None:
        kept.set_axis_off()
    else:
        figure.colorbar(kept.imshow(inspection.kept.T.numpy(), cmap="Blues", vmin=0, vmax=1, **picture))
        kept.set(title="Share of the tokens that each head keeps", xlabel="Layer", ylabel="Key-value head")
        kept.set_yticks(range(inspection.kept.shape[1]))
    for axes in figure.axes:
        axes.title.set_fontsize(10)
    with replacing(path, PICTURE, is_inspection) as draft:
        figure.savefig(draft, dpi="figure", bbox_inches=figure.bbox_inches)


def is_inspection(path: Path) -> bool:
    """Whether it was drawn here: an SVG is known by a title, and a PNG by its maker, size, and title or colours."""
    from PIL import Image, ImageColor

    if path.suffix.lower() == ".svg":
        marks, data = (f"<!-- {COSINES_TITLE} -->", f"<title>{REGIONS_TITLE}</title>"), path.read_bytes()
        return any(mark.encode() in data for mark in marks)
    try:
        with Image.open(path) as picture:
            if picture.size != PIXELS or "Matplotlib" not in picture.info.get("Software", ""):
                return False
            if picture.info.get("Title") == REGIONS_TITLE:
                return True
            colours = {colour for _, colour in picture.convert("RGB").getcolors(PIXELS[0] * PIXELS[1]) or ()}
    except (OSError, Image.DecompressionBombError):
        return False
    return colours >= {ImageColor.getrgb(BARS), ImageColor.getrgb(DARKEST)}


def describe(values: dict[str, float]) -> str:
    return f"mean {values['mean']:.3f}, {values['below_0']:.1%} below 0, {values['above_0.8']:.1%} above 0.8"
