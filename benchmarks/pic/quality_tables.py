"""The figures of the docs' page of PIC results, and the README's headline on quality."""

from typing import Any

from pic_compressor.model.hub.card_tables import interval

from . import peers_tables
from .harness import recorded
from .pages import prose, table
from .shares import ROWS
from .strings import KINDS

METHODS = {
    "kv": "`kv`",
    "kv by way of 4x": "`kv`, 4x compressed again",
    "embeddings": "`embeddings`",
    "kvpress": "ExpectedAttention (kvpress)",
    "LLMLingua-2": "LLMLingua-2",
    "truncation": "Truncation",
}
READS = {
    "full_text": "Text",
    "kv 4": "`kv`, 4x",
    "kv 16": "`kv`, 16x",
    "truncation": "Truncation, 4x",
    "no_context": "Nothing",
}
STRINGS = ("identifiers", "amounts")


def means(result: dict[str, Any], metric: str = "f1", decimals: int = 1) -> dict[str, str]:
    """Each condition's mean."""
    return {name: f"{own[metric]['mean']:.{decimals}f}" for name, own in result["conditions"].items()}


def shares() -> str:
    sets, rows = recorded("shares"), []
    for name, ratio in ROWS.items():
        rows.append([f"`kv`, {ratio}x"])
        for result in (own[name] for own in sets.values()):
            share = interval(result["conditions"]["memory"]["share_of_full_text"], 0)
            rows[-1] += ["{memory} / {full_text}".format(**means(result)), share + "*" * ("release" in result)]
    header = [cell for title, own in sets.items() for cell in (f"{title} ({own['kv-4']['questions']:,})", "% of text")]
    f1 = means(recorded("kv"))
    controls = (
        f"On XQuAD at 4x, truncation gives {f1['truncation']}, LLMLingua-2 {f1['LLMLingua-2']} and no context "
        f"{f1['no_context']}."
    )
    if releases := {result["release"] for own in sets.values() for result in own.values() if "release" in result}:
        controls += f" A star marks a figure from the checkpoint of {', '.join(sorted(releases))}."
    return f"{table(['Memory', *header], rows)}\n\n{prose(controls)}"


def ratios() -> str:
    f1 = recorded("ratios")
    columns = sorted(f1["kv"], key=float)
    rows = [
        [title, *(f"{f1[name][ratio]['f1']['mean']:.0f}" if ratio in f1[name] else "" for ratio in columns)]
        for name, title in METHODS.items()
        if name in f1
    ]
    text = interval(f1["controls"]["full_text"]["f1"], 0)
    lead = f"F1 on {f1['questions']} XQuAD questions, where the text gives {text}:"
    return f"{lead}\n\n{table(['Method', *(f'{ratio}x' for ratio in columns)], rows)}"


def fidelity() -> str:
    replies, language, strings = (recorded("fidelity")[part] for part in ("replies", "language", "strings"))
    columns = {
        "Replies, %": means(replies, "holds_answer", 0),
        "Perplexity": means(language, "perplexity"),
        "Rebuilt, %": means(language, "reconstruction", 0),
        **{f"{kind.capitalize()}, %": means(strings, f"{kind} asked", 0) for kind in STRINGS},
    }
    rows = [[title, *(column[name] for column in columns.values())] for name, title in READS.items()]
    each = strings["questions"] // len(KINDS)
    method = (
        f"Replies are plain `generate`'s to {replies['questions']} XQuAD questions, and count if they hold the answer. "
        f"{language['documents']} unseen Wikipedia segments are continued (perplexity) and rebuilt (teacher-forced). "
        f"{each} random strings of each kind are asked for, and must be exact."
    )
    return f"{table(['Reading', *columns], rows)}\n\n{prose(method)}"


def others() -> str:
    summaries = recorded("summaries")
    rouge = means(summaries, "rouge_1")
    return prose(
        f"Summaries of {summaries['articles']} Wikipedia articles have a ROUGE-1 against their leads of "
        f"{rouge['memory']} from memory, {rouge['text']} from text, and {rouge['first 60 words']} as their opening "
        "words. So few do not separate these."
    )


def tables() -> dict[str, str]:
    return {"shares": shares(), "ratios": ratios(), "fidelity": fidelity(), "others": others()}


def headlines() -> dict[str, str]:
    rows, controls = recorded("shares")["XQuAD"], means(recorded("kv"))
    near, far, peers = means(rows["kv-4"]), means(rows["kv-16"]), recorded("peers")
    best = {name: f"{own['f1']['mean']:.0f}" for name, own in peers_tables.figures(peers).items()}
    text = (
        f"**PIC** answers {rows['kv-4']['questions']:,} XQuAD questions, each on one paragraph, with F1 "
        f"{near['memory']} at 4x and {far['memory']} at 16x. The text gives {near['full_text']}, and its truncation to "
        f"a quarter {controls['truncation']}. On {peers['questions']} of them, at 4x and 16x, PIC has {best['kv 4']} "
        f"and {best['kv 16']}, KVzip {best['KVzip 4']} and {best['KVzip 16']}, and KVgrad {best['KVgrad 4']} and "
        f"{best['KVgrad 16']}. Unlike PIC, those two were never trained on such questions."
    )
    return {"quality": prose(text)}
