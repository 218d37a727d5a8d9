"""Inside a memory: its mask, which tokens each slot resembles, how alike the slots are, and what they rebuild."""

import os
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from ..model.branches import Tree, greedy
from ..model.carriers import SegmentBatch
from ..model.memory import Memory
from ..model.modeling_pic import PicCompressorModel

MAX_TOKENS = 2048  # the pictures have a column for each
CUE_TOKENS = 4
ALIKE = 0.8


@dataclass
class Inspection:
    mask: Tensor  # (slots, tokens + slots) of the first segment: what its memory tokens see, besides the sink
    to_tokens: Tensor  # (slots, tokens): cosines
    between: Tensor  # the cosine of each pair of slots
    kept: Tensor | None  # (layers, kv heads): the share of the tokens that each head keeps
    slot_texts: list[str]
    cue: str
    rebuilt: str


def slot_vectors(memory: Memory) -> Tensor:
    """(slots, numbers): an embedding, or the values that stand at a slot's place, side by side for all heads.

    Keys are left out, as most of a key is an offset that its head gives to every token.
    """
    if memory.carrier == "embeddings":
        return memory.embeddings.float()
    routes, values = memory.full_routes(), memory.values.float().flatten(0, 2)
    heads = routes.owners[..., 0].numel()
    spots = routes.places.round().clamp(0, len(memory) - 1).long() * heads + routes.owners
    sums = values.new_zeros(len(memory) * heads, values.shape[1]).index_add_(0, spots.flatten(), values)
    return sums.view(len(memory), -1)


def pair_cosines(memory: Memory) -> Tensor:
    vectors = F.normalize(slot_vectors(memory), dim=-1)
    first, second = torch.triu_indices(len(vectors), len(vectors), 1, device=vectors.device)
    return (vectors @ vectors.T)[first, second].cpu()


def statistics(cosines: Tensor) -> dict[str, float]:
    """A mean near 1, or a large share above 0.8, shows that slots have collapsed onto each other."""
    measures = {"mean": cosines, "below_0": (cosines < 0).float(), "above_0.8": (cosines > ALIKE).float()}
    return {name: float(values.mean()) for name, values in measures.items()}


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
        values = torch.cat(list(model.reader.read([[model.layout.sink, ids]]).values))
        plain = values[:, :, len(model.layout.sink) :].movedim(2, 0).flatten(1)
    else:
        plain = model.embed(ids)
    kept = None
    if memory.routes:
        shape = memory.routes.owners.shape[:2]
        kept = torch.bincount(memory.routes.owners.flatten().long(), minlength=shape.numel()).view(shape).cpu() / len(
            ids
        )
    first = SegmentBatch(model.segments(tokens, len(memory))[:1], model.device)

    # Only pre-training teaches <AE>. Other checkpoints go on from the text's first tokens, as a quotation.
    knows_rebuild = any(stage.get("objective") == "pretrain" for stage in model.record.get("stages", [])[-1:])
    cue = [] if knows_rebuild else ids[: min(CUE_TOKENS, len(ids) // 2)]
    start = [model.rebuild_id] if knows_rebuild else model.layout.ids("\n\n") + cue
    past, limit = model.reader.read([[model.layout.sink, memory]]), min(len(ids) - len(cue), model.config.segment_size)
    (rebuilt,) = greedy(model.reader, model.embed, past, [Tree([], [start])], model.stop_ids, limit)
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

    figure = Figure(figsize=(12, 7), layout="constrained")
    (mask, cosines), (pairs, kept) = figure.subplots(2, 2)
    picture = {"aspect": "auto", "interpolation": "nearest"}
    slots, width = inspection.mask.shape
    mask.imshow(inspection.mask.numpy(), cmap="Blues", **picture)
    mask.axvline(width - slots - 0.5, color="grey", linewidth=0.8)
    mask.set(
        title="What memory tokens see, in the first segment", xlabel="Tokens, then memory tokens", ylabel="Memory token"
    )
    figure.colorbar(cosines.imshow(inspection.to_tokens.numpy(), cmap="RdBu_r", vmin=-1, vmax=1, **picture))
    cosines.set(title="Cosine of each slot with each token", xlabel="Token", ylabel="Slot")
    pairs.hist(inspection.between.numpy(), bins=50, range=(-1, 1.000001), color="#1d4ed8")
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
    figure.savefig(path, dpi=100)


def describe(values: dict[str, float]) -> str:
    return f"mean {values['mean']:.3f}, {values['below_0']:.1%} below 0, {values['above_0.8']:.1%} above 0.8"
