"""Text to calibrate on where none is given: the decoder writes it, so nothing need be downloaded."""

from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm
from transformers import GenerationConfig, StoppingCriteria, StoppingCriteriaList

from ..model.decoder.generation import GREEDY
from ..model.decoder.insertions import pad_left
from ..model.modeling_pic import PicCompressorModel

OPENINGS = (
    "The town was founded in 1847 by",
    "The battle began on the morning of 12 June, when",
    "She was born in 1931 in",
    "The river rises in the mountains of",
    "The company reported revenue of $",
    "The species was first described in",
    "The university was established by an act of",
    "In the 2014 season, the team won",
    "The cathedral was rebuilt between",
    "In this study, we measured the effect of",
    "The treaty was signed by the representatives of",
    "The album was released on",
    "According to the census, the population was",
    "The engine has a displacement of",
    "In the election of that year, the party",
    "The theorem was proved in",
    "The spacecraft was launched from",
    "The disease is caused by",
    "It was past midnight when the inspector knocked at the door of",
    "1. Rent. The tenant shall pay",
    "Minutes of the board meeting held on",
    "Dear customer, your order number",
    "Invoice 20417\nDate:",
    "| Item | Quantity | Price |\n| --- | --- | --- |\n|",
    "import os\nimport json\n\n\ndef load_settings(",
    "function parseRequest(request) {\n  const",
    '{"id": 48213, "name": "',
    "CREATE TABLE orders (",
    "#include <stdio.h>\n\nstatic int",
    "这座城市建于1368年，位于",
    "该公司去年的营业收入为",
    "他出生于1952年，毕业于",
)


class Progress(StoppingCriteria):
    """Stops nothing, and counts each step's tokens on a progress bar."""

    def __init__(self, bar: tqdm, cost: float) -> None:
        self.bar, self.cost = bar, cost

    def __call__(self, input_ids: Tensor, scores: Any, **kwargs: Any) -> Tensor:
        self.bar.update(self.cost * len(input_ids))
        return torch.zeros(len(input_ids), dtype=torch.bool, device=input_ids.device)


def write_samples(model: PicCompressorModel, length: int, progress: Progress) -> list[list[int]]:
    """`length` tokens after each opening: prose, records, code and Chinese, sampled with a fixed seed."""
    start = [model.tokenizer.bos_token_id] if model.layout.sink[0] == model.tokenizer.bos_token_id else []
    openings = [model.layout.ids(opening)[: length // 2] for opening in OPENINGS]
    ids, mask = pad_left([model.reader.tensor(start + opening) for opening in openings])
    sampling = {"do_sample": True, "temperature": 1.0, "top_k": 50, "max_new_tokens": length}
    special = sorted({*model.tokenizer.all_special_ids, *model.stop_ids})
    config = GenerationConfig(**GREEDY | sampling | {"suppress_tokens": special})
    with torch.random.fork_rng(devices=[model.device] if model.device.type == "cuda" else []):
        torch.manual_seed(0)
        rows = model.generate(ids, mask, generation_config=config, stopping_criteria=StoppingCriteriaList([progress]))
    return [(opening + row[ids.shape[1] :])[:length] for opening, row in zip(openings, rows.tolist(), strict=True)]
