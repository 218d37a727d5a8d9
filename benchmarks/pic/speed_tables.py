"""The tables of the docs' speed page."""

import statistics
import textwrap
from collections.abc import Sequence
from typing import Any

from pic_compressor.model.hub.card_tables import interval

from . import harness
from .pages import table

NAMES = {"plain": "Plain decoder", "kv": "PIC `kv`"}
CONTROLS = {"focus": "`kv` with `ask`'s focus", "no_context": "no context"}
TOKENS = 8000


class Runs:
    def __init__(self, runs: list[dict[str, Any]]) -> None:
        self.runs = runs

    def cases(self) -> list[tuple[str, int, int, int]]:
        """Each (method, tokens, ratio, batch), in the order measured."""
        return list(dict.fromkeys((r["method"], r["tokens"], r["ratio"], r["batch"]) for r in self.runs))

    def values(self, key: str, method: str, tokens: int = TOKENS, ratio: int = 4, batch: int = 1) -> list[float]:
        """One for each round."""
        case = {"method": method, "tokens": tokens, "ratio": 1 if method == "plain" else ratio, "batch": batch}
        found = [run[key] for run in self.runs if key in run and case.items() <= run.items()]
        return [statistics.median(value) if isinstance(value, list) else value for value in found]

    def over(self, key: str, above: str, below: str, tokens: int = TOKENS) -> list[float]:
        """The ratio of two methods within each round."""
        return [a / b for a, b in zip(self.values(key, above, tokens), self.values(key, below, tokens), strict=False)]


def spread(values: Sequence[float], form: str = "{:.2f}") -> str:
    if not values:
        return ""
    median, low, high = (form.format(pick(values)) for pick in (statistics.median, min, max))
    return median if low == high else f"{median} ({low} to {high})"


def stored_gain(runs: Runs) -> list[float]:
    pairs = zip(runs.values("scratch", "plain"), runs.values("stored", "kv"), strict=True)
    return [scratch / stored for scratch, stored in pairs]


def measures(runs: Runs, f1: dict[str, Any]) -> str:
    rows = []
    for method in dict.fromkeys(case[0] for case in runs.cases()):
        rows.append(
            [
                NAMES.get(method, method),
                interval(f1["full_text" if method == "plain" else method]["f1"], 0),
                *(f"{statistics.median(runs.values(key, method)):.2f}" for key in ("scratch", "stored")),
                f"{statistics.median(runs.values('decode', method)):.0f}",
                *(f"{statistics.median(runs.values(key, method)) / 1e6:.3g}" for key in ("peak", "bytes")),
            ]
        )
    return table(["Method", "F1", "First token, s", "If stored, s", "Tokens/s", "Peak MB", "Stored MB"], rows)


def ratios(speed: dict[str, Any], runs: Runs) -> str:
    limit, training = max(speed["product_rates"]) / speed["kv_operations"], speed["training"]
    rows = {
        "First token, against the plain decoder": runs.over("scratch", "plain", "kv"),
        "The same, against kvpress": runs.over("scratch", "kvpress", "kv"),
        "From a stored memory, against a prefix cache": runs.over("stored", "plain", "kv"),
        "The same, against rereading": stored_gain(runs),
        "Decoding, against the plain decoder": runs.over("decode", "kv", "plain"),
        "Compression, as a share of the matrix-product limit": [
            TOKENS / t / limit for t in runs.values("compress", "kv")
        ],
        "Training on paragraphs, against 0.4.0": [
            now / before for now, before in zip(training["now"], training["before"], strict=True)
        ],
    }
    cells = ([name, spread(own, "{:.0f}" if min(own) > 10 else "{:.2f}")] for name, own in rows.items() if own)
    return table(["PIC `kv`", "Ratio"], cells)


def headline() -> dict[str, str]:
    runs, quality = Runs(harness.recorded("speed")["runs"]), harness.recorded("at-length")
    scratch, cached = (statistics.median(runs.over(key, "plain", "kv")) for key in ("scratch", "stored"))
    text, whole, focused = (quality["conditions"][name]["f1"]["mean"] for name in ("full_text", "kv", "focus"))
    words = (
        f"After {TOKENS:,} tokens on a CPU, the first token comes {scratch:.1f} times sooner than from the plain "
        f"decoder, compression included. From a stored memory it comes {cached:.1f} times sooner than from a prefix "
        f"cache, and {statistics.median(stored_gain(runs)):.0f} times sooner than by rereading. At that length, F1 on "
        f"{quality['questions']} questions is {whole:.0f} from the whole memory, {focused:.0f} from the parts that "
        f"`ask` reads of it, and {text:.0f} from the text."
    )
    return {"speed": textwrap.fill(words, 120)}


def tables() -> dict[str, str]:
    speed, quality = harness.recorded("speed"), harness.recorded("at-length")
    runs, f1 = Runs(speed["runs"]), quality["conditions"]
    controls = ", ".join(f"{title} {interval(f1[name]['f1'], 0)}" for name, title in CONTROLS.items())
    break_even = ", ".join(f"{own['tokens']:,} for {name.split('/')[-1]}" for name, own in speed["break_even"].items())
    texts = {
        "hardware": "{device} ({instructions}), {threads} threads, {dtype}, PyTorch {torch}.".format(
            **speed["hardware"]
        ),
        "quality": f"F1 is on {quality['questions']} questions about {quality['documents']} documents of that length, "
        f"joined from XQuAD's paragraphs, with 95% intervals over paragraphs. Other ways to read them: {controls}.",
        "scaling": "Compressing {tokens[1]:,} tokens took {time_ratio:.1f} times as long as {tokens[0]:,}, and "
        "{peak_mb_beyond_model_and_result} MB beyond the model and the result.".format(**speed["scaling"])
        + f" By operation counts, compression pays on the first question from this many tokens: {break_even}.",
    }
    filled = {name: textwrap.fill(text, 120) for name, text in texts.items()}
    return {**filled, "ratios": ratios(speed, runs), "measures": measures(runs, f1)}
