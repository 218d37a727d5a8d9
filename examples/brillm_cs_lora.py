"""Fine-tune BriLLM-CS with LoRA and the stock Trainer, save the adapter alone, then reload and merge it.

python examples/brillm_cs_lora.py DATA ADAPTER_FOLDER
"""

import argparse
from pathlib import Path

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import modeling_brillm_cs
from modeling_brillm_cs.sources import read_documents
from modeling_brillm_cs.training.corpus import Windows, encode, hold_out

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", help="a Hub dataset id, a folder or a file")
parser.add_argument("output")
parser.add_argument("--model", default=modeling_brillm_cs.DEFAULT_CHECKPOINT)
parser.add_argument("--steps", type=int, default=200)
options = parser.parse_args()
if any(Path(options.output).glob("*")):
    parser.error("the output folder is not empty")

tokenizer = AutoTokenizer.from_pretrained(options.model)
stream, _, held_out = hold_out(encode(tokenizer, read_documents(options.data)), share=0.1)
sample = torch.cat(held_out)[None, :1024].long()

base = AutoModelForCausalLM.from_pretrained(options.model)
with torch.no_grad():
    before = base(sample, labels=sample).loss

lora = LoraConfig(task_type="CAUSAL_LM", r=8, target_modules=["shared", "readout", "gate_in", "gate_out"])
model = get_peft_model(base, lora)
args = TrainingArguments(
    options.output, max_steps=options.steps, learning_rate=3e-3, per_device_train_batch_size=2, save_strategy="no"
)
Trainer(model, args, train_dataset=Windows(stream, length=256)).train()
model.save_pretrained(options.output)

merged = PeftModel.from_pretrained(
    AutoModelForCausalLM.from_pretrained(options.model), options.output
).merge_and_unload()
with torch.no_grad():
    print(f"Held-out loss: {before:.4f} before, {merged(sample, labels=sample).loss:.4f} after")
