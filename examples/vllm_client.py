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
parser.add_argument("--chat", action="store_true", help="use the chat endpoint, without the task prompt")
options = parser.parse_args()

model = AutoModel.from_pretrained(options.model)
memory = model.compress(read_document(options.file))


def encoded(tensor: torch.Tensor) -> str:
    torch.save(tensor.to("cpu", copy=True), wire := io.BytesIO())  # the form in which the server takes a tensor
    return base64.b64encode(wire.getvalue()).decode()


# What a request leaves out, vLLM takes from the decoder's generation config, a repetition penalty included.
body = {"model": model.decoder_name, "max_tokens": 32, "temperature": 0, "repetition_penalty": 1.0}
if options.chat:  # the server applies the template, so the part holds the memory alone
    parts = [{"type": "prompt_embeds", "data": encoded(memory.embeddings)}, {"type": "text", "text": options.question}]
    path, body["messages"] = "chat/completions", [{"role": "user", "content": parts}]
else:
    path, body["prompt_embeds"] = "completions", encoded(pic_compressor.prompt_embeds(model, options.question, memory))
request = Request(f"{options.server}/v1/{path}", json.dumps(body).encode(), {"Content-Type": "application/json"})
with urlopen(request) as response:
    (choice,) = json.load(response)["choices"]
print((choice["message"]["content"] if options.chat else choice["text"]).strip())
