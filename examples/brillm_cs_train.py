"""Train BriLLM-CS from Python, step by step. `brillm-cs train` does the same, and writes a card.

python examples/brillm_cs_train.py DATA OUTPUT_FOLDER
"""

import argparse

from modeling_brillm_cs import BrillmCsConfig, BrillmCsForCausalLM
from modeling_brillm_cs.evaluation import evaluate, fit_gates
from modeling_brillm_cs.ngrams import KneserNey
from modeling_brillm_cs.sources import read_documents
from modeling_brillm_cs.training.corpus import Windows, encode, hold_out
from modeling_brillm_cs.training.tokenizer import train_tokenizer
from modeling_brillm_cs.training.trainer import BrillmCsTrainer, BrillmCsTrainingArguments

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", help="a Hub dataset id, a folder or a file")
parser.add_argument("output")
parser.add_argument("--steps", type=int, default=1000)
options = parser.parse_args()

texts = read_documents(options.data)
tokenizer = train_tokenizer(texts)
stream, gate_documents, test_documents = hold_out(encode(tokenizer, texts), share=0.03)

config = BrillmCsConfig(vocab_size=len(tokenizer), memory="hybrid")
config.pad_token_id, config.eos_token_id = tokenizer.pad_token_id, tokenizer.eos_token_id
model = BrillmCsForCausalLM.from_corpus(config, stream)
args = BrillmCsTrainingArguments(options.output, max_steps=options.steps, save_strategy="no")
trainer = BrillmCsTrainer(model, args, train_dataset=Windows(stream, length=32), processing_class=tokenizer)
trainer.train()
fit_gates(model, gate_documents)
trainer.save_model()

print(evaluate(model, test_documents, KneserNey(stream, len(tokenizer)), gate_documents))
