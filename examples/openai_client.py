"""Ask about files through OpenAI's client. Run it again, in any order of files, and their memories are cached.

Start the server first:  pic-compressor serve
"""

import argparse
from typing import Any

from openai import OpenAI

from pic_compressor.files import read_document

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("files", nargs="+")
parser.add_argument("question")
parser.add_argument("--server", default="http://127.0.0.1:8000")
parser.add_argument("--key", default="none")
options = parser.parse_args()

client = OpenAI(base_url=f"{options.server}/v1", api_key=options.key)
parts: Any = [{"type": "text", "text": text} for text in (*map(read_document, options.files), options.question)]
messages: Any = [{"role": "user", "content": parts}]
reply = client.chat.completions.create(
    model="pic", messages=messages, max_tokens=32, temperature=0, extra_body={"ratio": 4}
)
print(reply.choices[0].message.content)
print(reply.usage and reply.usage.prompt_tokens_details)
