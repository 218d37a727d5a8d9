"""The figures of the docs' page of PIC results, and the README's headline on quality."""

from typing import Any

from pic_compressor.model.hub.card_tables import interval

from . import peers_tables, short_answers
from .harness import recorded
from .pages import prose, table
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
    "truncation": "Truncation, 4x",
    "no_context": "Nothing",
}


def means(result: dict[str, Any], metric: str = "f1", decimals: int = 1) -> dict[str, str]:
    """Each condition's mean."""
    return {name: f"{own[metric]['mean']:.{decimals}f}" for name, own in result["conditions"].items()}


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


def _asked_and_quoted(strings: dict[str, Any], kind: str) -> dict[str, str]:
    asked, quoted = (means(strings, f"{kind} {way}", 0) for way in ("asked", "quoted"))
    return {name: f"{asked[name]} / {quoted[name]}" for name in asked}


def fidelity() -> str:
    replies, language, strings = (recorded("fidelity")[part] for part in ("replies", "language", "strings"))
    columns = {
        "Replies, %": means(replies, "holds_answer", 0),
        "Perplexity": means(language, "perplexity"),
        "Rebuilt, %": means(language, "reconstruction", 0),
        **{f"{kind.capitalize()}, %": _asked_and_quoted(strings, kind) for kind in KINDS},
    }
    rows = [[title, *(column.get(name, "") for column in columns.values())] for name, title in READS.items()]
    each = strings["questions"] // len(KINDS)
    method = (
        f"Replies are plain `generate`'s to {replies['questions']} XQuAD questions, and count if they hold the answer. "
        f"{language['documents']} unseen Wikipedia segments are continued (perplexity) and rebuilt (teacher-forced). "
        f"{each} random strings of each kind must be exact: the first figure is for those asked for through `ask`, the "
        "second for those that the frozen decoder quotes after their cue."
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
    return {**short_answers.tables(), "ratios": ratios(), "fidelity": fidelity(), "others": others()}


def headlines() -> dict[str, str]:
    results, peers = recorded("short-answers")["SmolLM2-135M"], recorded("peers")
    whole, sample, absent = (results[f"XQuAD/{key}"] for key in ("paragraphs/all", "paragraphs/300", "neighbours/300"))
    f1, beside, declined = means(whole), means(sample), means(absent, "declined", 0)
    best = {name: f"{scores['f1']['mean']:.0f}" for name, scores in peers_tables.figures(peers).items()}
    text = (
        f"**PIC** answers {whole['questions']:,} XQuAD questions, each on one paragraph, with F1 {f1['4']} at 4x and "
        f"{f1['16']} at 16x. On {sample['questions']} of them it has {beside['4']} and {beside['16']}, and the text "
        f"{beside['full_text']} through the same answer adapter. It declines {declined['4']}% of {absent['questions']} "
        "questions about a neighbouring paragraph. Its peers were measured without the adapter, beside 0.5.0's "
        f"compressor: that has {best['kv 4']} and {best['kv 16']}, and KVzip {best['KVzip 4']} and {best['KVzip 16']}. "
        "Unlike PIC, KVzip was never trained on such questions."
    )
    return {"quality": prose(text)}
