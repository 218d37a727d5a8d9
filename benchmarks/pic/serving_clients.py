"""Starts a server on loopback."""

import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import httpx

START_SECONDS = 180
FRESH = httpx.Limits(max_keepalive_connections=0)  # llama-server closes a connection after a stream, unannounced
CHAT = "/v1/chat/completions"


def ours(checkpoint: str, *flags: str) -> list[str]:
    return [sys.executable, "-m", "pic_compressor_cli", "serve", "--model", checkpoint, *flags]


@contextmanager
def started(command: Sequence[str]) -> Iterator[httpx.Client]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen([*command, "--host", "127.0.0.1", "--port", str(port)], stdout=log, stderr=log) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=600, limits=FRESH, trust_env=False) as client,
    ):
        try:
            deadline = time.monotonic() + START_SECONDS
            while not _is_up(client):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise OSError(f"{command[0]} did not start:\n{log.read()[-2000:]}")
                time.sleep(0.2)
            yield client
        finally:
            process.kill()


def _is_up(client: httpx.Client) -> bool:
    with suppress(httpx.TransportError):
        return client.get("/health").is_success
    return False
