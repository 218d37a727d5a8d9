"""The neural control: a small Llama, trained on the same tokens for a given CPU time."""

import time
from collections.abc import Iterator

import torch
from torch import Tensor
from tqdm.auto import tqdm
from transformers import LlamaConfig, LlamaForCausalLM

from modeling_brillm_cs.predictors import Prediction, Predictor

CONTEXT, BATCH = 128, 16


def train_transformer(
    stream: Tensor, size: int, seconds: float, width: int = 128, layers: int = 2, rate: float = 4e-3
) -> LlamaForCausalLM:
    """AdamW with bfloat16 products, at a rate that warms up and decays to zero. `config.run` records the cost."""
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=size, hidden_size=width, intermediate_size=3 * width, num_hidden_layers=layers,
        num_attention_heads=width // 32, tie_word_embeddings=True, use_cache=False,
    )  # fmt: skip
    model, steps = LlamaForCausalLM(config), 0
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.98), weight_decay=0.1, fused=True)
    batches: list[Tensor] = []
    started = time.process_time()
    with tqdm(total=round(seconds), desc="Transformer", unit="s") as progress:
        while (done := (time.process_time() - started) / seconds) < 1:
            if not batches:  # Each pass cuts the text at other places.
                windows = stream[steps % CONTEXT :].unfold(0, CONTEXT + 1, CONTEXT)
                batches = list(windows[torch.randperm(len(windows))].long().split(BATCH))
            tokens = batches.pop()
            optimizer.param_groups[0]["lr"] = rate * min(done / 0.03, 1 - done)
            with torch.autocast("cpu", torch.bfloat16):
                logits = model(tokens[:, :-1]).logits
            torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten()).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            steps += 1
            progress.update(int(done * seconds) - progress.n)
    cost = {"parameters": model.num_parameters(), "tokens_seen": steps * BATCH * CONTEXT, "cpu_seconds": seconds}
    model.config.run = {"width": width, "layers": layers, "context": CONTEXT, "learning_rate": rate, **cost}
    return model.eval()


def transformer_predictor(model: LlamaForCausalLM) -> Predictor:
    """Windows overlap by half, so a token has at least half the trained context unless its document is younger."""

    def predict(tokens: Tensor, steps: int) -> Iterator[Prediction]:
        half, ready = CONTEXT // 2, torch.empty(len(tokens), 0, model.config.vocab_size)
        for start in range(0, tokens.shape[1], half):
            window, new = tokens[:, max(start - half, 0) : start + half], min(half, tokens.shape[1] - start)
            *whole, ready = torch.cat([ready, model(window, logits_to_keep=new).logits.softmax(-1)], 1).split(steps, 1)
            yield from map(Prediction, whole)
        yield Prediction(ready)

    return predict
