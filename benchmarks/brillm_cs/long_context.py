"""How far each memory reaches, at equal state sizes, beside a transformer trained as long.

A row is a planted pair of rare tokens, then `length` tokens of a long text, then the pair's first token. Every length
ends at the same place in the text, so the same tokens are scored, and only their position changes.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, PercentFormatter, ScalarFormatter
from torch import Tensor
from transformers import LlamaForCausalLM, set_seed

from modeling_brillm_cs import ENGLISH_CHECKPOINT, BrillmCsConfig, BrillmCsForCausalLM
from modeling_brillm_cs.evaluation import fit_gates, perplexity

from .harness import DOCS, Corpus, results_file, save_results, settings_of, train_quietly
from .transformer import CONTEXT, train_transformer

LENGTHS = (1, 4, 16, 64, 120, 256, 1000, 4000, 16_000)
ROWS, SCORED, STATE = 96, 48, 256
WINDOWS_PER_STEP, TOKENS_PER_CALL = 32, 256
VARIANTS: dict[str, dict[str, Any]] = {
    "mean": {"memory": "mean", "max_positions": max(LENGTHS) + 3},
    "sketch": {"memory": "sketch"},
    "hybrid": {"memory": "hybrid", "recent_steps": 2},
    "heavy hitters": {
        "memory_size": STATE // 2,
        "recent_steps": 1,
        "heavy_hitters": True,
        "window_size": STATE // 2,
        "tail_buckets": 0,
    },
}
FULL, TRANSFORMER = "heavy hitters, default size", "transformer"
COLOURS = "#0072b2", "#009e73", "#d55e00", "#cc79a7", "#000000", "#999999"
MARKER_SIZES = 12, 9, 6, 5, 4, 3  # so that curves which coincide all show


def last_logits(model: BrillmCsForCausalLM, tokens: Tensor, keep: int) -> Tensor:
    state = model.empty_state(len(tokens))
    for part in tokens[:, :-keep].split(TOKENS_PER_CALL, dim=1):
        model(part, cache=state, logits_to_keep=1)
    return model(tokens[:, -keep:], cache=state).logits


@torch.no_grad()
def measure(read: Callable[[Tensor, int], Tensor], texts: Tensor, pairs: Tensor) -> dict[str, Any]:
    """`gain` is the planted token's log-probability, less that of the tokens planted in other rows."""
    curves: dict[str, dict[int, float]] = {"perplexity": {}, "recall": {}, "gain": {}}
    for length in LENGTHS:
        tokens = torch.cat([pairs, texts[:, -length:], pairs[:, :1]], dim=1)
        logits = read(tokens, SCORED + 2 if length > SCORED else 1).log_softmax(-1)
        if length > SCORED:
            scores = logits[:, :SCORED].gather(2, texts[:, -SCORED:, None])
            curves["perplexity"][length] = round(perplexity(scores), 1)
        answers = logits[:, -1, pairs[:, 1]]  # (row, the row that the token was planted in)
        curves["recall"][length] = round(float((logits[:, -1].argmax(1) == pairs[:, 1]).float().mean()), 3)
        curves["gain"][length] = round(float(answers.diag().mean() - answers.mean()), 2)
    return curves


def trained(corpus: Corpus, folder: Path, checkpoint: str, steps: int, settings: dict[str, Any]) -> BrillmCsForCausalLM:
    """The checkpoint's recipe with another memory, on windows as long as the transformer's."""
    if not folder.exists():
        architecture, arguments = settings_of(checkpoint)
        set_seed(0)
        config = BrillmCsConfig(**{**architecture, "memory_size": STATE, "heavy_hitters": False, **settings})
        model, started = BrillmCsForCausalLM.from_corpus(config, corpus.stream), time.process_time()
        arguments |= {"max_steps": steps, "per_device_train_batch_size": WINDOWS_PER_STEP, "signal_dropout": 0.0}
        train_quietly(model, corpus.stream, CONTEXT, **arguments)
        model.config.run = {"cpu_seconds": round(time.process_time() - started)}
        model.save_pretrained(folder)
    return BrillmCsForCausalLM.from_pretrained(folder)


def draw(models: dict[str, dict[str, Any]]) -> None:
    figure = Figure((13, 4.4), layout="constrained")
    panels = {
        "perplexity": ("position in the text", "Perplexity of the same tokens"),
        "recall": ("tokens since the pair", "The planted token is the first choice"),
        "gain": ("tokens since the pair", "What planting adds to its log-probability (nats)"),
    }
    for axes, (curve, (label, title)) in zip(figure.subplots(1, 3), panels.items(), strict=True):
        for colour, size, (name, result) in zip(COLOURS, MARKER_SIZES, models.items(), strict=True):
            legend = f"{name} ({result['state_numbers']:,} numbers)" if curve == "gain" else None
            axes.plot(*zip(*result[curve].items(), strict=True), "o-", color=colour, markersize=size, label=legend)
        axes.set(xscale="log", xlabel=label, title=title)
        axes.xaxis.set_major_formatter(ScalarFormatter())
        axes.xaxis.set_minor_formatter(NullFormatter())
        if curve == "recall":
            axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.2)
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(DOCS / "figures" / "brillm-cs-long-context.png", dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="the training text")
    parser.add_argument("--eval_data", required=True, help=f"texts of over {max(LENGTHS):,} tokens")
    parser.add_argument("--work", type=Path, required=True, help="a folder to keep the models in, or reuse them from")
    parser.add_argument("--model", default=ENGLISH_CHECKPOINT, help="gives the tokenizer and the recipe")
    parser.add_argument("--steps", type=int, default=700)
    options = parser.parse_args()
    torch.set_num_threads(1)
    corpus, size = Corpus.load(options.model, options.data), BrillmCsConfig.from_pretrained(options.model).vocab_size
    long = [text.unfold(0, max(LENGTHS), 500) for text in corpus.encode(options.eval_data) if len(text) > max(LENGTHS)]
    generator, windows = torch.Generator().manual_seed(0), torch.cat(long)
    texts = windows[torch.randperm(len(windows), generator=generator)[:ROWS]].long()
    # Tokens that training saw often enough, and that these texts hold least.
    in_texts = texts.flatten().bincount(minlength=size).masked_fill(corpus.stream.bincount(minlength=size) < 200, 2**30)
    pairs = in_texts.argsort(stable=True)[: 2 * len(texts)]
    pairs = pairs[torch.randperm(len(pairs), generator=generator)].view(-1, 2)

    models = {
        name: trained(corpus, options.work / name, options.model, options.steps, settings)
        for name, settings in VARIANTS.items()
    }
    models[FULL] = BrillmCsForCausalLM.from_pretrained(options.work / "hybrid", heavy_hitters=True)
    results = {}
    for name, model in models.items():
        if model.config.heavy_hitters:
            fit_gates(model, corpus.held_out)
        # A window alone is its tokens: all else that the state holds for it follows from them.
        numbers = model.config.window_size if model.config.heavy_hitters else 0
        if name == FULL:
            numbers = sum(tensor.numel() for tensor in model.empty_state(1).counts or ())
        state = {"state_numbers": model.config.memory_size + numbers}
        results[name] = {**model.config.run, **state, **measure(partial(last_logits, model), texts, pairs)}
        print(name, results[name], flush=True)

    if not (folder := options.work / TRANSFORMER).exists():
        seconds = max(result["cpu_seconds"] for result in results.values())
        train_transformer(corpus.stream, size, seconds).save_pretrained(folder)
    peer = LlamaForCausalLM.from_pretrained(folder)
    curves = measure(lambda tokens, keep: peer(tokens[:, -CONTEXT:], logits_to_keep=keep).logits, texts, pairs)
    keys_and_values = 2 * CONTEXT * peer.config.num_hidden_layers * peer.config.hidden_size
    results[TRANSFORMER] = {**peer.config.run, "state_numbers": keys_and_values, **curves}
    sizes = {"pairs": len(texts), "scored_tokens": len(texts) * SCORED}
    training_tokens = options.steps * WINDOWS_PER_STEP * CONTEXT
    save_results(results_file("long-context"), {**sizes, "training_tokens": training_tokens, "models": results})
    draw(results)


if __name__ == "__main__":
    main()
