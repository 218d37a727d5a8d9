"""What a memory keeps besides short answers: free replies, the text's continuation and wording, and exact strings."""

import math
import random
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from pic_compressor import PicCompressorModel
from pic_compressor.data import Passage, load_passages, load_texts
from pic_compressor.evaluation import sample_passages
from pic_compressor.evaluation.conditions import truncate
from pic_compressor.evaluation.metric import overlap, words
from pic_compressor.evaluation.report import Scores, summarize
from pic_compressor.tasks.inspection import CUE_TOKENS
from pic_compressor.training.examples import AS_TEXT, Branch, Mix, PicCollator, example, excerpts
from pic_compressor.training.objective import predict

from . import harness, strings

Reads = dict[str, Callable[[list[str]], Any]]  # texts -> what the decoder reads of each

PARTS = ("replies", "language", "strings")
READS = ("no_context", "kv 4", "kv 16", "truncation")  # each beside the full text
REPLY_TOKENS = 40
REPLY_DOCUMENTS = 4  # in a batch
SEGMENTS = 32
CONTINUATION_TOKENS = 64
STRING_DOCUMENTS = 10  # of each kind


def blank_scores() -> dict[str, Scores]:
    return defaultdict(lambda: defaultdict(list))


def forced(model: PicCompressorModel, context: Any, branches: list[Branch]) -> list[tuple[Tensor, Tensor]]:
    """For each branch's scored tokens, given the true ones before them: the loss, and whether each is the likeliest."""
    batch = PicCollator()([example([], AS_TEXT, [], branches)])
    hidden, wanted = predict(model, [context], batch["input_ids"], batch["branch_ids"], batch["labels"])
    logits, sizes = model.decoder.lm_head(hidden).float(), [len(scored) for _, scored in branches]
    losses = torch.nn.functional.cross_entropy(logits, wanted, reduction="none")
    return list(zip(losses.split(sizes), (logits.argmax(dim=-1) == wanted).split(sizes), strict=True))


def reply(model: PicCompressorModel, passages: Sequence[Passage], contexts: list[Any]) -> list[list[list[str]]]:
    """The words of each question's reply from `generate`, with the question after the context and no instruction."""
    chats = [
        [{"role": "user", "content": [*([] if context is None else [context, "\n\n"]), question.text]}]
        for passage, context in zip(passages, contexts, strict=True)
        for question in passage.questions
    ]
    inputs = model.prepare_inputs(chats)
    new = model.generate(**inputs, max_new_tokens=REPLY_TOKENS, do_sample=False)[:, inputs["input_ids"].shape[1] :]
    texts = iter(model.tokenizer.batch_decode(new, skip_special_tokens=True))
    return [[words(next(texts)) for _ in passage.questions] for passage in passages]


def replies(model: PicCompressorModel, reads: Reads, source: str) -> dict[str, Any]:
    passages = sorted(sample_passages(load_passages(source, "validation"), 300), key=lambda passage: len(passage.text))
    scores = blank_scores()
    for at in tqdm(range(0, len(passages), REPLY_DOCUMENTS), desc="Replies"):
        chunk = passages[at : at + REPLY_DOCUMENTS]
        given = {name: reply(model, chunk, read([p.text for p in chunk])) for name, read in reads.items()}
        for name, documents in given.items():
            for passage, own, from_text in zip(chunk, documents, given["full_text"], strict=True):
                pairs = zip(passage.questions, own, strict=True)
                scores[name]["holds_answer"].append([100.0 * holds(said, q.answers) for q, said in pairs])
                scores[name]["like_text"].append([100 * overlap(*pair) for pair in zip(own, from_text, strict=True)])
                scores[name]["words"].append(list(map(len, own)))
    return {**harness.sizes(passages), "conditions": summarize(scores)}


def holds(said: list[str], answers: list[str]) -> bool:
    return any(f" {' '.join(words(answer))} " in f" {' '.join(said)} " for answer in answers)


def language(model: PicCompressorModel, reads: Reads, source: str) -> dict[str, Any]:
    pieces = [own for own in excerpts(model, load_texts(source, "validation"), Mix()) if own[2][CONTINUATION_TOKENS:]]
    chosen, scores = random.Random(0).sample(pieces, SEGMENTS), blank_scores()
    for text, ids, following in tqdm(chosen, desc="Segments"):
        again = model.layout.ids("\n\n") + ids[:CUE_TOKENS], ids[CUE_TOKENS:]
        for name, read in reads.items():
            branches = [(following[:1], following[1 : CONTINUATION_TOKENS + 1]), again]
            (losses, _), (_, hits) = forced(model, read([text])[0], branches)
            scores[name]["continuation_loss"].append(losses.tolist())
            scores[name]["reconstruction"].append((100.0 * hits).tolist())
    conditions = summarize(scores)
    for own in conditions.values():
        own["perplexity"] = {key: round(math.exp(loss), 2) for key, loss in own.pop("continuation_loss").items()}
    return {"documents": len(chosen), "tokens": sum(len(own[1]) for own in chosen), "conditions": conditions}


def exact_strings(model: PicCompressorModel, reads: Reads) -> dict[str, Any]:
    """A string is quoted if greedy decoding writes it after its cue, and asked for through `ask`."""
    rng, scores, ids = random.Random(0), blank_scores(), model.layout.ids
    for kind in tqdm(strings.KINDS, desc="Kinds of string"):
        texts, documents = zip(*(strings.document(kind, rng) for _ in range(STRING_DOCUMENTS)), strict=True)
        for name, read in reads.items():
            contexts = read(list(texts))
            answers = model.ask_many([[fact.question for fact in facts] for facts in documents], contexts, focus=False)
            for facts, context, given in zip(documents, contexts, answers, strict=True):
                quotes = forced(model, context, [(ids(f"\n\n{fact.cue}"), ids(f" {fact.value}")) for fact in facts])
                scores[name][f"{kind} quoted"].append([100.0 * bool(hits.all()) for _, hits in quotes])
                scores[name][f"{kind} asked"].append(
                    [100.0 * (f.value in a) for f, a in zip(facts, given, strict=True)]
                )
    count = STRING_DOCUMENTS * len(strings.KINDS)
    return {"documents": count, "questions": count * strings.STRINGS_EACH, "conditions": summarize(scores)}


@torch.no_grad()
def main() -> None:
    parser = harness.options(__doc__, "fidelity", harness.XQUAD)
    parser.add_argument("--texts", help="articles that were not trained on, for the part named language")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS, help="the others keep their results")
    parser.add_argument("--reads", nargs="+", choices=READS, default=READS, help="the others keep their results")
    options = parser.parse_args()
    if "language" in options.parts and not options.texts:
        parser.error("Give --texts, or leave language out of --parts.")
    model = PicCompressorModel.from_pretrained(options.model)
    reads: Reads = {
        **harness.CONTROLS,
        "kv 4": partial(model.compress, ratio=4),
        "kv 16": partial(model.compress, ratio=16),
        "truncation": lambda texts: [truncate(model, text, 4) for text in texts],
    }
    reads = {name: reads[name] for name in ("full_text", *options.reads)}
    parts: dict[str, Any] = {
        "replies": partial(replies, source=options.data),
        "language": partial(language, source=options.texts),
        "strings": exact_strings,
    }
    for name in options.parts:
        result, held = parts[name](model, reads), harness.load(options.json)
        result["conditions"] = held.get(name, {}).get("conditions", {}) | result["conditions"]
        harness.save(options.json, held | {name: {"dtype": str(model.dtype).removeprefix("torch."), **result}})


if __name__ == "__main__":
    main()
