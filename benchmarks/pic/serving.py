"""`pic-compressor serve` beside `llama-server` and `transformers serve`: 8 clients ask about 3 of 20 documents.

Every server gets the same requests: the first few show it each document once, and the others draw at random.
"""

import random
import shlex
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import httpx
from tqdm.auto import tqdm

from pic_compressor import PicCompressorModel
from pic_compressor.data import Passage, Question, load_passages
from pic_compressor.model.inputs.layout import INSTRUCTION, QUESTION_LEAD

from . import harness, speed
from .serving_clients import chat_body, ours, started, stream

CLIENTS, EACH, MAX_TOKENS = 8, 3, 24
LLAMA_FLAGS = f"--parallel {CLIENTS} --ctx-size {CLIENTS * 3584} --flash-attn on --cache-reuse 256"

Asked = tuple[list[str], Question]


def make_documents(model: PicCompressorModel, passages: list[Passage], count: int, tokens: int) -> list[Passage]:
    """Runs of paragraphs, cut to length. Only whole paragraphs keep their questions."""
    documents, remaining = [], iter(passages)
    for _ in range(count):
        text = ""
        questions: list[Question] = []
        for passage in remaining:
            text += passage.text + "\n\n"
            if len(starts := model.layout.tokenize(text).starts) > tokens:
                documents.append(Passage(text[: starts[tokens]] + "\n\n", questions))
                break
            questions += passage.questions
    if len(documents) < count:
        raise ValueError(f"The data gives {len(documents)} documents of {tokens:,} tokens, and {count} are needed.")
    return documents


def make_requests(documents: list[Passage], count: int) -> tuple[list[Asked], list[Asked]]:
    rng = random.Random(0)
    order = rng.sample(documents, len(documents)) * 2
    opening = [order[at : at + EACH] for at in range(0, len(documents), EACH)]
    groups = opening + [rng.sample(documents, EACH) for _ in range(count)]
    asked = [([d.text for d in group], rng.choice([q for d in group for q in d.questions])) for group in groups]
    return asked[: len(opening)], asked[len(opening) :]


def ask(client: httpx.Client, name: str, asked: Asked) -> tuple[float, str]:
    """The seconds to the first token, and the reply."""
    body = chat_body([*asked[0], f"{INSTRUCTION}{QUESTION_LEAD} {asked[1].text}".strip()], MAX_TOKENS, model=name)
    began, pieces = time.perf_counter(), stream(client, body)
    first = next(pieces, "")
    return time.perf_counter() - began, first + "".join(pieces)


def measure(client: httpx.Client, name: str, requests: list[Asked]) -> dict[str, Any]:
    began = time.perf_counter()
    with ThreadPoolExecutor(CLIENTS) as clients:
        waits, replies = zip(*tqdm(clients.map(partial(ask, client, name), requests), total=len(requests)), strict=True)
    seconds = time.perf_counter() - began
    return {"seconds": seconds, "first_token": statistics.median(waits), "waits": waits, "replies": replies}


def f1(requests: list[Asked], replies: list[str]) -> dict[str, float]:
    passages = [Passage("", [question]) for _, question in requests]
    return harness.scored(passages, {"own": [[reply] for reply in replies]})["own"]["f1"]


def main() -> None:
    parser = harness.options(__doc__, "serving", harness.XQUAD)
    parser.add_argument("--servers", nargs="+", default=["pic", "llama-server", "transformers"])
    parser.add_argument("--gguf", help="the decoder, converted for llama.cpp")
    parser.add_argument("--llama_server", default="llama-server")
    parser.add_argument("--llama_flags", default=LLAMA_FLAGS)
    parser.add_argument("--llama_build", default="", help="where the program came from, for the record")
    parser.add_argument("--transformers_flags", default="--dtype bfloat16")
    parser.add_argument("--only", type=int, help="send just the first N random requests, to a server with no cache")
    for name, default in (("requests", 24), ("documents", 20), ("tokens", 1000)):
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    if "llama-server" in options.servers and not options.gguf:
        parser.error("llama-server needs --gguf")

    model = PicCompressorModel.from_pretrained(options.model)
    documents = make_documents(model, load_passages(options.data, "validation"), options.documents, options.tokens)
    opening, requests = make_requests(documents, options.requests)
    if options.only:
        opening, requests = [], requests[: options.only]
    hardware, name = speed.hardware(model), model.decoder_name
    sizes = {"clients": CLIENTS, "documents": len(documents), "tokens": options.tokens, "each": EACH}
    harness.keep(options.json, "setting", "requests", sizes | {"hardware": hardware, "max_tokens": MAX_TOKENS})
    flags = {"pic": "", "llama-server": options.llama_flags, "transformers": options.transformers_flags}
    commands = {
        "pic": ours(options.model),
        "llama-server": [options.llama_server, "--model", options.gguf, "--threads", str(hardware["threads"])],
        "transformers": [str(Path(sys.executable).with_name("transformers")), "serve", name, "--device", "cpu"],
    }
    for server in options.servers:
        with started(commands[server] + shlex.split(flags[server])) as client:
            ask(client, name, ([], Question("Ready?", [])))
            result: dict[str, Any] = {"flags": flags[server]}
            phases = {phase: own for phase, own in (("opening", opening), ("steady", requests)) if own}
            result |= {phase: measure(client, name, own) for phase, own in phases.items()}
            if server == "pic":
                blind = measure(client, name, [([], question) for _, question in opening + requests])
                harness.keep(options.json, "controls", "no_documents", f1(opening + requests, blind["replies"]))
        if server == "llama-server":
            version = subprocess.run([options.llama_server, "--version"], capture_output=True, text=True).stderr
            result |= {"build": options.llama_build or version.strip(), "weights": Path(options.gguf).stem}
        result["f1"] = f1(opening + requests, [reply for phase in phases for reply in result[phase]["replies"]])
        harness.keep(options.json, "servers", server, result)


if __name__ == "__main__":
    main()
