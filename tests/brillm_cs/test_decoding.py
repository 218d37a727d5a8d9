"""The kernels' generation loop against the stock one, which `return_dict_in_generate` selects."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import LogitsProcessor

from .conftest import VOCAB, random_tokens, tiny_model

PROMPTS = random_tokens(3, 5, seed=4)
MASK = torch.tensor([[0, 0, 1, 1, 1], [1] * 5, [0, 1, 1, 1, 1]])


class Recorder(LogitsProcessor):
    def __init__(self):
        self.scores, self.tokens, self.ended = [], [], False

    def __call__(self, ids, scores):
        self.scores.append(scores.clone())
        return scores

    def put(self, tokens):
        self.tokens.append(tokens.tolist())

    def end(self):
        self.ended = True


def both(model, **options):
    results = []
    for stock in (False, True):
        seen = Recorder()
        extras = dict(logits_processor=[seen], streamer=seen, return_dict_in_generate=stock)
        output = model.generate(input_ids=PROMPTS, attention_mask=MASK, max_new_tokens=20, **extras, **options)
        results.append((output.sequences if stock else output, seen))
    (ours, our_record), (theirs, their_record) = results
    assert torch.equal(ours, theirs) and our_record.tokens == their_record.tokens and our_record.ended
    return our_record.scores, their_record.scores


@pytest.mark.parametrize(
    "settings",
    [
        *({"memory": memory} for memory in ("hybrid", "sketch", "learned", "mean")),
        {"signal_size": 12, "edge_rank": 3, "complete_order": 4},
        {"prior_order": 2, "topics": False},
        {"heavy_hitters": False},
        {"count_sketch_bytes": 512},
        {"memory": "mean", "position_encoding": True, "signal_limit": 0.5},
        {"heavy_hitters": False, "bigram_prior": False, "node_terms": False},
        {"memory": "sketch", "readout": False, "memory_size": 8},
    ],
    ids=str,
)
def test_every_step_has_the_stock_loops_scores(settings):
    torch.testing.assert_close(
        *both(tiny_model(**settings), no_repeat_ngram_size=2, repetition_penalty=1.3), atol=2e-4, rtol=2e-4
    )


def test_adapters_count_and_the_kernels_never_call_forward(monkeypatch):
    config = LoraConfig(
        target_modules=["shared", "readout", "gate_in", "from_signal"],
        target_parameters=["edges.weight"],
        init_lora_weights=False,
    )
    model, calls = get_peft_model(tiny_model(), config).eval(), []
    model.network.register_forward_hook(lambda *_: calls.append(1))
    torch.testing.assert_close(*both(model, no_repeat_ngram_size=2), atol=2e-4, rtol=2e-4)
    assert len(calls) == 20


@pytest.mark.parametrize("least", [{}, {"min_new_tokens": 4}, {"min_length": 8}])
def test_rows_end_and_are_padded_as_in_the_stock_loop(least):
    both(tiny_model(), eos_token_id=[1, 2, 5], repetition_penalty=3.0, **least)


def test_samples_follow_the_stock_distribution_and_the_seed():
    model, options = tiny_model(), dict(do_sample=True, top_k=6, temperature=1.5, max_new_tokens=1)
    expected = model.generate(PROMPTS[1:2], return_dict_in_generate=True, output_scores=True, **options).scores[0][0]

    def sample():
        torch.manual_seed(0)
        return model.generate(PROMPTS[1:2], num_return_sequences=4000, **options)[:, -1]

    shares = torch.bincount(sample(), minlength=VOCAB) / 4000
    assert torch.equal(shares > 0, expected.isfinite()) and (shares - expected.softmax(0)).abs().max() < 0.025
    assert torch.equal(sample(), sample())
