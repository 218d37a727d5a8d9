"""`pic-compressor serve` beside `llama-server`, with the same decoder, threads, cache bytes and requests."""

import argparse
import math
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import httpx
from tqdm.auto import tqdm

from pic_compressor import PicCompressorModel
from pic_compressor.data import Passage, load_passages
from pic_compressor.model.hub.card_tables import interval

from . import harness, speed
from . import serving_workloads as workloads
from .pages import table
from .serving_clients import CHAT, ours, started
from .serving_workloads import Turn, Workload

CLIENTS = 8
SERVERS = {"pic": "PIC", "llama-server": "llama.cpp"}
WORKLOADS = {"agents": "Agents", "documents": "Documents", "chats": "Short chats"}
SHARES = ("cached", "compressed")  # of the prompts' tokens
TEXT_TO_CACHE = 4  # the agents' conversations, in llama.cpp's 16 bits, are so many times the cache
CACHE_BYTES = 10**9  # for the other workloads


def converse(client: httpx.Client, workload: Workload, turns: list[Turn]) -> list[dict[str, Any]]:
    messages, results = [], []
    for turn in turns:
        messages += turn.messages
        body = {"messages": messages, "max_tokens": workload.max_tokens, "temperature": 0, **workload.options}
        response = client.post(CHAT, json=body).raise_for_status().json()
        reply, usage = response["choices"][0]["message"]["content"], response["usage"]
        counts = {name: usage[name] for name in ("prompt_tokens", "completion_tokens")} | usage["prompt_tokens_details"]
        results.append({"reply": reply, "tokens": counts})
        messages.append({"role": "assistant", "content": turn.replayed or reply})
    return results


def measure(client: httpx.Client, workload: Workload) -> dict[str, Any]:
    conversations, began = workload.conversations, time.perf_counter()
    with ThreadPoolExecutor(CLIENTS) as clients:
        done = tqdm(clients.map(partial(converse, client, workload), conversations), total=len(conversations))
        results = [result for conversation in done for result in conversation]
    seconds, turns = time.perf_counter() - began, [turn for conversation in conversations for turn in conversation]
    asked = [(turn.question, result["reply"]) for turn, result in zip(turns, results, strict=True) if turn.question]
    passages, replies = [Passage("", [question]) for question, _ in asked], [[reply] for _, reply in asked]
    return {
        "seconds": seconds,
        "turns": len(turns),
        "tokens": {name: sum(result["tokens"][name] for result in results) for name in results[0]["tokens"]},
        "questions": len(asked),
        "f1": harness.scored(passages, {"replies": replies})["replies"]["f1"],
        "holds_answer": statistics.mean(question.answers[0].lower() in reply.lower() for question, reply in asked),
    }


def count_tokens(model: PicCompressorModel, turns: list[Turn]) -> int:
    replies = [{"role": "assistant", "content": turn.replayed or ""} for turn in turns]
    messages = [message for turn, reply in zip(turns, replies, strict=True) for message in (*turn.messages, reply)]
    return sum(map(len, model.layout.chat(messages)))


def race(options: argparse.Namespace, model: PicCompressorModel, name: str, workload: Workload) -> None:
    config, hardware = model.reader.config, speed.hardware(model)
    sizes = [count_tokens(model, turns) for turns in workload.conversations]
    token_bytes = 2 * 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    cache_bytes = sum(sizes) * token_bytes // TEXT_TO_CACHE if name == "agents" else CACHE_BYTES
    # llama-server's slots cache prompts too. It gets as many as the cache's bytes would fill, and the cache besides.
    slot = 256 * math.ceil((max(sizes) + workload.max_tokens * len(workload.conversations[0])) / 256)
    slots = min(CLIENTS, math.ceil(cache_bytes / (slot * token_bytes)))
    flags = (
        f"--parallel {slots} --ctx-size {slots * slot} --cache-ram {math.ceil(cache_bytes / 2**20)} --cache-reuse 64"
    )
    setting = {"conversations": len(sizes), "tokens": round(statistics.mean(sizes)), "cache_bytes": cache_bytes}
    setting |= {"hardware": hardware, "max_tokens": workload.max_tokens, "llama_flags": flags}
    setting |= {"llama_build": options.llama_build, "weights": Path(options.gguf).stem}
    llama = [options.llama_server, "--model", options.gguf, "--threads", str(hardware["threads"]), *flags.split()]
    commands = {"pic": ours(options.model, "--cache_size", f"{cache_bytes / 1e6}MB"), "llama-server": llama}
    result = harness.stamp(model) | setting
    for server, command in commands.items():
        with started(command) as client:
            for turns in ([Turn([workloads.user("Ready?")], None)], *workload.opening):
                converse(client, workload, turns)
            result[server] = measure(client, workload)
    harness.save(options.json, harness.load(options.json) | {name: result})


def tables() -> dict[str, str]:
    recorded, rows = harness.recorded("serving"), []
    for name in filter(recorded.__contains__, WORKLOADS):
        race = recorded[name]
        for server, title in SERVERS.items():
            run, tokens = race[server], race[server]["tokens"]
            rows.append(
                [
                    f"{WORKLOADS[name]}: {run['turns']} turns, {run['questions']} questions",
                    title,
                    f"{run['turns'] / run['seconds']:.2f} ({race['llama-server']['seconds'] / run['seconds']:.1f}x)",
                    *(f"{tokens.get(f'{kind}_tokens', 0) / tokens['prompt_tokens']:.0%}" for kind in SHARES),
                    interval(run["f1"], 0),
                    f"{run['holds_answer']:.0%}",
                ]
            )
    header = ["Workload", "Server", "Turns a second", *map(str.capitalize, SHARES), "F1", "Holds the answer"]
    return {"serving": table(header, rows, left=2)}


def headline() -> list[str]:
    races = [harness.recorded("serving")[name] for name in WORKLOADS]
    ours, theirs = ("; ".join(f"{race[s]['turns'] / race[s]['seconds']:.1f}" for race in races) for s in SERVERS)
    what = "Turns a second on a CPU server: agents that outgrow its cache; documents in any order; short chats (135M)"
    return [what, ours, f"llama.cpp: {theirs}"]


def main() -> None:
    parser = harness.options(__doc__, "serving", harness.XQUAD)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--gguf", required=True, help="the decoder, converted for llama.cpp")
    parser.add_argument("--llama_server", default="llama-server")
    parser.add_argument("--llama_build", default="", help="where the program came from, for the record")
    for name, default in (("turns", 20), ("documents", 20), ("tokens", 200), ("requests", 100)):
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    model, passages = PicCompressorModel.from_pretrained(options.model), load_passages(options.data, "validation")
    makers = {
        "agents": lambda: workloads.agents(model, passages, CLIENTS, options.turns),
        "documents": lambda: workloads.documents(model, passages, options.documents, options.tokens, options.requests),
        "chats": lambda: workloads.chats(passages, options.requests // 4, turns=4),
    }
    for name in options.workloads:
        race(options, model, name, makers[name]())


if __name__ == "__main__":
    main()
