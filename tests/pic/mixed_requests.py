"""Sends a server mixed requests, some malformed or dropped, and checks its replies."""

import json
import random
import re
import socket
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any

import httpx

CHAT = "/v1/chat/completions"
CLIENTS = 8
WORDS = "the a of and in river bridge 1874 harbour opened north mill copper was by lantern".split()  # noqa: SIM905
KINDS = {"whole": 5, "streamed": 5, "new text": 3, "malformed": 3, "dropped": 2, "half sent": 1, "file": 1}
KINDS |= {"responses": 2, "messages": 2, "tool call": 1, "conversation": 1, "embeddings": 1}
TOOL = {"name": "look", "parameters": {"properties": {"far": {"type": "boolean"}}, "required": ["far"]}}
WRONG_VALUES: list[Any] = [None, -1, 1e99, "", "x", [], [[]], {}, {"a": 1}, True, 10**30, ["\ud800"]]
FIELDS = ["messages", "max_tokens", "n", "stop", "ratio", "seed", "logit_bias", "top_p", "top_k", "logprobs", "other"]
FIELDS += ["tools", "tool_choice", "response_format", "input", "text", "system", "previous_response_id"]


def chat_body(parts: Sequence[str], max_tokens: int, **options: Any) -> dict[str, Any]:
    messages = [{"role": "user", "content": [{"type": "text", "text": part} for part in parts]}]
    return {"messages": messages, "max_tokens": max_tokens, "temperature": 0, **options}


def stream(client: httpx.Client, body: dict[str, Any]) -> Iterator[str]:
    """The pieces of a reply's text, as they come."""
    with client.stream("POST", CHAT, json=body | {"stream": True}) as response:
        for line in response.raise_for_status().iter_lines():
            if line.startswith("data: {"):
                for choice in json.loads(line.removeprefix("data: "))["choices"]:
                    if text := choice["delta"].get("content"):
                        yield text


def text(rng: random.Random, words: int) -> str:
    return " ".join(rng.choices(WORDS, k=words))


def whole(client: httpx.Client, body: dict[str, Any]) -> str:
    return client.post(CHAT, json=body).raise_for_status().json()["choices"][0]["message"]["content"]


def other_apis(body: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """The same chat for each other endpoint, without its stop string."""
    shared = {name: value for name, value in body.items() if name not in ("messages", "max_tokens", "stop")}
    return {
        "/v1/responses": shared | {"input": body["messages"], "max_output_tokens": body["max_tokens"]},
        "/v1/messages": shared | {"messages": body["messages"], "max_tokens": body["max_tokens"]},
    }


def send(client: httpx.Client, known: list[tuple[dict[str, Any], str]], seed: int) -> tuple[str, bool]:
    """One request's kind, and whether it got what it should: for a known one, the reply that it got when alone."""
    rng = random.Random(seed)
    (kind,), (body, reply) = rng.choices(list(KINDS), list(KINDS.values())), rng.choice(known)
    if kind == "whole":
        return kind, whole(client, body) == reply
    if kind == "streamed":
        return kind, "".join(stream(client, body)) == reply
    if kind == "new text":
        return kind, client.post(CHAT, json=chat_body([text(rng, 200), "Who?"], 4, n=rng.randint(1, 3))).is_success
    if kind == "malformed":
        path, valid = rng.choice([(CHAT, body), *other_apis(body).items(), ("/v1/embeddings", {"input": "mill"})])
        sent = json.dumps(valid | {rng.choice(FIELDS): rng.choice(WRONG_VALUES)})
        return kind, client.post(path, content=sent[: rng.choice([None, None, 50])]).status_code in (200, 400, 404)
    if kind in ("responses", "messages"):
        path = f"/v1/{kind}"
        response = client.post(path, json=other_apis(body)[path]).raise_for_status().json()
        said = (response["output"][0] if kind == "responses" else response)["content"][0]["text"]
        return kind, (said.partition(body["stop"])[0] if "stop" in body else said) == reply
    if kind == "tool call":
        forced = {"tools": [{"function": TOOL}], "tool_choice": "required", "max_tokens": 60}
        choice = (
            client.post(CHAT, json=chat_body([text(rng, 9)], 1, grounded=False) | forced)
            .raise_for_status()
            .json()["choices"][0]
        )
        return kind, json.loads(choice["message"]["tool_calls"][0]["function"]["arguments"])["far"] in (True, False)
    if kind == "conversation":
        response = {"id": None}
        for _ in range(4):
            turn = {"input": text(rng, 70), "max_output_tokens": 2, "previous_response_id": response["id"]}
            response = client.post("/v1/responses", json=turn | {"grounded": False}).raise_for_status().json()
        return kind, bool(response["output"])
    if kind == "embeddings":
        embedded = client.post("/v1/embeddings", json={"input": text(rng, 9)})
        return kind, embedded.is_success or embedded.json()["error"]["code"] == "unsupported_parameter"
    if kind == "file":
        file = client.post("/v1/files", files={"file": ("a.txt", text(rng, 100))}).raise_for_status().json()
        return kind, client.delete(f"/v1/files/{file['id']}").is_success
    if kind == "dropped":
        with closing(stream(client, body | {"max_tokens": 100})) as pieces:
            return kind, reply.startswith(next(pieces, "")[:1])
    with socket.create_connection((client.base_url.host, client.base_url.port)) as connection:
        connection.sendall(f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99\r\n\r\n{{".encode())
    return kind, client.get("/health").is_success


def gauge(client: httpx.Client, name: str) -> float:
    return sum(map(float, re.findall(rf"(?m)^{name} (\S+)", client.get("/metrics").text)))


def soak(client: httpx.Client, count: int, distinct: int) -> dict[str, Any]:
    rng, known = random.Random(0), []
    documents = [text(rng, 160) for _ in range(12)]
    for seed in range(distinct):
        parts = [*rng.sample(documents, rng.randrange(3)), text(rng, rng.randint(1, 12))]
        options: list[Any] = [{}, {}, {"ratio": 8}, {"stop": "e"}, {"temperature": 1, "seed": seed}]
        body = chat_body(parts, rng.randint(1, 12), grounded=False) | {"ratio": 4 if len(parts) > 2 else None}
        body |= rng.choice(options)
        known.append((body, whole(client, body)))
    with ThreadPoolExecutor(CLIENTS) as clients:
        outcomes = list(clients.map(lambda seed: send(client, known, seed), range(count)))
    return {
        "kinds": Counter(kind for kind, _ in outcomes),
        "wrong": sum(not is_right for _, is_right in outcomes),
        "server_errors": int(gauge(client, r'pic_requests_total\{status="5.."\}')),
    }
