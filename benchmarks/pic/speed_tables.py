"""The tables of the docs' speed page."""

import statistics
from collections.abc import Sequence
from typing import Any

from . import harness
from .pages import table

NAMES = {"plain": "Plain decoder", "kv": "PIC `kv`", "embeddings": "PIC `embeddings`"}
TARGET_TOKENS = 8000


class Runs:
    def __init__(self, runs: list[dict[str, Any]]) -> None:
        self.runs = runs

    def cases(self) -> list[tuple[str, int, int, int]]:
        """Each (method, tokens, ratio, batch), in the order measured."""
        return list(dict.fromkeys((r["method"], r["tokens"], r["ratio"], r["batch"]) for r in self.runs))

    def values(self, key: str, method: str, tokens: int = TARGET_TOKENS, ratio: int = 4, batch: int = 1) -> list[float]:
        """One for each round."""
        case = {"method": method, "tokens": tokens, "ratio": 1 if method == "plain" else ratio, "batch": batch}
        found = [run[key] for run in self.runs if key in run and case.items() <= run.items()]
        return [statistics.median(value) if isinstance(value, list) else value for value in found]

    def over(self, key: str, above: str, below: str, tokens: int = TARGET_TOKENS) -> list[float]:
        """The ratio of two methods within each round."""
        return [a / b for a, b in zip(self.values(key, above, tokens), self.values(key, below, tokens), strict=False)]


def spread(values: Sequence[float], form: str = "{:.2f}") -> str:
    if not values:
        return ""
    median, low, high = (form.format(pick(values)) for pick in (statistics.median, min, max))
    return median if low == high else f"{median} ({low} to {high})"


def targets(speed: dict[str, Any], runs: Runs) -> str:
    limit = max(speed["product_rates"]) / speed["kv_operations"]["4"]
    training, brillm = speed["training"], speed["brillm_generation"]
    rows: list[tuple[str, float, list[float]]] = [
        (
            "`kv` compression, share of the limit",
            0.7,
            [TARGET_TOKENS / t / limit for t in runs.values("compress", "kv")],
        ),
        ("`embeddings` compression, against LLMLingua-2", 2, runs.over("compress", "LLMLingua-2", "embeddings")),
        ("First token with `kv` compression, against the plain decoder", 2, runs.over("scratch", "plain", "kv")),
        ("The same, against kvpress", 2, runs.over("scratch", "kvpress", "kv")),
        (
            "First token with `embeddings` compression, against the plain decoder",
            4,
            runs.over("scratch", "plain", "embeddings"),
        ),
        ("First token from a stored `kv` memory, against the plain decoder", 100, stored_gain(runs, "kv")),
        ("The same, against a reused full prefix cache", 1, runs.over("stored", "plain", "kv")),
        ("Decoding, against the plain decoder", 1.5, runs.over("decode", "kv", "plain")),
        ("Peak memory, the plain decoder's over `kv`'s", 2.5, runs.over("peak", "plain", "kv")),
        ("At 4,096 tokens: first token with `kv` compression", 1.2, runs.over("scratch", "plain", "kv", 4096)),
        ("At 4,096 tokens: first token from a stored `kv` memory", 40, stored_gain(runs, "kv", 4096)),
        (
            "Training, against the first release",
            1.5,
            [a / b for a, b in zip(training["now"], training["before"], strict=True)],
        ),
        *(
            (f"BriLLM-CS {mode} `generate`, against distilgpt2", 40, [own["ratio"]["kernels"]])
            for mode, own in brillm.items()
        ),
    ]
    cells = [
        [
            name,
            f"{goal:g}",
            spread(values, "{:.0f}" if goal > 10 else "{:.2f}"),
            "yes" if statistics.median(values) >= goal else "**no**",
        ]
        for name, goal, values in rows
        if values
    ]
    return table(["Ratio", "Target", "Measured", "Met"], cells)


def stored_gain(runs: Runs, method: str, tokens: int = TARGET_TOKENS) -> list[float]:
    pairs = zip(runs.values("scratch", "plain", tokens), runs.values("stored", method, tokens), strict=False)
    return [scratch / stored for scratch, stored in pairs]


def measures(runs: Runs, f1: dict[str, Any], batch: int) -> str:
    rows = []
    for case in sorted((case for case in runs.cases() if case[3] == batch), key=lambda case: case[1:3]):
        method, tokens, ratio, _ = case
        score = f1["controls"]["full_text"] if method == "plain" else f1[method][str(ratio)]
        rows.append(
            [
                f"{tokens:,}",
                NAMES.get(method, method) + f", {ratio}x" * (method != "plain"),
                f"{score['f1']['mean']:.1f}",
                spread([tokens * batch / t for t in runs.values("compress", *case)], "{:,.0f}"),
                *(spread(runs.values(key, *case)) for key in ("scratch", "stored")),
                spread(runs.values("decode", *case), "{:.1f}"),
                spread([size / 1e6 for size in runs.values("peak", *case)], "{:,.0f}"),
                spread(
                    [size / 1e6 for size in runs.values("bytes", *case)], "{:,.3f}" if "Lingua" in method else "{:,.1f}"
                ),
            ]
        )
    header = ["Tokens", "Method", "F1", "Compressed, tokens/s", "First token from scratch, s", "From what is stored, s"]
    return table([*header, "Decoding, tokens/s", "Peak MB", "Stored MB"], rows, left=2)


def tables() -> dict[str, str]:
    speed, f1 = harness.recorded("speed"), harness.recorded("ratios")
    runs, scaling, rate = Runs(speed["runs"]), speed["scaling"], max(speed["product_rates"])
    operations, training = speed["kv_operations"]["4"], speed["training"]
    return {
        "hardware": "{device} ({instructions}), {threads} threads, {dtype}, PyTorch {torch}.".format(
            **speed["hardware"]
        )
        + f" Its best matrix product ran at {rate / 1e9:.0f} GFLOP/s,\nand a token of a 4x `kv` memory takes "
        f"{operations / 1e6:.0f} MFLOP, so the limit is {rate / operations:,.0f} tokens a second.",
        "targets": targets(speed, runs),
        "single": measures(runs, f1, 1),
        "batched": measures(runs, f1, 8),
        "scaling": "Compressing {tokens[1]:,} tokens took {time_ratio:.1f} times as long as {tokens[0]:,} "
        "({long_seconds:.0f} s), and {peak_mb_beyond_model_and_result} MB beyond the model and the {result_mb:,} MB "
        "result.".format(**scaling),
        "training": f"Training runs at {spread(training['now'])} paragraphs a second, and the first release at "
        f"{spread(training['before'])}.",
        "break-even": table(
            [
                "Decoder",
                "One question pays from, tokens",
                "Questions that pay at 256 tokens",
                "Sooner at 8,000",
                "Sooner at 32,768",
            ],
            (
                [
                    name,
                    f"{own['tokens']:,}",
                    str(own["uses_at_256"]),
                    f"{own['sooner_at_8000']}x",
                    f"{own['sooner_at_32768']}x",
                ]
                for name, own in speed["break_even"].items()
            ),
        ),
    }
