"""The figures in the pages on the store, on answers and on chat."""

from pic_compressor.model.hub.card_tables import interval

from . import harness
from .pages import table

SETUPS = {"default": "Default", "unranked": "`rerank=False`", "multilingual": "Multilingual", "words": "Words alone"}
HISTORIES = {"chat": "Chat", "memory": "Its memory, without recall", "truncated": "Truncated to as many positions"}
READS = {"default": "default", "memory": "memory", "text": "text", "unwithheld": "`min_confidence=0`"}
COLUMNS = ["Answerable + not", "Right", "Wrong", "Declined", "Quote holds it", "Unanswerable declined"]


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
    return {"chat": "\n".join(lines)}


def answers() -> dict[str, str]:
    decoders = harness.recorded("answers")["test"]
    rows = [
        [f"{decoder}, {result['precision']}", READS[read], *_shares(counts)]
        for decoder, result in decoders.items()
        for read, counts in result["reads"].items()
    ]
    default = decoders["SmolLM2-135M"]
    groups = default["folders"] | {kind: default["kinds"][kind] for kind in ("fact", "yes-no", "how-to")}
    bands = [
        [f"{band['from']:.2f} to {band['from'] + 0.25:.2f}", str(band["answers"]), str(band["right"])]
        for band in default["calibration"]
    ]
    return {
        "answers": table(["Decoder", "Reading", *COLUMNS], rows),
        "groups": table(["Questions", *COLUMNS], [[name, *_shares(counts)] for name, counts in groups.items()]),
        "calibration": table(["Confidence", "Answers", "Right"], bands),
    }


def _shares(counts: dict[str, int]) -> list[str]:
    """In percent, after the numbers of questions."""
    answerable, absent = counts["answerable"], counts["unanswerable"]
    shares = [f"{100 * counts[name] / answerable:.0f}" for name in ("right", "wrong", "declined", "quoted")]
    return [
        f"{answerable} + {absent}",
        *shares,
        f"{100 * counts['unanswerable_declined'] / absent:.0f}" if absent else "",
    ]
