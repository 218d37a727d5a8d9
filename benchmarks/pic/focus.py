"""Focus beside its controls: on SQuAD's articles, on whole papers, and on facts planted in a book."""

import math
import random
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from pic_compressor import Memory, PicCompressorModel
from pic_compressor.data import Passage, Question, hold_out_passages, load_passages, load_texts
from pic_compressor.model.excerpts import excerpt
from pic_compressor.model.inputs.segments import text_edges
from pic_compressor.store.terms import count_terms

from . import harness
from .focus_facts import FACTS
from .needle import plant

TUNING_ARTICLES = 9  # the first of those held out. Focus's constants were chosen on them, so they are left out here
ARTICLE_TOKENS = (2000, 6000)
QUESTION_ROOM = 200
MAX_NEW_TOKENS = 32
SATURATION, LENGTH_WEIGHT = 1.2, 0.75  # BM25's k1 and b
MAX_HITS, RIVAL_SHARE = 3, 0.9  # BM25's best segment is read with those that score nearly as well

Document = tuple[Passage, list[str]]  # with each question's own paragraph


def articles(model: PicCompressorModel, source: str, count: int, questions: int) -> list[Document]:
    """Articles held out from training, each cut to a random length, with a sample of the questions on what is left."""
    titles = {own.text: own.questions[0].text for own in load_passages(source, question="title")}
    held_out, rng = hold_out_passages(load_passages(source))[1], random.Random(0)
    documents = []
    for article in [list(own) for _, own in groupby(held_out, lambda passage: titles[passage.text])][TUNING_ARTICLES:]:
        limit = rng.randint(*ARTICLE_TOKENS)
        while (tokens := len(model.layout.ids(text := "\n\n".join(own.text for own in article)))) > limit:
            article.pop()
        if tokens >= ARTICLE_TOKENS[0]:
            asked = rng.sample([(question, own.text) for own in article for question in own.questions], questions)
            documents.append((Passage(text, [question for question, _ in asked]), [own for _, own in asked]))
    return documents[:count]


def papers(model: PicCompressorModel, source: str, count: int) -> list[Document]:
    """Those with the most questions, of the papers that fit the window. A question's paragraph is the first with its
    answer.
    """
    fitting = [own for own in load_passages(source) if len(model.layout.ids(own.text)) + QUESTION_ROOM <= model.window]
    return [
        (paper, [next(own for own in paper.text.split("\n\n") if q.answers[0] in own) for q in paper.questions])
        for paper in sorted(fitting, key=lambda paper: -len(paper.questions))[:count]
    ]


def book(source: str, words: int | None) -> Document:
    """The start of the longest book, with the facts at even depths."""
    text = max(load_texts(source), key=len)
    text, paragraphs = " ".join(text.split(" ")[:words]), []
    for at, (fact, _, _) in enumerate(FACTS):
        text, paragraph = plant(text, round(100 * at / (len(FACTS) - 1)), fact)
        paragraphs.append(paragraph)
    return Passage(text, [Question(question, [answer]) for _, question, answer in FACTS]), paragraphs


def bm25(model: PicCompressorModel, text: str, memory: Memory, questions: Sequence[str]) -> list[Memory | None]:
    """For each question, the memory of the segments that share its rarest words, the best last."""
    edges = [at for _, at in text_edges(model.layout.tokenize(text), model.config.segment_size)]
    slots = [sum(start < edge for start, _ in memory.spans) for edge in edges]
    segments = [count_terms(text[start:end]) for start, end in pairwise(edges)]
    holding, mean = Counter(term for own in segments for term in own), sum(map(Counter.total, segments)) / len(segments)

    def score(asked: Counter[int], own: Counter[int]) -> float:
        damping = SATURATION * (1 - LENGTH_WEIGHT + LENGTH_WEIGHT * own.total() / mean)
        rarities = {term: math.log(1 + (len(segments) - holding[term] + 0.5) / (holding[term] + 0.5)) for term in asked}
        return sum(rarity * own[term] / (own[term] + damping) for term, rarity in rarities.items())

    found = []
    for asked in map(count_terms, questions):
        best = sorted((score(asked, own), at) for at, own in enumerate(segments))[-MAX_HITS:]
        hits = [at for value, at in best if value >= RIVAL_SHARE * best[-1][0]]
        found.append(excerpt(memory, [slice(slots[at], slots[at + 1]) for at in hits]))
    return found


def saved_memory(model: PicCompressorModel, text: str) -> Memory:
    with tempfile.TemporaryDirectory() as folder:
        model.compress(text, 4).save(path := Path(folder, "memory"))
        return model.load_memory(path)


def answers(model: PicCompressorModel, document: Document, memory: Memory) -> dict[str, list[str]]:
    """In each condition that the decoder's window allows."""
    passage, paragraphs = document
    questions = [question.text for question in passage.questions]

    def ask(contexts: Sequence[Any]) -> list[str]:
        groups = harness.grouped(contexts)
        asked = [[questions[at] for at in group] for group in groups.values()]
        given = model.ask_many(asked, list(groups), MAX_NEW_TOKENS, focus=False)
        pairs = (
            pair for group, own in zip(groups.values(), given, strict=True) for pair in zip(group, own, strict=True)
        )
        return [answer for _, answer in sorted(pairs)]

    (focused,) = model.ask_many([questions], [memory], MAX_NEW_TOKENS)
    found = {"focus": list(map(str, focused)), "paragraph": ask(paragraphs)}
    found["bm25"] = ask(bm25(model, passage.text, memory, questions))
    if memory.num_tokens + QUESTION_ROOM <= model.window:
        found |= {"full_text": ask([passage.text] * len(questions)), "memory": ask([memory] * len(questions))}
    return found


def measure(model: PicCompressorModel, documents: Sequence[Document]) -> Iterator[dict[str, Any]]:
    """The results so far, after each document."""
    passages, given, tokens = [], [], []
    for document in tqdm(documents, desc="Documents"):
        memory = saved_memory(model, document[0].text)
        given.append(answers(model, document, memory))
        passages.append(document[0])
        tokens.append(memory.num_tokens)
        yield summary(passages, given, tokens)


def summary(passages: list[Passage], given: list[dict[str, list[str]]], tokens: list[int]) -> dict[str, Any]:
    by_name = {name: [own[name] for own in given] for name in given[0]}
    expected = [question.answers[0].lower() for passage in passages for question in passage.questions]
    flat = {name: [answer.lower() for row in own for answer in row] for name, own in by_name.items()}
    return {
        **harness.sizes(passages),
        "tokens": [min(tokens), max(tokens)],
        "conditions": harness.scored(passages, by_name),
        "holding_the_answer": {name: sum(map(str.__contains__, own, expected)) for name, own in flat.items()},
    }


def main() -> None:
    parser = harness.options(__doc__, "focus", "rajpurkar/squad")
    parser.add_argument("--papers", help="whole papers with questions, in SQuAD's columns")
    parser.add_argument("--books", help="texts, of which the longest is used")
    parser.add_argument("--parts", nargs="+", choices=("articles", "papers", "book"), default=["articles"])
    parser.add_argument("--article_count", type=int, default=8)
    parser.add_argument("--questions", type=int, default=25, help="on each article")
    parser.add_argument("--paper_count", type=int, default=7)
    parser.add_argument("--book_words", type=int, default=26_000)
    parser.add_argument("--weight_bits", type=int)
    options = parser.parse_args()
    if ("papers" in options.parts and not options.papers) or ("book" in options.parts and not options.books):
        parser.error("The part papers needs --papers, and the part book needs --books.")
    model = harness.load_model(options)
    sets = {
        "articles": lambda: articles(model, options.data, options.article_count, options.questions),
        "papers": lambda: papers(model, options.papers, options.paper_count),
        "book": lambda: [book(options.books, options.book_words)],
    }
    for name in options.parts:
        for result in measure(model, sets[name]()):
            harness.keep(options.json, harness.short_name(model), name, result | {"weights": harness.precision(model)})


if __name__ == "__main__":
    main()
