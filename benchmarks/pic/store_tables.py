"""The figures in the pages on the store and on chat."""

from pic_compressor.model.hub.card_tables import interval

from . import harness
from .pages import table

SETUPS = {"default": "Default", "unranked": "`rerank=False`", "multilingual": "Multilingual", "words": "Words alone"}
HISTORIES = {"chat": "Chat", "memory": "Its memory, without recall", "truncated": "Truncated to as many positions"}


def store() -> dict[str, str]:
    result = harness.recorded("store")
    retrieval = result["retrieval"]
    setups, counts, chinese = retrieval["setups"], retrieval["questions"], retrieval["chinese"]["literal"]
    header = ["Search", "Literal: first", "Reworded: first", "Literal: answered", "Reworded: answered"]
    rows = [
        [
            title,
            *(interval(setups[name][kind]["first"], 0) for kind in ("literal", "reworded")),
            *(f"{setups[name][kind]['answered']['mean']:.0f}" for kind in ("literal", "reworded")),
            f"{100 - setups[name]['absent']['answered']['mean']:.0f}",
            f"{setups[name]['cpu_ms']['mean'] / setups['words']['cpu_ms']['mean']:.0f}x",
        ]
        for name, title in SETUPS.items()
    ]
    sizes = ", ".join(f"{count} {kind}" for kind, count in counts.items())
    lines = [f"Percentages, of {sizes} questions:\n", table([*header, "Absent: declined", "CPU time"], rows), ""]
    first, answered = (chinese[name]["mean"] for name in ("first", "answered"))
    lines.append(f"- In Chinese, {first:.0f}% come first and {answered:.0f}% are answered.")
    if answers := result.get("answers"):
        f1 = {name: interval(own["f1"], 0) for name, own in answers["conditions"].items()}
        lines.append(
            f"- On {answers['questions']} questions, `ask` has an F1 of {f1['ask']}, and the right paragraph's text "
            f"{f1['full_text']}."
        )
    if scale := result.get("scale"):
        small, large = (own["median"] for own in scale["cpu_ms"])
        lines.append(f"- Without memories, the store takes {scale['disk_over_text']:.0f} times its text.")
        lines.append(
            f"- Repeated to {scale['segments'][1]:,} segments, an unranked search takes {large / small:.1f} times as "
            f"long, and {scale['peak_mb']} MB."
        )
    return {"store": "\n".join(lines)}


def chat() -> dict[str, str]:
    result, lines = harness.recorded("chat"), []
    if facts := result.get("facts"):
        rows = [[title, str(facts["found"][name])] for name, title in HISTORIES.items()]
        lines += [table([f"At turn {facts['turn']}", f"Early facts found, of {facts['asked']}"], rows), ""]
    long = result["replies"]["long"]
    ratio = interval(long["perplexity"]["chat over truncated"], 2)
    lines.append(
        f"- After 4,000 tokens, without recall, {long['replies']} replies have {ratio} of truncation's perplexity "
        "(with the 0.4.0 checkpoint)."
    )
    if answers := harness.recorded("store").get("answers"):
        held = {name: interval(own["holds"], 0) for name, own in answers["replies"].items()}
        lines.append(
            f"- Over a store, {held['chat']}% of first replies hold the answer, against {held['ask']}% of `ask`'s "
            f"({answers['questions']} XQuAD questions)."
        )
    return {"chat": "\n".join(lines)}
