"""A server on a free loopback port, in a thread."""

import threading
import time
from contextlib import contextmanager

import httpx
from openai import OpenAI

from pic_compressor.server import Settings
from pic_compressor.server.running import listen, make_server


class Served:
    def __init__(self, app, port):
        self.state, self.port, self.url = app.state, port, f"http://127.0.0.1:{port}"
        self.http = httpx.Client(base_url=self.url, trust_env=False, timeout=60)
        self.client = self.openai("none")

    def openai(self, key):
        return OpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0, http_client=self.http)

    def chat(self, content, system=None, key="none", **options):
        messages = [{"role": "system", "content": system}] if system else []
        parts = content if isinstance(content, str) else [as_part(part) for part in content]
        messages.append({"role": "user", "content": parts})
        return self.openai(key).chat.completions.create(model="any", messages=messages, **{"max_tokens": 8, **options})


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
