"""A server on a free loopback port, in a thread; and a tiny decoder that says what it is told to."""

import threading
import time
from contextlib import contextmanager

import httpx
import torch
from openai import OpenAI

from pic_compressor.engine.replies import Reply
from pic_compressor.server import Settings
from pic_compressor.server.running import listen, make_server

from . import tiny

TOOL_TEMPLATE = (
    "{% if tools %}<|im_start|>system\n{% for tool in tools %}{{ tool.function | tojson }}\n{% endfor %}<|im_end|>\n"
    "{% endif %}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content.split('</think>')[-1] }}"
    "{% for call in m.tool_calls %}<tool_call>\n{{ call.function | tojson }}\n</tool_call>{% endfor %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def tool_model(template=TOOL_TEMPLATE, architecture="qwen2"):
    decoder = tiny.make_decoder(architecture, max_position_embeddings=4096, num_hidden_layers=1)
    config = tiny.PicCompressorConfig(segment_size=99)
    return tiny.PicCompressorModel(config, decoder, tiny.make_tokenizer(template=template))


def script(monkeypatch, model, say):
    """Have replies favour the tokens of `say(prompt)`, and then their end. A grammar still has the last word."""
    begin, advance = Reply.__init__, Reply.advance

    def scripted_begin(reply, _, prompt_ids, *arguments):
        begin(reply, model, prompt_ids, *arguments)
        reply.script = model.tokenizer.encode(say(model.tokenizer.decode(prompt_ids)), add_special_tokens=False)

    def scripted_advance(reply, logits):
        wanted = [*reply.script[len(reply.ids) :], model.tokenizer.eos_token_id][0]
        return advance(reply, logits.index_fill(0, torch.tensor(wanted), 1000))

    monkeypatch.setattr(Reply, "__init__", scripted_begin)
    monkeypatch.setattr(Reply, "advance", scripted_advance)


class Served:
    def __init__(self, app, port):
        self.state, self.port, self.url = app.state, port, f"http://127.0.0.1:{port}"
        self.http = httpx.Client(base_url=self.url, trust_env=False, timeout=60)
        self.key = next(iter(app.state.settings.api_keys), "none")
        self.client = self.openai(self.key)

    def openai(self, key):
        return OpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0, http_client=self.http)

    def chat(self, content, system=None, key=None, **options):
        messages = [{"role": "system", "content": system}] if system else []
        parts = content if isinstance(content, str) else [as_part(part) for part in content]
        messages.append({"role": "user", "content": parts})
        return self.openai(key or self.key).chat.completions.create(
            model="any", messages=messages, **{"max_tokens": 8, "temperature": 0, **options}
        )


def as_part(part):
    return {"type": "text", "text": part} if isinstance(part, str) else part


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@contextmanager
def served(model, **options):
    settings = Settings(port=0, **options)
    with listen(settings) as listener:
        server = make_server(model, settings)
        own = Served(server.config.app, listener.getsockname()[1])
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            with own.http:
                yield own
        finally:
            server.should_exit = True
            thread.join()
