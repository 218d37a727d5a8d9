"""Compress a file, keep its memory, and ask about it: python examples/question_answering.py FILE QUESTION"""

import argparse
import tempfile
from pathlib import Path

from transformers import AutoModel

import pic_compressor
from pic_compressor.files import read_text

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("file")
parser.add_argument("question")
parser.add_argument("--model", default=pic_compressor.DEFAULT_CHECKPOINT)
options = parser.parse_args()

model = AutoModel.from_pretrained(options.model)
with tempfile.TemporaryDirectory() as folder:
    model.compress(read_text(options.file)).save(Path(folder, "document.memory"))
    memory = model.load_memory(Path(folder, "document.memory"))
print("ask:", model.ask(options.question, memory))

inputs = model.prepare_inputs([{"role": "user", "content": [memory, "\n" + options.question]}])
output = model.generate(**inputs, max_new_tokens=40)
print("generate:", model.tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))
