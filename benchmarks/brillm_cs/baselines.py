"""A checkpoint beside Kneser-Ney, with and without the heavy hitters, and a transformer given the same CPU time."""

import argparse
import time
from pathlib import Path

import torch
from torch import Tensor
from tqdm.auto import tqdm
from transformers import LlamaConfig, LlamaForCausalLM

from modeling_brillm_cs import DEFAULT_CHECKPOINT, BrillmCsForCausalLM
from modeling_brillm_cs.evaluation import count_evidence, fitted_gates, perplexity
from modeling_brillm_cs.ngrams import KneserNey

from .harness import Corpus, results_file, save_results

CONTEXT, BATCH = 64, 16


def train_transformer(
    stream: Tensor, size: int, seconds: float, width: int, layers: int, rate: float
) -> tuple[LlamaForCausalLM, int]:
    """AdamW, with a rate that warms up and decays to zero over the time allowed. Also returns the tokens seen."""
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=size, hidden_size=width, intermediate_size=3 * width, num_hidden_layers=layers,
        num_attention_heads=width // 32, tie_word_embeddings=True, use_cache=False,
    )  # fmt: skip
    model, seen = LlamaForCausalLM(config), 0
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.98), weight_decay=0.05, fused=True)
    windows = stream[: len(stream) // (CONTEXT + 1) * (CONTEXT + 1)].view(-1, CONTEXT + 1).long()
    started = time.process_time()
    with tqdm(total=round(seconds), desc="Transformer", unit="s") as progress:
        while True:
            for rows in torch.randperm(len(windows)).split(BATCH):
                if (done := (time.process_time() - started) / seconds) >= 1:
                    return model.eval(), seen
                optimizer.param_groups[0]["lr"] = rate * min(done / 0.03, 1 - done)
                logits = model(windows[rows, :-1]).logits
                torch.nn.functional.cross_entropy(logits.flatten(0, 1), windows[rows, 1:].flatten()).backward()
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
                seen += len(rows) * CONTEXT
                progress.update(int(done * seconds) - progress.n)


@torch.no_grad()
def transformer_probabilities(model: LlamaForCausalLM, documents: list[Tensor]) -> Tensor:
    """Windows overlap by half, so a token has at least half the trained context unless its document is younger."""
    found = []
    for document in tqdm(documents, desc="Scoring", unit="doc"):
        for start in range(0, len(document) - 1, CONTEXT // 2):
            window = document[max(start - CONTEXT // 2, 0) : start + CONTEXT // 2 + 1].long()
            targets = document[start + 1 : start + CONTEXT // 2 + 1].long()
            logits = model(window[None, :-1], logits_to_keep=len(targets)).logits[0]
            found.append(logits.softmax(-1).gather(1, targets[:, None])[:, 0])
    return torch.cat(found)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="the text that the checkpoint was trained on")
    parser.add_argument("--eval_data", required=True, help="the text that its recorded results are on")
    parser.add_argument("--model", default=DEFAULT_CHECKPOINT)
    parser.add_argument("--width", type=int, default=96)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--learning_rate", type=float, default=5e-3)
    parser.add_argument("--output", type=Path, default=results_file("baselines"))
    options = parser.parse_args()
    torch.set_num_threads(1)
    corpus, model = Corpus.load(options.model, options.data), BrillmCsForCausalLM.from_pretrained(options.model)
    documents, size, run = corpus.encode(options.eval_data), model.config.vocab_size, model.config.run
    if sum(len(document) - 1 for document in documents) != run["results"]["tokens"]:
        raise SystemExit("eval_data is not the text that the checkpoint's results were measured on.")

    seconds = run["training_cpu_seconds"]
    transformer, seen = train_transformer(
        corpus.stream, size, seconds, options.width, options.layers, options.learning_rate
    )
    probabilities = transformer_probabilities(transformer, documents)
    gates = fitted_gates(
        transformer_probabilities(transformer, corpus.held_out), count_evidence(model, corpus.held_out)
    )
    everything = KneserNey(torch.cat([corpus.stream, *corpus.held_out]), size)
    with torch.no_grad():
        controls = {
            "Transformer": probabilities.log(),
            "Transformer with the same heavy hitters": count_evidence(model, documents).mix(gates, probabilities),
            "Kneser-Ney 5-grams, also counted on the held-out slice": everything.probabilities(documents).log(),
        }
    scores = {**run["results"]["perplexity"], **{name: round(perplexity(value), 2) for name, value in controls.items()}}
    shape = {name: getattr(options, name) for name in ("width", "layers", "learning_rate")}
    peer = {**shape, "parameters": transformer.num_parameters(), "tokens_seen": seen, "cpu_seconds": seconds}
    save_results(options.output, {**run["results"], "perplexity": scores, "transformer": peer})
    print(options.output.read_text())


if __name__ == "__main__":
    main()
