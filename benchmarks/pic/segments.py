"""What a segment should see: a calibrated compressor's divergence from the text, by segment length and context."""

import random

import torch

from pic_compressor import PicCompressorModel
from pic_compressor.data import hold_out_passages, load_passages
from pic_compressor.evaluation import join_passages
from pic_compressor.training.examples import AS_TEXT, PicCollator, example
from pic_compressor.training.losses import token_losses
from pic_compressor.training.objective import predict

from . import harness
from .meters import now
from .pages import table

SETTINGS = ((256, 0), (256, 128), (256, 512), (1024, 0))  # a segment's tokens, and the earlier slots that it sees
PARAGRAPHS, QUESTIONS = 16, 30  # of each document


@torch.no_grad()
def main() -> None:
    parser = harness.options(__doc__, "segments", "rajpurkar/squad")
    parser.set_defaults(model="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--documents", type=int, default=3)
    options, rng = parser.parse_args(), random.Random(0)
    model = PicCompressorModel.from_decoder(options.model)
    documents = rng.sample(
        join_passages(hold_out_passages(load_passages(options.data))[1], PARAGRAPHS), options.documents
    )
    losses: dict[tuple[int, int], list[torch.Tensor]] = {setting: [] for setting in SETTINGS}
    seconds = dict.fromkeys(SETTINGS, 0.0)
    for document in documents:
        document.questions = rng.sample(document.questions, QUESTIONS)
        tree = model.question_tree([question.text for question in document.questions])
        answers = [model.layout.ids(question.answers[0]) for question in document.questions]
        batch = PicCollator()([example([], AS_TEXT, tree.stem, list(zip(tree.branches, answers, strict=True)))])
        tokens = batch["input_ids"], batch["branch_ids"], batch["labels"]
        teacher, _ = predict(model, [document.text], *tokens)
        for setting in SETTINGS:
            model.config.segment_size, model.config.context_slots = setting
            start, memory = now(), model.compress(document.text)
            seconds[setting] += now() - start
            losses[setting].append(token_losses(model.reader, predict(model, [memory], *tokens)[0], teacher))
    rows = [
        {"tokens": size, "slots": slots, "divergence": round(float(torch.cat(losses[size, slots]).mean()), 3)}
        | {"time": round(seconds[size, slots] / seconds[SETTINGS[0]], 2)}
        for size, slots in SETTINGS
    ]
    harness.save(options.json, {**harness.sizes(documents), "paragraphs": PARAGRAPHS, "settings": rows})


def tables() -> dict[str, str]:
    own = harness.recorded("segments")
    rows = [[f"{row['tokens']:,}", str(row["slots"]), f"{row['divergence']:.2f}"] for row in own["settings"]]
    method = (
        f"Calibrated SmolLM2-135M at 4x, on the answers to {own['questions']} held-out SQuAD questions about "
        f"{own['documents']} documents of {own['paragraphs']} paragraphs (`benchmarks.pic.segments`)."
    )
    return {
        "segments": table(["`segment_size`", "`context_slots`", "KL from the text"], rows, left=0) + "\n\n" + method
    }


if __name__ == "__main__":
    main()
