"""F1 against the ratio, for both carriers and every peer, on fixed questions. Cells that the file holds are kept."""

from functools import cache, partial

from pic_compressor.data import load_passages
from pic_compressor.evaluation import sample_passages
from pic_compressor.evaluation.conditions import truncate

from . import harness
from .kvpress_peer import KvPress
from .llmlingua import LlmLingua

METHODS = ("kv", "kv by way of 4x", "embeddings", "kvpress", "LLMLingua-2", "truncation")


def main() -> None:
    parser = harness.options(__doc__, "ratios", harness.XQUAD)
    parser.add_argument("--ratios", type=float, nargs="+", default=[2, 4, 8, 16, 32, 64])
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--questions", type=int, default=300)
    parser.add_argument("--kvpress_python", help="the Python of an environment that has kvpress")
    options = parser.parse_args()
    if "kvpress" in options.methods and not options.kvpress_python:
        parser.error("Give --kvpress_python, or leave kvpress out of --methods.")
    passages = sample_passages(load_passages(options.data, "validation"), options.questions)
    # A peer's cache is read by the plain decoder, so no method has the answer adapter.
    model, shallow = harness.both_carriers(options.model, answer_rank=0).values()
    kvpress = cache(lambda: KvPress(options.kvpress_python, model))

    def answers(method: str, ratio: float) -> list[list[str]]:
        if method == "kvpress":
            return [kvpress().answer(passage, ratio) for passage in passages]
        if method == "kv by way of 4x":
            return harness.answer(model, passages, lambda texts: model.compress(model.compress(texts, 4), ratio))
        if method in ("kv", "embeddings"):
            writer = model if method == "kv" else shallow
            return harness.answer(writer, passages, partial(writer.compress, ratio=ratio))
        shorten = (
            partial(truncate, model, ratio=ratio) if method == "truncation" else LlmLingua(model.layout.ids, ratio)
        )
        return harness.answer(model, passages, lambda texts: list(map(shorten, texts)))

    given = {name: harness.answer(model, passages, read) for name, read in harness.CONTROLS.items()}
    setting = {**harness.sizes(passages), "controls": harness.scored(passages, given)}
    harness.save(options.json, harness.load(options.json) | setting)
    for ratio in options.ratios:
        for method in options.methods:
            is_done = f"{ratio:g}" in harness.load(options.json).get(method, {})
            if not is_done and (ratio > 4 or method != "kv by way of 4x"):
                scores = harness.scored(passages, {**given, method: answers(method, ratio)})[method]
                harness.keep(options.json, method, f"{ratio:g}", scores)


if __name__ == "__main__":
    main()
