"""A chat beside the whole history and beside its truncation: next replies, early facts, speed and cache.

Long histories are held-out conversations, one after another.
"""

import math
import statistics
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from transformers import AutoModel

from pic_compressor import Chat, PicCompressorModel
from pic_compressor.data import Conversation, hold_out_conversations, load_conversations
from pic_compressor.evaluation.report import summarize
from pic_compressor.model.attention.cache import MemoryCache, Part
from pic_compressor.model.decoder.branches import Tree
from pic_compressor.model.inputs.segments import Tokens
from pic_compressor.training.losses import token_losses

from . import harness
from .meters import cache_bytes, seconds

HISTORY_TOKENS = 4000
SMALL_BUDGET = 256
FACTS = [
    ("My dog is called Pepper.", "What is my dog called?", "Pepper"),
    ("My locker number is 583.", "What is my locker number?", "583"),
    ("I was born in Lisbon.", "Where was I born?", "Lisbon"),
    ("I am allergic to walnuts.", "What am I allergic to?", "walnut"),
    ("My sister works as a pilot.", "What does my sister work as?", "pilot"),
    ("My bicycle is yellow.", "What colour is my bicycle?", "yellow"),
]
FACT_TURNS = 200


def exchanges(conversations: Sequence[Conversation]) -> list[tuple[str, str]]:
    return [(a["content"], b["content"]) for own in conversations for a, b in zip(own[::2], own[1::2], strict=False)]


def prefix(model: PicCompressorModel, messages: list[dict[str, Any]]) -> list[Part]:
    """The parts before the last message's own text."""
    *earlier, last = messages
    content = last["content"]
    while isinstance(content[-1], list):
        content = [*content[:-1], *content[-1]]
    return [*model.layout.chat([*earlier, {**last, "content": [*content[:-1], Tokens("", [], [])]}])[:-2]]


def views(chat: Chat) -> dict[str, list[Part]]:
    """What precedes the next message. The truncation keeps as many of the last tokens as the chat has positions."""
    model, ours = chat.model, prefix(chat.model, chat.context("?"))
    whole = model.layout.turns(chat.messages).ids
    kept = sum(map(len, ours)) - len(model.layout.sink)
    return {"chat": ours, "truncated": [model.layout.sink, whole[-kept:]], "whole": [model.layout.sink, whole]}


def reply_losses(
    model: PicCompressorModel, past: MemoryCache, message: str, reply: str, between: Sequence[int] = ()
) -> list[float]:
    given = [*between, *model.layout.ids(message), *model.layout.turn_end]
    wanted = [*model.layout.ids(reply), model.tokenizer.eos_token_id]
    hidden = model.reader.read(past.fork([0]), [given + wanted[:-1]], keep=len(wanted))
    return token_losses(model.reader, hidden, model.reader.tensor(wanted)).tolist()


def perplexities(losses: dict[str, list[list[float]]]) -> dict[str, Any]:
    """With the chat's perplexity over the truncation's, whose interval is paired by reply."""
    losses["chat over truncated"] = harness.differences(losses["chat"], losses["truncated"])
    means = summarize({name: {"loss": own} for name, own in losses.items()})
    result = {name: {key: round(math.exp(x), 3) for key, x in own["loss"].items()} for name, own in means.items()}
    return {"replies": len(losses["chat"]), "perplexity": result}


def long_history(model: PicCompressorModel, turns: list[tuple[str, str]]) -> tuple[Chat, list[tuple[str, str]]]:
    """A chat after `HISTORY_TOKENS`, and the exchanges that follow."""
    chat, tokens = Chat(model), 0
    while tokens < HISTORY_TOKENS:
        chat.add(*turns[len(chat.messages) // 2])
        tokens += len(model.layout.turns(chat.messages[-2:]).ids)
    return chat, turns[len(chat.messages) // 2 :]


def next_replies(model: PicCompressorModel, held_out: list[Conversation], histories: int) -> dict[str, Any]:
    long: dict[str, list[list[float]]] = {"chat": [], "truncated": []}
    for first in range(0, len(held_out), len(held_out) // histories)[:histories]:
        chat, following = long_history(model, exchanges(held_out[first:]))
        for number, exchange in enumerate(following[:45]):
            if number % 5 == 0:  # truncation is read again every fifth reply, and meanwhile gets the new turns free
                truncated, since = model.reader.prefill([views(chat)["truncated"]]), len(chat.messages)
            between = model.layout.turns(chat.messages[since:]).ids
            long["truncated"].append(reply_losses(model, truncated, *exchange, between))
            long["chat"].append(reply_losses(model, model.reader.prefill([views(chat)["chat"]]), *exchange))
            chat.add(*exchange)
    short: dict[str, list[list[float]]] = {"chat": [], "truncated": [], "whole": []}
    for conversation in [own for own in held_out if len(own) >= 12][::4]:
        *earlier, exchange = exchanges([conversation])[:-2]  # the last ones only say thanks and goodbye
        chat = Chat(model, budget=SMALL_BUDGET)
        for own in earlier:
            chat.add(*own)
        for name, parts in views(chat).items():
            short[name].append(reply_losses(model, model.reader.prefill([parts]), *exchange))
    return {"long": perplexities(long), "single": perplexities(short)}


def early_facts(model: PicCompressorModel, held_out: list[Conversation], histories: int) -> dict[str, Any]:
    """The facts open each chat, in a different order. Each is asked for apart, and the asking is not recorded."""
    tree = Tree([], [model.layout.ids(question) + model.layout.turn_end for _, question, _ in FACTS])
    replies: dict[str, list[str]] = {"chat": [], "memory": [], "truncated": []}
    for number in range(histories):
        told = [(fact, "Thank you, I will remember that.") for fact, _, _ in FACTS[2 * number :] + FACTS[: 2 * number]]
        chat = Chat(model)
        for exchange in (told + exchanges(held_out[number * len(held_out) // histories :]))[: FACT_TURNS // 2]:
            chat.add(*exchange)
        replies["chat"] += [chat._reply(question, 24, {}).text for _, question, _ in FACTS]
        for name, view in {"memory": "chat", "truncated": "truncated"}.items():
            replies[name] += map(model.layout.text, model.continue_trees([views(chat)[view]], [tree], 24))
    wanted = [answer.lower() for _, _, answer in FACTS] * histories
    found = {name: sum(a in text.lower() for a, text in zip(wanted, own, strict=True)) for name, own in replies.items()}
    return {"asked": len(wanted), "turn": FACT_TURNS, "found": found, "replies": replies["chat"]}


def timing(model: PicCompressorModel, held_out: list[Conversation]) -> dict[str, Any]:
    """Three replies in a row. `upkeep` is the compression that follows a reply, over the whole history."""
    made: list[Any] = []
    upkeep = seconds(lambda: made.extend(long_history(model, exchanges(held_out))))
    chat, following = made
    result = {"tokens": len(model.layout.turns(chat.messages).ids), "upkeep_seconds": upkeep / (len(chat.messages) / 2)}
    times: dict[str, list[float]] = {"chat": [], "rereading": []}
    for message, reply in following[:3]:
        plain = model.prepare_inputs([*chat.messages, {"role": "user", "content": message}])["input_ids"]
        times["chat"].append(seconds(partial(chat._reply, message, 1, {})))
        times["rereading"].append(seconds(lambda ids=plain: made.append(model.decoder(ids, logits_to_keep=1).cache)))  # type: ignore[misc]
        past = model.reader.prefill([model.layout.chat(chat.context(message), add_generation_prompt=True)])
        sizes = {"chat": round(past.nbytes / 1e6, 1), "rereading": round(cache_bytes(made.pop()) / 1e6, 1)}
        chat.add(message, reply)
    spreads = {name: [round(f(own), 2) for f in (statistics.median, min, max)] for name, own in times.items()}
    return {**result, "first_token_seconds": spreads, "cache_mb": sizes}


@torch.no_grad()
def main() -> None:
    parser = harness.options(__doc__, "chat")
    parser.add_argument(
        "--parts", nargs="+", choices=("replies", "facts", "timing"), default=("replies", "facts", "timing")
    )
    parser.add_argument("--histories", type=int, default=3)
    options = parser.parse_args()
    model = AutoModel.from_pretrained(options.model)
    held_out = hold_out_conversations(load_conversations(options.data))[1]
    parts: dict[str, Any] = {
        "replies": partial(next_replies, histories=options.histories),
        "facts": partial(early_facts, histories=options.histories),
        "timing": timing,
    }
    for name in options.parts:
        result = parts[name](model, held_out)
        harness.save(options.json, harness.load(options.json) | {name: result})


if __name__ == "__main__":
    main()
