"""How much drafts speed a reply up, beside transformers' own prompt lookup, and whether the reply stays the same."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from transformers import AutoModelForCausalLM
from transformers.generation import BaseStreamer

from pic_compressor import PicCompressorModel
from pic_compressor.data import Passage, load_passages
from pic_compressor_cli.inputs import load_checkpoint

from . import harness
from .pages import table

NEW_TOKENS = 64
LOOKUP_TOKENS = 10  # as in transformers' guide
QUOTE = "\n\nRepeat the text word for word."
SUMMARISE = "\n\nSummarise the text."
UNSOURCED = ["Write a poem about the sea.", "Invent a name for a bakery, and say why.", "What makes a good teacher?"]
COLUMNS = {
    "drafts": "PIC",
    "plain": "PIC, `draft=False`",
    "lookup": "transformers, prompt lookup",
    "stock": "transformers",
}


class Clock(BaseStreamer):
    """The tokens after the pass that reads the prompt, and the seconds that they took."""

    def __init__(self) -> None:
        self.puts: list[tuple[float, int]] = []

    def put(self, value: torch.Tensor) -> None:
        self.puts.append((time.perf_counter(), value.numel()))

    def end(self) -> None:
        self.tokens, self.seconds = sum(count for _, count in self.puts[2:]), self.puts[-1][0] - self.puts[1][0]


def race(runs: list[dict[str, Callable[..., torch.Tensor]]]) -> dict[str, Any]:
    """Each run has the contenders on one prompt. They take turns."""
    tokens, seconds, same = Counter[str](), defaultdict[str, float](float), 0
    for contenders in runs:
        replies = {}
        for name, generate in contenders.items():
            replies[name] = generate(streamer=(clock := Clock()), max_new_tokens=NEW_TOKENS, do_sample=False)
            tokens[name] += clock.tokens
            seconds[name] += clock.seconds
        same += torch.equal(replies["drafts"], replies["plain"])
    return {"rates": {name: round(tokens[name] / seconds[name], 1) for name in tokens}, "same": same, "of": len(runs)}


def race_answers(model: PicCompressorModel, passages: list[Passage]) -> dict[str, Any]:
    """Whole calls of `ask` on a memory, with its text to draft from."""
    seconds, same = defaultdict[str, float](float), []
    for passage in passages:
        memory = model.compress(passage.text)
        model.ask(passage.questions[0].text, memory, 1)  # neither contender should pay for placing it
        for question in passage.questions:
            answers = set()
            for name, draft in {"drafts": passage.text, "plain": False}.items():
                start = time.perf_counter()
                answers.add(model.ask(question.text, memory, draft=draft))
                seconds[name] += time.perf_counter() - start
            same.append(len(answers) == 1)
    rates = {name: round(len(same) / total, 2) for name, total in seconds.items()}
    return {"rates": rates, "same": sum(same), "of": len(same)}


def measure(model: PicCompressorModel, passages: list[Passage]) -> dict[str, Any]:
    peer = AutoModelForCausalLM.from_pretrained(model.config.base_model, dtype=torch.float32)

    def contenders(content: Any, draft: bool | str = True) -> dict[str, Callable[..., torch.Tensor]]:
        inputs = model.prepare_inputs([{"role": "user", "content": content}])
        ours, stock = partial(model.generate, **inputs), partial(peer.generate, **inputs)
        peers = {"lookup": partial(stock, prompt_lookup_num_tokens=LOOKUP_TOKENS), "stock": stock}
        pic: dict[str, Any] = {"drafts": partial(ours, draft=draft), "plain": partial(ours, draft=False)}
        return pic if "memory" in inputs else {**pic, **peers}

    for generate in contenders("Hello.").values():
        generate(max_new_tokens=2)
    texts = [passage.text for passage in passages]
    return {
        "Quoting a text": race([contenders(text + QUOTE) for text in texts]),
        "Quoting a memory": race([contenders([model.compress(text), QUOTE], text) for text in texts]),
        "Summarising a text": race([contenders(text + SUMMARISE) for text in texts]),
        "Writing with no source": race(list(map(contenders, UNSOURCED))),
        "`ask` on a memory (whole answers a second)": race_answers(model, passages),
    }


def tables() -> dict[str, str]:
    rows = []
    for task, result in harness.recorded("drafting")["tasks"].items():
        rates = result["rates"]
        speeds = [f"{rates[name]:.1f}" if name in rates else "" for name in COLUMNS]
        gains = [f"{rates['drafts'] / rates[name]:.2f}x" if name in rates else "" for name in ("plain", "lookup")]
        rows.append([task, *speeds, *gains, f"{result['same']} of {result['of']}"])
    header = ["Tokens a second", *COLUMNS.values(), "Over `draft=False`", "Over prompt lookup", "Same reply"]
    return {"drafting": table(header, rows)}


def main() -> None:
    parser = harness.options(__doc__, "drafting", harness.XQUAD)
    parser.add_argument("--paragraphs", type=int, default=3, help="spread evenly over the data")
    options = parser.parse_args()
    model, passages = load_checkpoint(options.model), load_passages(options.data, "validation")
    step = len(passages) // options.paragraphs
    result = harness.stamp(model) | {"model": harness.short_name(model), "threads": torch.get_num_threads()}
    harness.save(options.json, result | {"tasks": measure(model, passages[step // 2 :: step][: options.paragraphs])})


if __name__ == "__main__":
    main()
