"""A text's path through the graph: the energy of each step, and of the steps that it could have taken."""

import io
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from matplotlib import font_manager, rc_context
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from transformers import PreTrainedTokenizerBase

from .holdings import token_name
from .modeling_brillm_cs import BrillmCsForCausalLM
from .ownership import refuse_to_replace

MAX_TOKENS, MAX_RIVALS, STEPS_PER_PANEL = 512, 20, 16
CHINESE_FONTS = ("Noto Sans CJK SC", "Source Han Sans SC", "PingFang SC", "Microsoft YaHei", "WenQuanYi Micro Hei")
TAKEN, RIVAL = "#c2410c", "#64748b"
CREATOR = "drawn by brillm-cs inspect"  # in a picture's metadata


class Edge(NamedTuple):
    target: str
    energy: float
    probability: float  # from the whole model: energy, prior and heavy hitters
    owns_matrix: bool


class Step(NamedTuple):
    source: str
    taken: Edge
    rivals: list[Edge]


@torch.no_grad()
def trace_path(
    model: BrillmCsForCausalLM, tokenizer: PreTrainedTokenizerBase, text: str, rivals: int = 3
) -> list[Step]:
    """Each step of `text`, with the likeliest other tokens."""
    ids = tokenizer(text).input_ids
    if not 2 <= len(ids) <= MAX_TOKENS:
        raise ValueError(f"A path is drawn for 2 to {MAX_TOKENS} tokens, and this text has {len(ids):,}.")
    if not 0 <= rivals <= MAX_RIVALS:
        raise ValueError(f"rivals must be from 0 to {MAX_RIVALS}, not {rivals}.")
    tokens, network = torch.tensor(ids[:-1], device=model.device), model.network
    output = model(tokens[None])
    lengths = torch.arange(1, len(ids), device=model.device)
    energies = network.strengths(network.edges(model.dtype), tokens, lengths, output.last_hidden_state[0])
    probabilities = output.logits[0].softmax(-1)

    name = partial(token_name, tokenizer)

    def edge(step: int, target: int) -> Edge:
        owned = network.graph.tables()[0].find(tokens[step], tokens.new_tensor(target)) >= 0
        return Edge(name(target), float(energies[step, target]), float(probabilities[step, target]), bool(owned))

    steps = []
    for step, likeliest in enumerate(probabilities.topk(rivals + 1).indices.tolist()):
        others = [target for target in likeliest if target != ids[step + 1]][:rivals]
        steps.append(Step(name(ids[step]), edge(step, ids[step + 1]), [edge(step, target) for target in others]))
    return steps


def describe_path(steps: list[Step]) -> str:
    def cell(edge: Edge) -> str:
        return f"{edge.energy:5.2f} {edge.probability:6.1%}{'*' if edge.owns_matrix else ' '} {edge.target}"

    lines = [f"{step.source}\t→ {cell(step.taken)}\t| " + "\t".join(map(cell, step.rivals)) for step in steps]
    return "\n".join(["from\t→ energy, probability, token (* the edge owns a matrix) | rivals", *lines])


def check_picture(file: Path) -> None:
    """Raise unless a picture can be saved as `file` with nothing lost."""
    if file.suffix.lower() not in (".svg", ".png", ".pdf"):
        raise ValueError(f"{file} must end in .svg, .png or .pdf.")
    if file.exists() and file.stat().st_size and CREATOR.encode() not in file.read_bytes():
        refuse_to_replace([file])


def draw_path(steps: list[Step], file: str | Path) -> None:
    """Save the picture. An SVG keeps its text as text, so the viewer's own fonts draw any script."""
    file, picture = Path(file), io.BytesIO()
    check_picture(file)
    installed = set(font_manager.get_font_names())
    fonts = ["DejaVu Sans", *(font for font in CHINESE_FONTS if font in installed), "sans-serif"]
    gap = max(edge.energy for step in steps for edge in (step.taken, *step.rivals)) / 22
    backing = {"facecolor": "white", "edgecolor": "none", "alpha": 0.85, "pad": 0.3}
    with rc_context({"svg.fonttype": "none", "font.family": fonts, "text.parse_math": False}):
        starts = range(0, len(steps), STEPS_PER_PANEL)
        figure = Figure((11, 0.6 + 3.8 * len(starts)), layout="constrained")
        for start, axes in zip(starts, figure.subplots(len(starts), squeeze=False, sharey=True)[:, 0], strict=True):
            panel = steps[start : start + STEPS_PER_PANEL]
            for x, step in enumerate(panel):
                for edge in (*step.rivals, step.taken):
                    colour, style = TAKEN if edge is step.taken else RIVAL, "-" if edge.owns_matrix else ":"
                    if x:
                        line = [x - 1, x], [panel[x - 1].taken.energy, edge.energy]
                        axes.plot(*line, style, color=colour, linewidth=1.8 if edge is step.taken else 0.6, zorder=1)
                    axes.scatter(x, edge.energy, 12 + 260 * edge.probability, colour, alpha=0.8, linewidths=0)
                # Labels keep their order, and are nudged apart where energies are close.
                floor = -gap
                for edge in sorted((*step.rivals, step.taken), key=lambda edge: edge.energy):
                    floor = max(edge.energy, floor + gap)
                    colour = TAKEN if edge is step.taken else RIVAL
                    axes.text(x + 0.18, floor, edge.target, color=colour, va="center", bbox=backing)
            labels = [f"{step.source}→{step.taken.target}" for step in panel]
            slant = {"rotation": 25, "horizontalalignment": "right"} if max(map(len, labels)) > 7 else {}
            axes.set_xticks(range(len(panel)), labels, fontsize=9, **slant)
            axes.set(ylabel="energy ‖E‖", xlim=(-0.4, min(len(steps), STEPS_PER_PANEL) - 0.3))
            axes.margins(y=0.12)
            axes.spines[["top", "right"]].set_visible(False)
        keys = [
            Line2D([], [], color=TAKEN, marker="o", label="the text's path"),
            Line2D([], [], color=RIVAL, marker="o", linewidth=0.6, label="likeliest rivals (area: probability)"),
            Line2D([], [], color="black", linestyle=":", label="edge without a matrix of its own"),
        ]
        figure.legend(handles=keys, loc="outside upper center", ncols=3, frameon=False)
        figure.savefig(picture, format=file.suffix[1:].lower(), metadata={"Creator": CREATOR})
    file.write_bytes(picture.getvalue())
