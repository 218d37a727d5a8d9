"""Fits how much each head's kept cells are strengthened, to make up for those that were dropped."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional as F
from tqdm.auto import tqdm

from ..model.decoder.branches import Tree, read_trees
from ..model.memory.memory import Memory
from ..model.modeling_pic import PicCompressorModel
from ..model.writers.oracle import allowing_no_gradients
from ..model.writers.selected import strength

TEXTS, EPOCHS = 16, 2
RATIOS = (8, 16)
QUOTES, QUOTE_TOKENS, CUE_TOKENS = 6, 16, 3  # a quote's first tokens say which it is, and are not scored
LEARNING_RATE = 0.012


@dataclass(frozen=True)
class _Example:
    """A text's memory, quotes from the text, and the decoder's last states on them after the text itself."""

    memory: Memory
    quotes: Tree
    scored: Tensor
    expected: Tensor


@torch.inference_mode(False)
def fit_scales(model: PicCompressorModel, samples: Sequence[list[int]], bar: tqdm, cost: float) -> Tensor:
    """The selector's `scale`: one number for each head's keys, and one for its values. `cost` is added to the `bar`.

    They are trained so that the decoder goes on with quotes from a text as it would after the text. Where quantised
    projections give no gradients, they stay zero.
    """
    rng, shape = random.Random(0), model.compressor.get_parameter("selector.scale").shape
    chosen = [ids for ids in samples[:: max(len(samples) // TEXTS, 1)][:TEXTS] if len(ids) > QUOTE_TOKENS]
    steps, examples = EPOCHS * len(chosen), []
    for number, ids in enumerate(chosen):
        examples.append(_example(model, ids, RATIOS[number % len(RATIOS)], rng))
        bar.update(cost / 2 / len(chosen))
    scales = torch.zeros(*shape[:2], 1, device=model.device, requires_grad=True)
    optimizer = torch.optim.Adam([scales], LEARNING_RATE)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, steps)
    for example in examples * EPOCHS:
        with torch.enable_grad(), allowing_no_gradients(model.reader):
            (scales.grad,) = torch.autograd.grad(_divergence(model, example, scales), scales)
        if scales.grad is None or not scales.grad.isfinite().all():
            break
        optimizer.step()
        schedule.step()
        bar.update(cost / 2 / steps)
    return scales.detach().expand(shape)


@torch.no_grad()
def _example(model: PicCompressorModel, ids: list[int], ratio: int, rng: random.Random) -> _Example:
    starts = [rng.randrange(len(ids) - QUOTE_TOKENS) for _ in range(QUOTES)]
    quotes = Tree(model.layout.turn_end, [ids[start : start + QUOTE_TOKENS] for start in starts])
    scored = model.reader.tensor([at for at in range(QUOTES * QUOTE_TOKENS) if at % QUOTE_TOKENS >= CUE_TOKENS - 1])
    expected = read_trees(model.reader, model.embed, [[model.layout.sink, ids]], [quotes], scored)
    return _Example(model.compress(model.layout.text(ids), ratio, method="one-pass"), quotes, scored, expected)


def _divergence(model: PicCompressorModel, example: _Example, scales: Tensor) -> Tensor:
    memory, reader = example.memory, model.reader
    growth = strength(torch.tensor(memory.num_tokens / len(memory))) * scales[memory.full_routes().owners.long()]
    corrected = replace(memory, slots=memory.slots * (1 + growth.movedim(3, 1)).to(memory.slots))
    states = read_trees(reader, model.embed, [[model.layout.sink, corrected]], [example.quotes], example.scored)
    with torch.no_grad():
        expected = reader.logits(example.expected).float().log_softmax(dim=-1)
    return F.kl_div(reader.logits(states).float().log_softmax(dim=-1), expected, reduction="batchmean", log_target=True)
