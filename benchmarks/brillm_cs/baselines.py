"""A checkpoint beside Kneser-Ney, a transformer given its CPU time, and the two mixed, all with heavy hitters."""

import argparse
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor
from transformers import LlamaForCausalLM

from modeling_brillm_cs import DEFAULT_CHECKPOINT, BrillmCsForCausalLM
from modeling_brillm_cs.evaluation import Predictor, fitted_gates, log_probabilities, perplexity
from modeling_brillm_cs.ngrams import KneserNey

from .harness import Corpus, results_file, save_results
from .transformer import train_transformer, transformer_predictor


def interpolated(model: BrillmCsForCausalLM, held_out: list[Tensor], first: Predictor, second: Predictor) -> Predictor:
    """The mixture of two models that suits the held-out text best."""
    ends = [log_probabilities(model, held_out, predictor)[0].exp() for predictor in (first, second)]
    share = min((step / 20 for step in range(21)), key=lambda share: perplexity(ends[0].lerp(ends[1], share).log()))

    def predict(tokens: Tensor, steps: int) -> Iterator[Tensor]:
        return (a.lerp(b, share) for a, b in zip(first(tokens, steps), second(tokens, steps), strict=True))

    return predict


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="the text that the checkpoint was trained on")
    parser.add_argument("--eval_data", required=True, help="the text that its recorded results are on")
    parser.add_argument("--model", default=DEFAULT_CHECKPOINT)
    parser.add_argument("--transformer", type=Path, required=True, help="a folder to keep it in, or to reuse it from")
    parser.add_argument("--seconds", type=int, help="of its training; by default, the checkpoint's")
    options = parser.parse_args()
    torch.set_num_threads(1)
    corpus, model = Corpus.load(options.model, options.data), BrillmCsForCausalLM.from_pretrained(options.model)
    documents, size, run = corpus.encode(options.eval_data), model.config.vocab_size, model.config.run
    if sum(len(document) - 1 for document in documents) != run["results"]["tokens"]:
        raise SystemExit("eval_data is not the text that the checkpoint's results were measured on.")

    if not options.transformer.exists():
        seconds = options.seconds or run["training_cpu_seconds"]
        train_transformer(corpus.stream, size, seconds).save_pretrained(options.transformer)
    transformer = LlamaForCausalLM.from_pretrained(options.transformer)
    alone = transformer_predictor(transformer)
    mixed = interpolated(model, corpus.held_out, alone, KneserNey(corpus.stream, size))
    scores = dict(run["results"]["perplexity"])
    for name, predictor in {"Transformer": alone, "Transformer mixed with Kneser-Ney 5-grams": mixed}.items():
        rows = log_probabilities(model, documents, predictor, fitted_gates(model, corpus.held_out, predictor))
        scores[name], scores[f"{name} with the same heavy hitters"] = (round(perplexity(row), 2) for row in rows)
    costs = {"training_cpu_seconds": run["training_cpu_seconds"], "transformer": transformer.config.run}
    file = results_file(f"wiki-{run['data']['language']}")
    save_results(file, {**run["results"], "perplexity": scores, **costs})
    print(file.read_text())


if __name__ == "__main__":
    main()
