"""What a segment should see of the text before it: nothing, its memory as on a CPU, or its end as on a GPU.

The documents are of SQuAD's training set, from the tenth that training holds out.
"""

import random
from collections import defaultdict
from typing import Any
from unittest.mock import patch

import torch
from tqdm.auto import tqdm

from pic_compressor import Memory, PicCompressorModel
from pic_compressor.data import Passage, hold_out_passages, load_passages
from pic_compressor.evaluation import join_passages
from pic_compressor.evaluation.answers import answer_scores
from pic_compressor.evaluation.report import summarize
from pic_compressor.model.hub.card_tables import interval
from pic_compressor.model.writers import schedule
from pic_compressor.training.examples import AS_TEXT, PicCollator, example
from pic_compressor.training.losses import token_losses
from pic_compressor.training.objective import predict

from . import harness, reads
from .pages import table

SETTINGS = {"lone": "Nothing", "memory": "The memory before it", "overlap": "The text before it, as on a GPU"}
PARAGRAPHS, QUESTIONS = 12, 20  # of each document


def compress(model: PicCompressorModel, text: str, setting: str, context_slots: int) -> Memory:
    model.config.context_slots = 0 if setting == "lone" else context_slots
    with patch.object(schedule, "IN_ORDER_ON", () if setting == "overlap" else (model.device.type,)):
        return model.compress(text)


@torch.no_grad()
def measure(model: PicCompressorModel, documents: list[Passage], context_slots: int) -> dict[str, Any]:
    """The divergence is on the true answers, from the whole memory. F1 is that of `ask`, which focuses."""
    scores: dict[str, Any] = {setting: defaultdict(list) for setting in SETTINGS}
    for document in tqdm(documents):
        questions = [question.text for question in document.questions]
        tree, answers = model.question_tree(questions), [model.layout.ids(q.answers[0]) for q in document.questions]
        batch = PicCollator()([example([], AS_TEXT, tree.stem, list(zip(tree.branches, answers, strict=True)))])
        tokens = batch["input_ids"], batch["branch_ids"], batch["labels"]
        teacher, _ = predict(model, [document.text], *tokens)
        for setting, score in scores.items():
            memory = compress(model, document.text, setting, context_slots)
            losses = token_losses(model.reader, predict(model, [memory], *tokens)[0], teacher)
            score["divergence"] += [part.tolist() for part in losses.split(list(map(len, answers)))]
            score["f1"] += [[f1] for f1 in answer_scores([document], model.ask_many([questions], [memory]))["f1"][0]]
    return summarize(scores)


def tables() -> dict[str, str]:
    rows = [
        [title, label, interval(result[setting]["divergence"], 2), interval(result[setting]["f1"], 0)]
        for title, result in harness.recorded("segments")["models"].items()
        for setting, label in SETTINGS.items()
    ]
    return {"segments": table(["Checkpoint", "A segment sees", "KL from the text", "F1 of `ask`"], rows, left=2)}


def main() -> None:
    parser = harness.options(__doc__, "segments", "rajpurkar/squad")
    reads.add_options(parser)
    parser.add_argument("--documents", type=int, default=5)
    options, rng = parser.parse_args(), random.Random(0)
    (model, title), (_, held_out) = reads.load(options), hold_out_passages(load_passages(options.data))
    chosen = rng.sample(join_passages(held_out, PARAGRAPHS), options.documents)
    documents = [Passage(document.text, rng.sample(document.questions, QUESTIONS)) for document in chosen]
    setting = harness.stamp(model) | harness.sizes(documents) | {"context_slots": model.config.context_slots}
    harness.keep(options.json, "models", title, setting | measure(model, documents, model.config.context_slots))


if __name__ == "__main__":
    main()
