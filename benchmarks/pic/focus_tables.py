"""The figures of the docs' page on long texts."""

from typing import Any

from pic_compressor.model.hub.card_tables import interval

from .harness import recorded
from .pages import prose, table

MIN_DOCUMENTS = 5
READS = {
    "focus": "**The memory, with focus**",
    "bm25": "BM25's segments of the memory",
    "memory": "The whole memory",
    "full_text": "The whole text",
    "paragraph": "The right paragraph, as text",
}


def f1(result: dict[str, Any], name: str) -> str:
    """The interval resamples documents, and means nothing for a few."""
    score = result["conditions"][name]["f1"]
    return interval(score) if result["documents"] >= MIN_DOCUMENTS else f"{score['mean']:.0f}"


def focus() -> str:
    sets, larger = recorded("focus")["SmolLM2-135M"], recorded("focus")["SmolLM2-360M"]["papers"]
    articles, papers, book = (sets[name] for name in ("articles", "papers", "book"))
    found = {name: f"{count} of {book['questions']}" for name, count in book["holding_the_answer"].items()}
    rows = [
        [title, f1(articles, name), f1(papers, name), found.get(name, "too long"), f1(larger, name)]
        for name, title in READS.items()
    ]
    sample = "{questions} questions on {0} ({documents}, of up to {tokens[1]:,} tokens)"
    method = (
        "These figures are of 0.5.0, which had no answer adapter and read up to three excerpts as one context. "
        f"Its `kv` checkpoint at 4x: {sample.format('held-out SQuAD articles', **articles)}; "
        f"{sample.format('COVID-QA papers', **papers)}; and model-written facts, planted in the first "
        f"{book['tokens'][0]:,} tokens of *Frankenstein*. Their questions share words with them. "
        f"The last column is `smollm2-360m` in {larger['weights']}, on {larger['questions']} questions about "
        f"{larger['documents']} papers."
    )
    method += " Intervals are 95%. These samples are small: gaps under 10 may be noise."
    command = (
        "```sh\npython -m benchmarks.pic.focus --parts articles papers book --papers PAPERS --books BOOKS \\\n"
        f"    --article_count {articles['documents']} --paper_count {papers['documents']}\n```"
    )
    header = ["The decoder reads", "Articles, F1", "Papers, F1", "Book, facts", "Papers, 360M"]
    return "\n\n".join([table(header, rows), prose(method), command])


def edges() -> str:
    crossing = recorded("blocks")["crossing"]
    means = {name: own["f1"]["mean"] for name, own in crossing["conditions"].items()}
    return prose(
        f"Segments end with sentences. On {crossing['questions']} answers "
        f"that lie across token 256, F1 is {means['default']:.1f}, against {means['fixed edges']:.1f} with fixed "
        f"edges and {means['full_text']:.1f} from the text (`benchmarks.pic.blocks`)."
    )


def tables() -> dict[str, str]:
    return {"focus": focus(), "edges": edges()}
