"""A checkpoint beside Kneser-Ney, a transformer given its CPU time, and the two mixed, each with both heavy hitters."""

import argparse
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor
from transformers import LlamaForCausalLM

from modeling_brillm_cs import ENGLISH_CHECKPOINT, BrillmCsConfig, BrillmCsForCausalLM
from modeling_brillm_cs.evaluation import FIVE_GRAMS, GRAPH_AND_COUNTS, fitted_mixers, log_probabilities, perplexity
from modeling_brillm_cs.ngrams import KneserNey
from modeling_brillm_cs.predictors import GraphPredictor, Prediction, Predictor

from ..pic.pages import table
from .harness import Corpus, recorded, results_file, save_results
from .transformer import train_transformer, transformer_predictor

TRANSFORMER, MIXTURE = "Transformer", "Transformer mixed with the 5-grams"
COLUMNS = "alone", "table", "sketch"


def interpolated(model: BrillmCsForCausalLM, held_out: list[Tensor], first: Predictor, second: Predictor) -> Predictor:
    """The mixture of two models that suits the held-out text best."""
    ends = [log_probabilities(model, held_out, predictor)[0].exp() for predictor in (first, second)]
    share = min((step / 20 for step in range(21)), key=lambda share: perplexity(ends[0].lerp(ends[1], share).log()))

    def predict(tokens: Tensor, steps: int) -> Iterator[Prediction]:
        for a, b in zip(first(tokens, steps), second(tokens, steps), strict=True):
            yield Prediction(a.probabilities.lerp(b.probabilities, share))

    return predict


def tables() -> dict[str, str]:
    blocks = {}
    for language in ("en", "zh"):
        rows = [
            [name, *(f"{scores[column]:.1f}" if column in scores else "not measured" for column in COLUMNS)]
            for name, scores in recorded(f"wiki-{language}")["perplexity"].items()
        ]
        blocks[f"perplexity-{language}"] = table(["Model", "Alone", "With the table", "With the Count-Sketch"], rows)
    return blocks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="the text that the checkpoint was trained on")
    parser.add_argument("--eval_data", required=True)
    parser.add_argument("--model", default=ENGLISH_CHECKPOINT, help="a shipped checkpoint's folder")
    parser.add_argument("--transformer", type=Path, help="a folder to keep it in; without one, its results are kept")
    parser.add_argument("--seconds", type=int, help="of its training; by default, the checkpoint's")
    options = parser.parse_args()
    torch.set_num_threads(1)
    corpus, model = Corpus.load(options.model, options.data), BrillmCsForCausalLM.from_pretrained(options.model)
    documents, size, run = corpus.encode(options.eval_data), model.config.vocab_size, model.config.run
    if sum(len(document) - 1 for document in documents) != run["results"]["tokens"]:
        raise SystemExit("eval_data is not the text that the checkpoint's results were measured on.")

    name, ngrams = f"wiki-{run['data']['language']}", KneserNey(corpus.stream, size)
    results = {"perplexity": {}, **recorded(name), "documents": len(documents), "tokens": run["results"]["tokens"]}
    results["training_cpu_seconds"] = run["training_cpu_seconds"]
    predictors: dict[str, Predictor] = {GRAPH_AND_COUNTS: GraphPredictor(model.network), FIVE_GRAMS: ngrams}
    if options.transformer:
        if not options.transformer.exists():
            seconds = options.seconds or run["training_cpu_seconds"]
            train_transformer(corpus.stream, size, seconds).save_pretrained(options.transformer)
        transformer = LlamaForCausalLM.from_pretrained(options.transformer)
        results["transformer"], alone = transformer.config.run, transformer_predictor(transformer)
        predictors |= {TRANSFORMER: alone, MIXTURE: interpolated(model, corpus.held_out, alone, ngrams)}
    configs = [BrillmCsConfig.from_pretrained(options.model, count_sketch_bytes=0), model.config]
    for row, predictor in predictors.items():
        is_ours = row == GRAPH_AND_COUNTS
        mixers = [model.gates, model.reader] if is_ours else fitted_mixers(model, corpus.held_out, predictor, configs)
        scores = (round(perplexity(values), 2) for values in log_probabilities(model, documents, predictor, mixers))
        results["perplexity"][row] = dict(zip(COLUMNS, scores, strict=True))
    save_results(results_file(name), results, options.model)


if __name__ == "__main__":
    main()
