"""Even memories in other engines: against the text in the same llama-server, and against the plain decoder's replies.

`speed` writes the slot files that `answers` reads, so run it first, with the same --folder.
"""

import argparse
import base64
import io
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from tqdm.auto import tqdm

import pic_compressor
from pic_compressor import PicCompressorModel
from pic_compressor.data import Passage, load_passages
from pic_compressor.engine.sampling import Sampling
from pic_compressor.evaluation.metric import words
from pic_compressor.evaluation.report import summarize
from pic_compressor.integrations.engines.cells import Cells
from pic_compressor.integrations.engines.fleet import Fleet
from pic_compressor.integrations.engines.folder import PrefixFolder
from pic_compressor.integrations.engines.replica import Prefix, Replica, Request
from pic_compressor.model.hub.card_tables import interval
from pic_compressor_cli.inputs import load_checkpoint

from . import harness
from .engine_servers import vllm_command
from .fidelity import holds
from .pages import table
from .serving_clients import started
from .speed import hardware

TOKENS, WINDOW, RATIO = 8000, 8192, 4
TRIALS, DECODED_TOKENS = 3, 24
QUESTIONS, REPLY_TOKENS = 48, 32
COMPARED, COMPARED_TOKENS = 16, 16
READS = {"full_text": "The text", "memory": "Its even memory, 4x", "no_context": "Nothing"}
TIMES = {"stored": "First token, from the slot's file, s", "loaded": "First token, slot already loaded, s"}


@contextmanager
def llama_server(model: PicCompressorModel, options: argparse.Namespace, flash: str = "off") -> Iterator[Replica]:
    flags = ["-c", WINDOW, "-np", 1, "-t", torch.get_num_threads(), "-fa", flash, "--slot-save-path", options.folder]
    with started([options.program, "-m", options.gguf, *map(str, flags)]) as client:
        yield connected(model, "llama.cpp", str(client.base_url), options.folder)


def connected(model: PicCompressorModel, engine: str, url: str, folder: Path) -> Replica:
    (replica,) = Fleet(model, engine, [url], folder, timeout=600).replicas
    replica.connect()
    return replica


def stored(replica: Replica, name: str, cells: Cells) -> Prefix:
    return replica.write(path_of(replica, name), cells)


def path_of(replica: Replica, name: str) -> Path:
    return PrefixFolder(replica.folder, "benchmark").file(name, replica.suffix)


def asking(replica: Replica, prefix: Prefix | None, question: str, tokens: int, **sampling: Any) -> Request:
    layout = replica.model.layout
    ids = layout.ids("\n\n" + question) if prefix else layout.sink + layout.ids(question)
    return Request(prefix, ids + layout.turn_end, Sampling(max_tokens=tokens, **sampling), "benchmark")


def reply(replica: Replica, request: Request) -> str:
    return replica.model.layout.text([token for step in replica.generate(request) for token in step.ids])


def seconds(work: Callable[[], Any]) -> tuple[float, Any]:
    began = time.perf_counter()
    result = work()
    return time.perf_counter() - began, result


def document(model: PicCompressorModel, source: str) -> tuple[str, list[Passage]]:
    """The first `TOKENS` tokens of the paragraphs, and `QUESTIONS` evenly spread questions about the whole ones."""
    passages = load_passages(source, "validation")
    joined = "\n\n".join(passage.text for passage in passages)
    text = joined[: model.layout.tokenize(joined).starts[TOKENS]]
    asked = [(passage, question) for passage in passages if passage.text in text for question in passage.questions]
    chosen = [asked[len(asked) * number // QUESTIONS][1] for number in range(QUESTIONS)]
    kept = [replace(passage, questions=[q for q in passage.questions if q in chosen]) for passage in passages]
    return text, [passage for passage in kept if passage.questions]


def speed(model: PicCompressorModel, options: argparse.Namespace) -> None:
    """The text is read anew only with flash attention, with which the server does that twice as fast."""
    (text, passages), reader, layout = document(model, options.data), model.reader, model.layout
    questions = [passage.questions[0].text for passage in passages]
    model.compress(passages[0].text, even=True)
    compressing, memory = seconds(lambda: model.compress(text, RATIO, even=True))
    text_cells = Cells.of(reader, [layout.sink + layout.ids(text)])
    result: dict[str, Any] = {"hardware": hardware(model), "gguf": Path(options.gguf).name, "compress": compressing}
    for flash in ("on", "off"):
        with llama_server(model, options, flash) as replica:
            writing, prefix = seconds(lambda: stored(replica, "memory", Cells.of(reader, [layout.sink, memory])))
            prefixes = {"full_text": stored(replica, "full_text", text_cells), "memory": prefix}
            result[flash] = slot_speeds(replica, prefixes, questions)
            if flash == "on":
                reading, _ = seconds(lambda: reply(replica, asking(replica, None, f"{text}\n\n{questions[0]}", 1)))
                result["new"] = {
                    "full_text": reading,
                    "memory": compressing + writing + result[flash]["stored"]["memory"],
                }
                result["bytes"] = {read: prefix.path.stat().st_size for read, prefix in prefixes.items()}
    harness.keep(options.json, "llama.cpp", "speed", harness.stamp(model) | result)


def slot_speeds(replica: Replica, prefixes: dict[str, Prefix], questions: list[str]) -> dict[str, dict[str, float]]:
    """Medians. The prefixes take turns in the server's one slot, so each is restored for its first question."""
    trials: dict[str, dict[str, list[float]]] = {name: {read: [] for read in prefixes} for name in (*TIMES, "decoding")}
    endless = dict.fromkeys(replica.model.stop_ids, -100)
    for number in range(TRIALS):
        for read, prefix in prefixes.items():
            first, second = questions[2 * number : 2 * number + 2]
            trials["stored"][read].append(seconds(partial(reply, replica, asking(replica, prefix, first, 1)))[0])
            request = asking(replica, prefix, second, DECODED_TOKENS + 1, logit_bias=endless)
            began = time.perf_counter()
            times = [time.perf_counter() for step in replica.generate(request) if step.ids]
            trials["loaded"][read].append(times[0] - began)
            trials["decoding"][read].append(DECODED_TOKENS / (times[-1] - times[0]))
    return {name: {read: statistics.median(x) for read, x in reads.items()} for name, reads in trials.items()}


def answers(model: PicCompressorModel, options: argparse.Namespace) -> None:
    """It goes on from the replies that --folder holds."""
    _, passages = document(model, options.data)
    replies = harness.load(progress := options.folder / "replies.json")
    with llama_server(model, options) as replica:
        for read in READS:
            prefix = None if read == "no_context" else replica.open(path_of(replica, read))
            given = replies.setdefault(read, {})
            for question in tqdm([q.text for p in passages for q in p.questions if q.text not in given], desc=read):
                given[question] = reply(replica, asking(replica, prefix, question, REPLY_TOKENS))
                harness.save(progress, replies, quiet=True)
    scores = {
        read: {"holds": [[100.0 * holds(words(given[q.text]), q.answers) for q in p.questions] for p in passages]}
        for read, given in replies.items()
    }
    result = harness.stamp(model) | harness.sizes(passages) | {"scores": summarize(scores)}
    harness.keep(options.json, "llama.cpp", "answers", result)


def plain_reply(model: PicCompressorModel, **inputs: Any) -> str:
    ids = model.decoder.generate(**inputs, max_new_tokens=COMPARED_TOKENS, do_sample=False)[0].tolist()
    return model.layout.text(ids[inputs["input_ids"].shape[1] if "input_ids" in inputs else 0 :])


def compared(source: str) -> list[tuple[str, str]]:
    passages = load_passages(source, "validation")
    chosen = (passages[len(passages) * number // COMPARED] for number in range(COMPARED))
    return [(passage.text, passage.questions[0].text) for passage in chosen]


def compare_memories(model: PicCompressorModel, replica: Replica, source: str) -> dict[str, Any]:
    equal = 0
    for text, question in tqdm(compared(source), desc="kv"):
        memory = model.compress(text, RATIO, even=True)
        inputs = model.export_inputs([{"role": "user", "content": [memory, "\n\n" + question]}])
        prefix = stored(replica, text, Cells.of(model.reader, [model.layout.sink, memory]))
        equal += reply(replica, asking(replica, prefix, question, COMPARED_TOKENS)) == plain_reply(model, **inputs)
    return harness.stamp(model) | {"equal": equal, "replies": COMPARED}


def compare_embeddings(replica: Replica, source: str) -> dict[str, Any]:
    model, equal = load_checkpoint("embeddings"), 0
    options = {"max_tokens": COMPARED_TOKENS, "temperature": 0, "repetition_penalty": 1.0}
    for text, question in tqdm(compared(source), desc="embeddings"):
        tensor = pic_compressor.prompt_embeds(model, question, model.compress(text, RATIO))
        torch.save(tensor, wire := io.BytesIO())
        body = {"prompt_embeds": base64.b64encode(wire.getvalue()).decode(), **options}
        (choice,) = replica.connection.post("/v1/completions", body)["choices"]
        equal += choice["text"] == plain_reply(model, inputs_embeds=tensor[None])
    return harness.stamp(model) | {"equal": equal, "replies": COMPARED}


def agreement(model: PicCompressorModel, options: argparse.Namespace) -> None:
    keep = partial(harness.keep, options.json, "agreement")
    if options.gguf:
        with llama_server(model, options) as replica:
            weights = Path(options.gguf).stem.rpartition("-")[2]
            return keep(f"llama-server, {weights}: even kv memory", compare_memories(model, replica, options.data))
    with started(vllm_command(options.program, model.decoder.name_or_path, options.folder, 1024)) as client:
        replica = connected(model, "vllm", str(client.base_url), options.folder)
        name = f"vLLM {client.get('/version').json()['version']}, float32"
        keep(f"{name}: even kv memory", compare_memories(model, replica, options.data))
        keep(f"{name}: prompt_embeds", compare_embeddings(replica, options.data))


def tables() -> dict[str, str]:
    recorded = harness.recorded("engines")
    timed, answered = recorded["llama.cpp"]["speed"], recorded["llama.cpp"]["answers"]

    def row(name: str, pair: dict[str, float], digits: int, unit: float = 1, is_rate: bool = False) -> list[str]:
        text, memory = pair["full_text"], pair["memory"]
        gain = memory / text if is_rate else text / memory
        return [name, f"{text / unit:.{digits}f}", f"{memory / unit:.{digits}f}", f"{gain:.1f}x"]

    rows = [row("First token of a new document, with compressing, s (flash attention on)", timed["new"], 1)]
    for flash in ("on", "off"):
        rows += [row(f"{label} (flash attention {flash})", timed[flash][name], 2) for name, label in TIMES.items()]
        rows.append(row(f"Decoding, tokens/s (flash attention {flash})", timed[flash]["decoding"], 1, is_rate=True))
    rows.append(row("Cache, and the slot's file, MB", timed["bytes"], 0, unit=1e6))
    held = [[label, interval(answered["scores"][read]["holds"])] for read, label in READS.items()]
    equal = [[name, f"{x['equal']} of {x['replies']}"] for name, x in recorded["agreement"].items()]
    return {
        "engine-speed": table(["", "Text", "Even memory, 4x", "Gain"], rows),
        "engine-answers": table(
            ["The server reads", f"Replies that hold the answer, % of {answered['questions']}"], held
        ),
        "engine-agreement": table(["Engine and route", "Replies equal to the plain decoder's"], equal),
    }


def main() -> None:
    parts = {"speed": speed, "answers": answers, "agreement": agreement}
    parser = harness.options(__doc__, "engines", harness.XQUAD)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--program", default="llama-server", help="or, for agreement without --gguf, the vllm program")
    parser.add_argument("--gguf", help="the decoder, for llama-server")
    parser.add_argument("--folder", type=Path, required=True, help="for the engine's files")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    with torch.no_grad():
        parts[options.part](load_checkpoint(options.model), options)


if __name__ == "__main__":
    main()
