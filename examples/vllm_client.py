"""Ask vLLM's OpenAI-compatible server about a file, sending its memory in place of its text.

Start the server first:  vllm serve HuggingFaceTB/SmolLM2-135M-Instruct --enable-prompt-embeds
"""

import argparse
import base64
import io
import json
from urllib.request import Request, urlopen

import torch
from transformers import AutoModel

import pic_compressor
from pic_compressor.files import read_document

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("file")
parser.add_argument("question")
parser.add_argument("--server", default="http://localhost:8000")
parser.add_argument("--model", default=pic_compressor.EMBEDDINGS_CHECKPOINT)
options = parser.parse_args()

model = AutoModel.from_pretrained(options.model)
tensor = pic_compressor.prompt_embeds(model, options.question, model.compress(read_document(options.file)))

torch.save(tensor, wire := io.BytesIO())  # the form in which the server takes a tensor
body = {
    "model": model.decoder_name,
    "prompt_embeds": base64.b64encode(wire.getvalue()).decode(),
    "max_tokens": 32,
    "temperature": 0,
}
request = Request(f"{options.server}/v1/completions", json.dumps(body).encode(), {"Content-Type": "application/json"})
with urlopen(request) as response:
    print(json.load(response)["choices"][0]["text"].strip())
