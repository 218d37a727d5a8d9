"""Compress worked examples for in-context learning: python examples/finetune_gsm8k.py openai/gsm8k:main OUTPUT"""

import argparse

from transformers import AutoModel, TrainingArguments

import pic_compressor
from pic_compressor.data import Passage, load_passages
from pic_compressor.training import Mix, PicTrainer, qa_examples

SHOTS = 2
INSTRUCTION = "Solve the next problem in the same way."

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data")
parser.add_argument("output")
parser.add_argument("--model", default=pic_compressor.DEFAULT_CHECKPOINT)
parser.add_argument("--steps", type=int, default=200)
options = parser.parse_args()

# The context of each problem is the solved problems that come before it.
problems = [p.questions[0] for p in load_passages(options.data, context="question", answers="answer")]
solved = [f"Question: {problem.text}\n{problem.answers[0]}" for problem in problems]
*passages, held_out = (
    Passage("\n\n".join(solved[at - SHOTS : at]), [problems[at]]) for at in range(SHOTS, len(problems), SHOTS + 1)
)

model = AutoModel.from_pretrained(options.model)
args = TrainingArguments(options.output, max_steps=options.steps, learning_rate=2e-4, per_device_train_batch_size=2)
trainer = PicTrainer(model, args, {"objective": "qa"}, train_dataset=qa_examples(model, passages, Mix(), INSTRUCTION))
trainer.train()
trainer.save_model()
print(model.eval().ask(held_out.questions[0].text, model.compress(held_out.text), 128, INSTRUCTION))
