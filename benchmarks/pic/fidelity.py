"""What a memory keeps besides short answers: free replies, the text's continuation and wording, and exact strings."""

import math
import random
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from pic_compressor import PicCompressorModel
from pic_compressor.data import Passage, load_passages, load_texts
from pic_compressor.evaluation import sample_passages
from pic_compressor.evaluation.metric import overlap, words
from pic_compressor.evaluation.report import Scores, summarize
from pic_compressor.model.decoder.branches import Tree
from pic_compressor.model.hub.card_tables import interval
from pic_compressor.tasks.inspection import CUE_TOKENS
from pic_compressor.training.examples import AS_TEXT, Branch, Mix, PicCollator, example, excerpts
from pic_compressor.training.objective import predict

from . import harness, reads, strings
from .pages import table

REPLY_TOKENS = 40
SEGMENTS = 32
CONTINUATION_TOKENS = 64
STRING_DOCUMENTS = 10  # of each kind
MEASURES = {  # by part
    "replies": {"holds_answer": "Replies that hold the answer, %", "like_text": "Word F1 with the text's reply"},
    "language": {"perplexity": "Perplexity of the continuation", "reconstruction": "Tokens rebuilt, %"},
    "strings": {
        f"{kind} {way}": f"{kind.capitalize()} {way}, %" for way in ("asked", "quoted") for kind in strings.KINDS
    },
}
COLUMNS = ("full_text", "memory-4", "memory-16", "truncation-4", "no_context")


def forced(model: PicCompressorModel, context: Any, branches: list[Branch]) -> list[tuple[Tensor, Tensor]]:
    """For each branch's scored tokens, given the true ones before them: the loss, and whether each is the likeliest."""
    batch = PicCollator()([example([], AS_TEXT, [], branches)])
    hidden, wanted = predict(model, [context], batch["input_ids"], batch["branch_ids"], batch["labels"])
    logits, sizes = model.decoder.lm_head(hidden).float(), [len(scored) for _, scored in branches]
    losses = torch.nn.functional.cross_entropy(logits, wanted, reduction="none")
    return list(zip(losses.split(sizes), (logits.argmax(dim=-1) == wanted).split(sizes), strict=True))


def holds(said: list[str], answers: list[str]) -> bool:
    return any(f" {' '.join(words(answer))} " in f" {' '.join(said)} " for answer in answers)


def reply(model: PicCompressorModel, passages: Sequence[Passage], contexts: list[Any]) -> list[list[str]]:
    """The frozen decoder's greedy reply to each question, which follows its context with no instruction."""
    layout, gap = model.layout, "" if contexts[0] is None else "\n\n"
    trees = [Tree([], [layout.ids(gap + q.text) + layout.turn_end for q in passage.questions]) for passage in passages]
    written = iter(model.continue_trees(list(map(layout.context, contexts)), trees, REPLY_TOKENS))
    return [[layout.text(next(written)) for _ in passage.questions] for passage in passages]


def replies(model: PicCompressorModel, name: str, source: str, count: int) -> tuple[dict[str, int], Scores]:
    passages, respond = sample_passages(load_passages(source, "validation"), count), partial(reply, model)
    given, from_text = (reads.remembered(model, "replies", read, passages, respond) for read in (name, "full_text"))
    scores: Scores = defaultdict(list)
    for passage, texts, references in zip(passages, given, from_text, strict=True):
        said = list(map(words, texts))
        scores["holds_answer"].append(
            [100.0 * holds(s, q.answers) for s, q in zip(said, passage.questions, strict=True)]
        )
        scores["like_text"].append([100 * overlap(s, words(text)) for s, text in zip(said, references, strict=True)])
    return harness.sizes(passages), scores


def language(model: PicCompressorModel, name: str, source: str) -> tuple[dict[str, int], Scores]:
    pieces = excerpts(model, load_texts(source, "validation"), Mix())
    chosen = random.Random(0).sample([piece for piece in pieces if piece[2][CONTINUATION_TOKENS:]], SEGMENTS)
    read = reads.make_read(model, name)
    scores: Scores = defaultdict(list)
    for text, ids, following in tqdm(chosen, desc=reads.title(name)):
        continuation = following[:1], following[1 : CONTINUATION_TOKENS + 1]
        repetition = model.layout.ids("\n\n") + ids[:CUE_TOKENS], ids[CUE_TOKENS:]
        (losses, _), (_, hits) = forced(model, read([text])[0], [continuation, repetition])
        scores["loss"].append(losses.tolist())
        scores["reconstruction"].append((100.0 * hits).tolist())
    return {"documents": SEGMENTS, "tokens": sum(len(ids) for _, ids, _ in chosen)}, scores


def exact_strings(model: PicCompressorModel, name: str) -> tuple[dict[str, int], Scores]:
    """A string is quoted if greedy decoding writes it after its cue, and asked for through `ask`."""
    rng, read, ids = random.Random(0), reads.make_read(model, name), model.layout.ids
    scores: Scores = defaultdict(list)
    for kind in tqdm(strings.KINDS, desc=reads.title(name)):
        texts, documents = zip(*(strings.document(kind, rng) for _ in range(STRING_DOCUMENTS)), strict=True)
        contexts = read(list(texts))
        answers = model.ask_many([[fact.question for fact in facts] for facts in documents], contexts, focus=False)
        for facts, context, given in zip(documents, contexts, answers, strict=True):
            quotes = forced(model, context, [(ids(f"\n\n{fact.cue}"), ids(f" {fact.value}")) for fact in facts])
            scores[f"{kind} quoted"].append([100.0 * bool(hits.all()) for _, hits in quotes])
            scores[f"{kind} asked"].append([100.0 * (f.value in a) for f, a in zip(facts, given, strict=True)])
    count = STRING_DOCUMENTS * len(strings.KINDS)
    return {"documents": count, "questions": count * strings.STRINGS_EACH}, scores


def tables() -> dict[str, str]:
    recorded = harness.recorded("fidelity")

    def cells(result: dict[str, Any], measure: str, names: Sequence[str]) -> list[str]:
        scores, decimals = result["conditions"], int(measure == "perplexity")
        return [interval(scores[name][measure], decimals) if name in scores else "" for name in names]

    rows = [
        [heading, *cells(recorded["135M"][part], measure, COLUMNS)]
        for part, measures in MEASURES.items()
        for measure, heading in measures.items()
    ]
    names = ("full_text", "even-2", "even-4")
    even = [
        [f"{title} ({parts['replies']['questions']} questions)", heading, *cells(parts["replies"], measure, names)]
        for title, parts in recorded.items()
        for measure, heading in MEASURES["replies"].items()
        if "even-4" in parts["replies"]["conditions"]
    ]
    return {
        "fidelity": table(["Measure", *map(reads.title, COLUMNS)], rows),
        "even": table(["Checkpoint", "Measure", *map(reads.title, names)], even, left=2),
    }


@torch.no_grad()
def main() -> None:
    parser = harness.options(__doc__, "fidelity", harness.XQUAD)
    reads.add_options(parser)
    parser.add_argument("--texts", help="articles that were not trained on, for the part named language")
    parser.add_argument("--parts", nargs="+", choices=MEASURES, default=list(MEASURES))
    parser.add_argument("--reads", nargs="+", default=COLUMNS, help="also even-4; those that the file holds are kept")
    parser.add_argument("--questions", type=int, default=300, help="for the part named replies")
    options = parser.parse_args()
    if "language" in options.parts and not options.texts:
        parser.error("Give --texts, or leave language out of --parts.")
    model, title = reads.load(options)
    stamp = harness.stamp(model)
    parts: dict[str, Any] = {
        "replies": partial(replies, source=options.data, count=options.questions),
        "language": partial(language, source=options.texts),
        "strings": exact_strings,
    }
    for part in options.parts:
        conditions = reads.current(options.json, title, part)
        for name in [name for name in options.reads if name not in conditions]:
            sizes, scores = parts[part](model, name)
            means = summarize({name: scores})[name]
            if "loss" in means:
                means["perplexity"] = {key: round(math.exp(loss), 2) for key, loss in means.pop("loss").items()}
            uses_our_weights = reads.is_memory(name) or part == "strings"
            conditions[name] = (stamp if uses_our_weights else harness.stamp()) | means
            result = {"dtype": harness.precision(model), **sizes, "conditions": conditions}
            harness.keep(options.json, title, part, result)


if __name__ == "__main__":
    main()
