"""How far each memory reaches, at equal sizes.

A row is a planted pair of rare tokens, then `length` tokens of a long text, then the pair's first token. Every length
ends at the same place in the text, so the same tokens are scored, and only their position changes.
"""

import argparse
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from tqdm.auto import tqdm
from transformers import set_seed

from modeling_brillm_cs import ENGLISH_CHECKPOINT, BrillmCsConfig, BrillmCsForCausalLM
from modeling_brillm_cs.count_sketch import CountSketch
from modeling_brillm_cs.evaluation import Mixer, fitted_mixers, perplexity
from modeling_brillm_cs.experts import PAIR_VIEW
from modeling_brillm_cs.network import GraphNetwork
from modeling_brillm_cs.predictors import GraphPredictor, Prediction
from modeling_brillm_cs.training.corpus import Windows
from modeling_brillm_cs.training.trainer import BrillmCsTrainer, BrillmCsTrainingArguments

from .harness import Corpus, recorded, results_file, save_results

LENGTHS = (120, 1000, 4000, 16_000)
ROWS, SCORED, TOKENS_PER_CALL = 96, 48, 256
KEPT = SCORED + 2  # the predictions of the scored tokens, of the pair's first token, and of its second
SKETCH_SIZES = [2**power for power in range(10, 22)]
ALONE = "The network alone, 1 KB"
# The smaller tables are sized as if tightly packed: 2 bytes for a token or a token's count, and 8 for an n-gram.
HEAVY_HITTERS: dict[str, dict[str, int]] = {
    "Count-Sketch, 4 KB": {"count_sketch_bytes": 2**12},
    "Count-Sketch, 64 KB": {"count_sketch_bytes": 2**16},
    "Table, 4 KB": {"count_sketch_bytes": 0, "window_size": 2048, "tail_buckets": 0},
    "Table, 64 KB": {"count_sketch_bytes": 0, "tail_buckets": 108},
    "The whole text as a window, 32 KB": {"count_sketch_bytes": 0, "window_size": 2**14, "tail_buckets": 0},
}
SMALL_NETWORKS: dict[str, dict[str, Any]] = {
    "Mean, 4 KB": {"memory": "mean", "max_positions": max(LENGTHS) + 3},
    "Hybrid, 4 KB": {"memory": "hybrid", "recent_steps": 16},
}
PARTS = ("heavy_hitters", "estimates", "networks")


def planted_rows(corpus: Corpus, source: str) -> tuple[dict[int, Tensor], Tensor]:
    """The rows of each length, and the token that was planted in each row."""
    long = [text.unfold(0, max(LENGTHS), 500) for text in corpus.encode(source) if len(text) > max(LENGTHS)]
    generator, windows, size = torch.Generator().manual_seed(0), torch.cat(long), len(corpus.tokenizer)
    texts = windows[torch.randperm(len(windows), generator=generator)[:ROWS]].long()
    # Tokens that training saw often enough, and that these texts hold least.
    in_texts = texts.flatten().bincount(minlength=size).masked_fill(corpus.stream.bincount(minlength=size) < 200, 2**30)
    pairs = in_texts.argsort(stable=True)[: 2 * len(texts)]
    pairs = pairs[torch.randperm(len(pairs), generator=generator)].view(-1, 2)
    return {length: torch.cat([pairs, texts[:, -length:], pairs[:, :1]], dim=1) for length in LENGTHS}, pairs[:, 1]


def last_prediction(network: GraphNetwork, tokens: Tensor) -> Prediction:
    state, table = network.empty_state(len(tokens)), network.edges.weight
    for part in tokens[:, :-KEPT].split(TOKENS_PER_CALL, dim=1):
        network(table, part, None, state)
    trace = network(table, tokens[:, -KEPT:], None, state)
    scores = network.scores(table, *(x.flatten(0, 1) for x in (trace.recent, trace.lengths, trace.signals)))
    return Prediction(scores.softmax(-1).view(len(tokens), KEPT, -1), trace.signals)


def mixed(mixer: Mixer, frequencies: Tensor, tokens: Tensor, prediction: Prediction) -> Iterator[Tensor]:
    """Each row's last log-probabilities."""
    assert prediction.signals is not None
    for row, probabilities, signals in zip(tokens[:, None], prediction.probabilities, prediction.signals, strict=True):
        counts, mask = mixer.empty_counts(1, row.device), torch.ones_like(row, dtype=torch.bool)
        counts.advance(row[:, :-KEPT], mask[:, :-KEPT], read=False)
        seen = counts.advance(row[:, -KEPT:], mask[:, -KEPT:], read=True)[0]
        yield mixer(mixer.evidence(probabilities, seen, frequencies[row[0, -KEPT:]], signals))


@torch.no_grad()
def measure(
    name: str, network: GraphNetwork, mixers: dict[str, Mixer], rows: dict[int, Tensor], planted: Tensor
) -> dict[str, Any]:
    """The network under `name`, and with each mixer. `gain` is what planting adds to a token's log-probability."""
    results: dict[str, Any] = defaultdict(dict)
    for length, tokens in tqdm(rows.items(), desc=name):
        prediction, frequencies = last_prediction(network, tokens), network.graph.tables()[1].totals
        for memory, mixer in {name: None, **mixers}.items():
            logs = torch.stack([*mixed(mixer, frequencies, tokens, prediction)]) if mixer else prediction[0].log()
            answers = logs[:, -1, planted]  # (row, the row that the token was planted in)
            results[memory][length] = {
                "perplexity": round(perplexity(logs[:, :SCORED].gather(2, tokens[:, -1 - SCORED : -1, None])), 1),
                "recall": round(float((logs[:, -1].argmax(1) == planted).float().mean()), 3),
                "gain": round(float(answers.diag().mean() - answers.mean()), 2),
            }
    return results


def estimated_recall(tokens: Tensor, planted: Tensor, vocab_size: int, size: int) -> float:
    """How often the sketch itself, with no model, gives the planted token a higher estimate than any other."""
    sketch = CountSketch.empty(
        BrillmCsConfig(vocab_size=vocab_size, count_sketch_bytes=size), len(tokens), tokens.device
    )
    mask = torch.ones_like(tokens, dtype=torch.bool)
    sketch.advance(tokens[:, :-1], mask[:, :-1], read=False)
    best = sketch.advance(tokens[:, -1:], mask[:, -1:], read=True)[:, 0, PAIR_VIEW].topk(2)
    return round(float(((best.indices[:, 0] == planted) & (best.values[:, 0] > best.values[:, 1])).float().mean()), 3)


def all_mixers(model: BrillmCsForCausalLM, corpus: Corpus, file: Path) -> dict[str, Mixer]:
    """The checkpoint's own two, and others that are fitted as those were, or read from `file`."""
    configs = [BrillmCsConfig(**{**model.config.to_dict(), **settings}) for settings in HEAVY_HITTERS.values()]
    if not file.exists():
        fitted = torch.nn.ModuleList(fitted_mixers(model, corpus.held_out, GraphPredictor(model.network), configs))
        save_file(fitted.state_dict(), file)
    mixers = [type(model.reader if config.count_sketch_bytes else model.gates)(config) for config in configs]
    torch.nn.ModuleList(mixers).load_state_dict(load_file(file))
    shipped: dict[str, Mixer] = {"Count-Sketch, 1.6 MB": model.reader, "Table, 1.6 MB": model.gates}
    return {**dict(zip(HEAVY_HITTERS, mixers, strict=True)), **shipped}


def small_network(corpus: Corpus, settings: dict[str, Any], steps: int) -> GraphNetwork:
    """The default network without phrases, around a memory of 1,024 numbers."""
    set_seed(0)
    config = BrillmCsConfig(vocab_size=len(corpus.tokenizer), prior_order=2, memory_size=1024, **settings)
    model = BrillmCsForCausalLM.from_corpus(config, corpus.stream)
    with tempfile.TemporaryDirectory() as folder:
        args = BrillmCsTrainingArguments(
            folder, max_steps=steps, per_device_train_batch_size=32, signal_dropout=0, save_strategy="no", use_cpu=True
        )
        BrillmCsTrainer(model, args, train_dataset=Windows(corpus.stream, length=128)).train()
    return model.network


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="the text that the English checkpoint was trained on")
    parser.add_argument("--eval_data", required=True, help=f"texts of over {max(LENGTHS):,} tokens")
    parser.add_argument("--mixers", type=Path, required=True, help="a file to keep the fitted mixers in, or reuse")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS, help="the others keep their results")
    parser.add_argument("--steps", type=int, default=200, help="of each small network's training")
    options = parser.parse_args()
    torch.set_num_threads(1)
    corpus, model = (
        Corpus.load(ENGLISH_CHECKPOINT, options.data),
        BrillmCsForCausalLM.from_pretrained(ENGLISH_CHECKPOINT),
    )
    (rows, planted), size = planted_rows(corpus, options.eval_data), model.config.vocab_size

    def keep(part: str, found: dict[Any, Any]) -> None:
        results = {**recorded("long-context"), "rows": len(planted), "vocab_size": size, part: found}
        save_results(results_file("long-context"), results, ENGLISH_CHECKPOINT)

    if "heavy_hitters" in options.parts:
        keep("heavy_hitters", measure(ALONE, model.network, all_mixers(model, corpus, options.mixers), rows, planted))
    if "estimates" in options.parts:
        keep("estimates", {nbytes: estimated_recall(rows[1000], planted, size, nbytes) for nbytes in SKETCH_SIZES})
    if "networks" in options.parts:
        found: dict[str, Any] = {}
        for name, settings in SMALL_NETWORKS.items():
            found |= measure(name, small_network(corpus, settings, options.steps), {}, rows, planted)
            keep("networks", found)


if __name__ == "__main__":
    main()
