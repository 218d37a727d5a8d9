"""Finds the heads by which `ask` focuses, from unlabelled text and questions that are made by rule."""

import random
import re
from bisect import bisect_right
from collections.abc import Sequence

import torch

from ..model.focus import BIN_TOKENS, Finder, usable_heads
from ..model.modeling_pic import PicCompressorModel

HEADS = 6
DOCUMENT_TOKENS = 2048
PIECE_CHARACTERS = 1500  # taken from one place, so that the document has several subjects
QUESTIONS = 48
WORD = re.compile(r"\s*\S{1,12}")  # a script without spaces is cut into runs
SOURCE_WORDS, QUESTION_WORDS = 16, 8
NEAR_TOKENS = 48


@torch.no_grad()
def find_focus_heads(model: PicCompressorModel, texts: Sequence[str], seed: int = 0) -> list[list[int]]:
    """Set `model.config.focus_heads`, and return them. It takes about as long as compressing 3,000 tokens.

    A question is some words from one place of a document, out of order. The heads whose attention over the document's
    memory gathers most at that place are kept, each as [layer, head], the best first. A decoder with absolute positions
    gets no heads. Nor does a vision-language model, as a run of an image's slots is no part of it that could stand
    alone.

    Args:
        texts: any prose, of which about 2,000 tokens are used.
        seed: for the choice of text and questions.

    Example:
        >>> find_focus_heads(model, [Path("handbook.txt").read_text()])
        >>> model.save_pretrained("runs/mine")
    """
    rng, reader = random.Random(seed), model.reader
    heads = usable_heads(reader, model.config.carrier)
    if model.layout.vision or not heads:
        return []
    document = _document(model, [texts] if isinstance(texts, str) else texts, rng)
    memory = model.compress(document)
    finder = Finder(reader, heads, [memory])

    words = list(WORD.finditer(document))
    questions, places = [], []
    for _ in range(QUESTIONS):
        first = rng.randrange(max(len(words) - SOURCE_WORDS, 1))
        source = words[first : first + SOURCE_WORDS]
        asked = [word[0].strip() for word in rng.sample(source, min(QUESTION_WORDS, len(source)))]
        questions.append(model.layout.ids(f" What {' '.join(asked)}?"))
        slot = bisect_right(memory.spans, source[len(source) // 2].start(), key=lambda span: span[0]) - 1
        places += [(slot + 0.5) * memory.num_tokens / len(memory)] * len(questions[-1])

    centres = (torch.arange(finder.size) + 0.5) * BIN_TOKENS
    is_near = ((centres - torch.tensor(places)[:, None]).abs() <= NEAR_TOKENS).to(model.device)
    queries = torch.cat(finder.queries(questions), dim=1)
    gathered = torch.stack([attention[is_near].sum() for attention in finder.attention(queries)])
    model.config.focus_heads = [list(heads[at]) for at in gathered.argsort(descending=True)[:HEADS].tolist()]
    return model.config.focus_heads


def _document(model: PicCompressorModel, texts: Sequence[str], rng: random.Random) -> str:
    starts = [(text, at) for text in texts for at in range(0, len(text), PIECE_CHARACTERS)]
    pieces: list[str] = []
    tokens = 0
    for text, at in rng.sample(starts, len(starts)):
        if tokens >= DOCUMENT_TOKENS:
            break
        if piece := text[at : at + PIECE_CHARACTERS].strip():
            pieces.append(piece)
            tokens += len(model.source_layout.ids(piece))
    if not pieces:
        raise ValueError("There is no text on which to find the heads.")
    return "\n\n".join(pieces)
