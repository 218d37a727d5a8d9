"""Fine-tune on questions in SQuAD's schema, then evaluate: python examples/finetune_squad.py rajpurkar/squad OUTPUT"""

import argparse

from transformers import AutoModel, TrainingArguments

import pic_compressor
from pic_compressor.data import hold_out_passages, load_passages
from pic_compressor.evaluation import evaluate_answers, sample_passages
from pic_compressor.results import table
from pic_compressor.training import Mix, PicTrainer, qa_examples

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data")
parser.add_argument("output")
parser.add_argument("--model", default=pic_compressor.DEFAULT_CHECKPOINT)
parser.add_argument("--steps", type=int, default=200)
options = parser.parse_args()

model = AutoModel.from_pretrained(options.model)
passages, held_out = hold_out_passages(load_passages(options.data))
args = TrainingArguments(options.output, max_steps=options.steps, learning_rate=2e-4, per_device_train_batch_size=2)
trainer = PicTrainer(
    model, args, {"objective": "qa"}, train_dataset=qa_examples(model, passages, Mix(group_sizes=[1, 1, 4]))
)
trainer.train()
result = evaluate_answers(model.eval(), sample_passages(held_out, 100))
print(table(result))
model.record_result("Held out from the training data", result)
trainer.save_model()
