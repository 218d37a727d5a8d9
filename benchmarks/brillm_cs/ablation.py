"""Trains the published model, every memory and both penalties on the same tokens, without phrases or heavy hitters.

Each run is added to the results file when it ends, and runs that are there already are not repeated.
"""

import argparse
import json
import time
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import set_seed

from modeling_brillm_cs import DEFAULT_CHECKPOINT, BrillmCsConfig, BrillmCsForCausalLM
from modeling_brillm_cs.configuration_brillm_cs import PUBLISHED, VERSION_1
from modeling_brillm_cs.evaluation import graph_predictor, log_probabilities, perplexity
from modeling_brillm_cs.ngrams import KneserNey
from modeling_brillm_cs.training.trainer import BrillmCsTrainingArguments

from .harness import LENGTH, Corpus, results_file, save_results, train_quietly

SIZES = (32, 64, 128)
LENGTHS = (LENGTH, 8 * LENGTH)
DISTANCES = (0, 1, 2, 3, 4, 6, 8, 12, 16, 24)
SCORED_WINDOWS, PROBED_WINDOWS = 80, 256

# A name, its settings, its state sizes, and the sizes at which it is a close call and gets three seeds.
VARIANTS: list[tuple[str, dict[str, Any], tuple[int, ...], tuple[int, ...]]] = [
    ("published", PUBLISHED, (32,), ()),
    ("mean", {"memory": "mean"}, SIZES, (128,)),
    ("projection", {"memory": "projection"}, SIZES, ()),
    ("sketch", {"memory": "sketch"}, SIZES, (128,)),
    ("learned", {"memory": "learned"}, SIZES, (128,)),
    ("hybrid", {"memory": "hybrid"}, SIZES, (64, 128)),
    ("sketch, no decay", {"memory": "sketch", "decays": [1.0]}, (128,), ()),
    ("sketch, Rademacher", {"memory": "sketch", "sketch_matrix": "rademacher"}, (128,), (128,)),
    ("hybrid + L1", {"memory": "hybrid", "l1_weight": 0.3}, (128,), (128,)),
    ("hybrid + consistency", {"memory": "hybrid", "consistency_weight": 0.3}, (128,), (128,)),
    ("learned, no orthogonality", {"memory": "learned", "orthogonality_weight": 0.0}, (128,), (128,)),
]


def spaced_windows(documents: list[Tensor], count: int) -> Tensor:
    """`count` evenly spaced windows of the longer length, each inside one document."""
    long = LENGTHS[1]
    windows = torch.cat([text.unfold(0, long + 1, long) for text in documents if len(text) > long])
    return windows[torch.linspace(0, len(windows) - 1, min(count, len(windows))).long()].long()


def cut(windows: Tensor, length: int) -> list[Tensor]:
    """The same predictions, with the state emptied every `length` tokens."""
    return list(windows.unfold(1, length + 1, length).flatten(0, 1))


def recall(states: Tensor, tokens: Tensor, distance: int, size: int) -> float:
    """How often linear discriminant analysis names the token `distance` steps back, on windows it was not fitted to."""
    inputs = states[:, max(DISTANCES) :].flatten(0, 1)
    labels = tokens[:, max(DISTANCES) - distance : tokens.shape[1] - distance].flatten()
    (fit, test), (known, wanted) = (tensor.tensor_split([len(labels) * 7 // 8]) for tensor in (inputs, labels))
    counts = torch.bincount(known, minlength=size)
    means = fit.new_zeros(size, fit.shape[1]).index_add_(0, known, fit) / counts.clamp(min=1)[:, None]
    covariance = (fit - means[known]).T.cov()
    weights = torch.linalg.solve(covariance + 1e-4 * covariance.diag().mean() * torch.eye(len(covariance)), means.T)
    scores = torch.addmm(counts.log() - (means.T * weights).sum(0) / 2, test, weights)
    return float((scores.argmax(1) == wanted).float().mean())


@torch.no_grad()
def measure(model: BrillmCsForCausalLM, scored: dict[str, Tensor], probed: Tensor) -> dict[str, Any]:
    network = model.network
    trace = network(network.edges.weight, probed, None, network.empty_state(len(probed)))
    return {
        **{
            name: [
                round(perplexity(log_probabilities(model, cut(windows, length), graph_predictor(model))), 2)
                for length in LENGTHS
            ]
            for name, windows in scored.items()
        },
        "recall": [round(recall(trace.memories, probed, far, model.config.vocab_size), 4) for far in DISTANCES],
        "near_zero": round(float((trace.energies.abs() < 0.05).float().mean()), 4),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True)
    parser.add_argument("--eval_data", required=True)
    parser.add_argument("--tokenizer", default=DEFAULT_CHECKPOINT)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--output", type=Path, default=results_file("ablation"))
    options = parser.parse_args()
    torch.set_num_threads(1)
    corpus = Corpus.load(options.tokenizer, options.data)
    size, texts = len(corpus.tokenizer), {"held_out": corpus.held_out, "validation": corpus.encode(options.eval_data)}
    scored = {name: spaced_windows(documents, SCORED_WINDOWS) for name, documents in texts.items()}
    probed = torch.stack(cut(spaced_windows(texts["validation"], 2 * PROBED_WINDOWS), 2 * LENGTH))[::2, :-1]
    controls = {f"Kneser-Ney {order}-grams": KneserNey(corpus.stream, size, order) for order in (2, 5)}
    blank = BrillmCsForCausalLM(BrillmCsConfig(vocab_size=size))
    runs = json.loads(options.output.read_text())["runs"] if options.output.exists() else []
    summary = {
        "training_tokens": options.steps * BrillmCsTrainingArguments.per_device_train_batch_size * LENGTH,
        "scored_tokens": {name: windows[:, 1:].numel() for name, windows in scored.items()},
        "recall_tokens": probed[:, max(DISTANCES) :].numel() // 8,
        "recall_of_the_commonest_token": round(float(probed.flatten().bincount().max() / probed.numel()), 4),
        "controls": {
            name: [
                round(perplexity(log_probabilities(blank, cut(scored["validation"], n), ngrams)), 2) for n in LENGTHS
            ]
            for name, ngrams in controls.items()
        },
        "runs": runs,
    }
    for seed in range(3):
        for name, settings, sizes, close in VARIANTS:
            for memory_size in close if seed else sizes:
                key = {"name": name, "size": memory_size, "seed": seed}
                if any(key.items() <= run.items() for run in runs):
                    continue
                set_seed(seed)
                config = BrillmCsConfig(
                    **{**VERSION_1, **settings, "heavy_hitters": False},
                    vocab_size=size, memory_size=memory_size, recent_steps=max(1, memory_size // 64),
                )  # fmt: skip
                model, started = BrillmCsForCausalLM.from_corpus(config, corpus.stream), time.process_time()
                trainer = train_quietly(model, corpus.stream, max_steps=options.steps, seed=seed, logging_steps=0.1)
                last = [log for log in trainer.state.log_history if "consistency" in log][-1]
                cost = {
                    "cpu_seconds": round(time.process_time() - started),
                    "consistency": round(last["consistency"], 4),
                }
                runs.append({**key, **cost, **measure(model.eval(), scored, probed)})
                print(runs[-1], flush=True)
                save_results(options.output, summary)


if __name__ == "__main__":
    main()
