"""The English checkpoint beside distilgpt2, in a measure that does not depend on the tokenizer."""

import argparse
import math

import torch
from tqdm.auto import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer

from modeling_brillm_cs import ENGLISH_CHECKPOINT
from modeling_brillm_cs.sources import read_documents

from ..pic.pages import table
from .harness import recorded, results_file, save_results

PEER = "distilbert/distilgpt2"
CHARACTERS = 3000  # which fit in the peer's context of 1,024 tokens
MODELS: dict[str, tuple[str, dict[str, bool]]] = {
    "BriLLM-CS": (ENGLISH_CHECKPOINT, {}),
    "BriLLM-CS without heavy hitters": (ENGLISH_CHECKPOINT, {"heavy_hitters": False}),
    "distilgpt2": (PEER, {}),
}


@torch.no_grad()
def measure(checkpoint: str, settings: dict[str, bool], texts: list[str]) -> dict[str, float]:
    """Each text follows the model's own token between documents, so every byte of it is scored."""
    model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32, **settings)
    tokenizer, nats = AutoTokenizer.from_pretrained(checkpoint), 0.0
    for text in tqdm(texts, desc="Scoring", delay=2):
        ids = torch.tensor([[tokenizer.eos_token_id, *tokenizer.encode(text)]])
        nats += float(model(ids, labels=ids).loss) * (ids.shape[1] - 1)
    bits_per_byte = nats / math.log(2) / len("".join(texts).encode())
    return {"parameters": model.num_parameters(), "bits_per_byte": round(bits_per_byte, 3)}


def tables() -> dict[str, str]:
    rows = [
        [name, f"{result['parameters'] / 1e6:.0f} million", f"{result['bits_per_byte']:.2f}"]
        for name, result in recorded("bits-per-byte")["models"].items()
    ]
    return {"bits-per-byte": table(["Model", "Parameters", "Bits per byte"], rows)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--eval_data", required=True)
    parser.add_argument("--documents", type=int, default=32)
    options = parser.parse_args()
    texts = [text[:CHARACTERS] for text in read_documents(options.eval_data, split="validation")[: options.documents]]
    models = {name: measure(checkpoint, settings, texts) for name, (checkpoint, settings) in MODELS.items()}
    results = {"documents": len(texts), "bytes": len("".join(texts).encode()), "models": models}
    save_results(results_file("bits-per-byte"), results, ENGLISH_CHECKPOINT)


if __name__ == "__main__":
    main()
