"""Pre-train a new compressor to rebuild and continue text: python examples/pretrain.py DATA OUTPUT"""

import argparse

from transformers import TrainingArguments

from pic_compressor import PicCompressorConfig, PicCompressorModel
from pic_compressor.data import load_texts
from pic_compressor.training import Mix, PicTrainer, fit_rarity, pretraining_examples

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data")
parser.add_argument("output")
parser.add_argument("--base", default=PicCompressorConfig.base_model)
parser.add_argument("--steps", type=int, default=200)
options = parser.parse_args()

model = PicCompressorModel(PicCompressorConfig(base_model=options.base))
texts = load_texts(options.data)
fit_rarity(model, texts)
args = TrainingArguments(options.output, max_steps=options.steps, learning_rate=5e-4, per_device_train_batch_size=2)
trainer = PicTrainer(
    model, args, {"objective": "pretrain"}, train_dataset=pretraining_examples(model, texts, Mix(ratios=[4, 16]))
)
trainer.train()
trainer.save_model()
