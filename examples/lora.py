"""Fine-tune a LoRA adapter with the stock Trainer, reload it, and merge it: python examples/lora.py DATA OUTPUT"""

import argparse

from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModel, Trainer, TrainingArguments

import pic_compressor
from pic_compressor.data import load_passages
from pic_compressor.training import Mix, PicCollator, qa_examples

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data")
parser.add_argument("output")
parser.add_argument("--model", default=pic_compressor.DEFAULT_CHECKPOINT)
parser.add_argument("--steps", type=int, default=100)
options = parser.parse_args()

model = AutoModel.from_pretrained(options.model)
examples = qa_examples(model, load_passages(options.data), Mix())
adapted = get_peft_model(model, LoraConfig(r=4, target_modules=["q_proj", "v_proj"]))
args = TrainingArguments(options.output, max_steps=options.steps, learning_rate=5e-4, per_device_train_batch_size=2)
Trainer(adapted, args, train_dataset=examples, data_collator=PicCollator()).train()
adapted.save_pretrained(f"{options.output}/adapter")

reloaded = PeftModel.from_pretrained(AutoModel.from_pretrained(options.model), f"{options.output}/adapter")
reloaded.merge_and_unload().save_pretrained(f"{options.output}/merged")
