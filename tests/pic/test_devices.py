"""Decoders on simulated devices: spread over several, they compute what they do on one, and the host seldom waits."""

import hashlib
import json
from collections import Counter

import pytest
import torch
from accelerate import dispatch_model
from torch.testing import assert_close
from transformers import TrainingArguments

from pic_compressor import PicCompressorConfig, PicCompressorModel, training
from pic_compressor.model.attention import placement
from pic_compressor.model.decoder import fingerprint
from pic_compressor.model.writers.oracle import Oracle

from . import simulated, tiny
from .families import FAMILIES

TEXTS = [tiny.text(40), tiny.text(25, 1)]
SPREAD = {
    "model.embed_tokens": "cpu:1",
    "model.rotary_emb": "cpu:2",
    "model.layers.0": "cpu:1",
    "model.layers.1": "cpu:2",
    "model.layers.2": "cpu:3",
    "model.norm": "cpu:3",
    "lm_head": "cpu:2",
}
KINDS = {
    "selected": ("qwen3", {"context_slots": 12}),
    "sliding": ("gemma2", {}),
    "pooled": ("llama", {"form": "corrected"}),
    "embeddings": ("llama", {"carrier": "embeddings"}),
}


class OnFirstDevice(TrainingArguments):
    @property
    def device(self):
        return torch.device(super().device.type, 1)


@pytest.fixture
def rules():
    with simulated.devices() as rules:
        yield rules


def make(family, device_map=None, **settings):
    decoder = tiny.make_decoder(family, tie_word_embeddings=False, **FAMILIES[family][1])
    config = PicCompressorConfig(segment_size=24, lora_rank=4, **settings)
    model = PicCompressorModel(
        config, dispatch_model(decoder, device_map) if device_map else decoder, tiny.make_tokenizer()
    )
    torch.manual_seed(1)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.copy_(0.1 * torch.randn(parameter.shape))
    return model


def test_the_simulation_refuses_mixed_devices(rules):
    first, second = (torch.ones(2, device=f"cpu:{number}") for number in (1, 2))
    for other in (second, torch.ones(2)):
        with pytest.raises(RuntimeError, match="mixes devices"):
            first + other
    assert (first + second.to(first.device)).tolist() == [2, 2]


@pytest.mark.parametrize("kind", KINDS)
def test_a_spread_decoder_compresses_and_answers_as_on_one_device(kind, rules, monkeypatch):
    monkeypatch.setattr(placement, "POOL_SLOTS", 1)  # a context at a time

    @torch.no_grad()
    def use(model):
        first, second = memories = model.compress(TEXTS)
        chats = [[{"role": "user", "content": content}] for content in (["a mill", first, "?"], "a river", [second])]
        inputs, ids = model.prepare_inputs(chats), model.reader.tensor([9, 10])[None].expand(2, -1)
        coded = [memory.quantize(4) for memory in memories]
        numbers = [first.slots, model(**inputs).logits, model(ids, memory=coded).logits]
        beams = model.generate(**inputs, num_beams=2, max_new_tokens=2).tolist()
        answers = model.ask_many([["Who?", "Where was it?"], ["When?"]], memories, 2)
        return [x.cpu() for x in numbers], (model.fingerprint, beams, answers)

    family, settings = KINDS[kind]
    spread = make(family, SPREAD, **settings)
    (numbers, words), (expected, expected_words) = use(spread), use(make(family, **settings))
    assert_close(numbers, expected, atol=1e-4, rtol=1e-4)
    assert words == expected_words
    cache = spread(spread.reader.tensor([9])[None], memory=spread.compress(TEXTS[1])).cache
    for layers in (cache.layers, *(shared.layers for shared in cache.shared)):
        assert [str(layer.keys.device) for layer in layers] == ["cpu:1", "cpu:2", "cpu:3"]


@pytest.mark.parametrize("kind", ["selected", "embeddings"])
def test_a_spread_decoder_trains_as_on_one_device(kind, rules, tmp_path):
    def gradients(model):
        examples = training.qa_examples(model, tiny.passages(2), training.Mix())
        trainer = training.PicTrainer(model, TrainingArguments(tmp_path, use_cpu=True), train_dataset=examples)
        model.activation_checkpointing_enable()
        model.train()(**trainer.data_collator([examples[0], examples[1]])).loss.backward()
        return {name: own.grad.cpu() for name, own in model.named_parameters() if own.grad is not None}

    family, settings = KINDS[kind]
    spread = make(family, SPREAD, **settings)
    found = gradients(spread)
    assert_close(found, gradients(make(family, **settings)), atol=1e-4, rtol=1e-3)
    assert any("layers.1" in name and own.any() for name, own in found.items())
    assert {str(own.device) for own in spread.parameters()} == {"cpu:1", "cpu:2", "cpu:3"}  # the trainer moved nothing


def test_a_checkpoint_loads_over_a_spread_decoder_takes_a_step_and_is_saved(rules, tmp_path):
    make("llama").save_pretrained(tmp_path / "before")
    model = PicCompressorModel.from_pretrained(tmp_path / "before", decoder=make("llama", SPREAD).decoder)
    factor = model.compressor.model.layers[2].self_attn.q_proj.base_layer.factors[0].weight
    before, examples = factor.detach().cpu(), training.qa_examples(model, tiny.passages(2), training.Mix())
    args = OnFirstDevice(tmp_path / "run", use_cpu=True, max_steps=1, save_strategy="no", optim="adamw_torch")
    training.PicTrainer(model, args, train_dataset=examples).train()
    model.save_pretrained(tmp_path / "after")
    again = PicCompressorModel.from_pretrained(tmp_path / "after", decoder=make("llama").decoder)
    assert str(factor.device) == "cpu:3" and not factor.cpu().equal(before)
    assert_close(again.state_dict(), {name: own.cpu() for name, own in model.state_dict().items()})


def test_the_oracle_and_focus_on_a_spread_decoder_find_what_they_do_on_one_device(rules):
    def use(model):
        spans = model.focus("Where was the mill?", model.compress(tiny.text(220))).spans
        return [x.cpu() for x in Oracle(model.reader)(model.layout.ids(TEXTS[1]))], spans

    models = [make("llama", own, focus_heads=[[1, 0], [2, 3]]) for own in (SPREAD, None)]
    for model in models:
        model.config.segment_size = 256
    (numbers, spans), (expected, expected_spans) = map(use, models)
    assert_close(numbers, expected, atol=1e-4, rtol=1e-4)
    assert spans == expected_spans


def test_a_split_layer_and_layers_left_on_the_host_are_refused(rules):
    decoder, tokenizer = tiny.make_decoder().to("cpu:1"), tiny.make_tokenizer()
    decoder.model.layers[1].mlp.to("cpu:2")
    with pytest.raises(ValueError, match="layer 1 is split between devices"):
        PicCompressorModel(PicCompressorConfig(), decoder, tokenizer)
    decoder.model.layers[1].to("cpu")
    with pytest.raises(ValueError, match="offloaded to the CPU"):
        PicCompressorModel(PicCompressorConfig(), decoder, tokenizer)


def test_the_fingerprint_waits_once_and_hashes_each_rows_sum_in_order(rules, monkeypatch):
    monkeypatch.setattr(fingerprint, "CHUNK_ELEMENTS", 1000)
    decoder = tiny.make_decoder()
    settings = [[getattr(decoder.config, name, None) for name in fingerprint.SETTINGS], [], "words"]
    digests = [hashlib.sha256(json.dumps(settings, sort_keys=True).encode()) for _ in range(2)]
    for parameter in decoder.parameters():
        rows = parameter.detach().reshape(len(parameter), -1)
        for digest, rounded in zip(digests, (rows, rows.half()), strict=True):
            digest.update(fingerprint._row_sums(rounded).numpy().tobytes())
    assert fingerprint.fingerprint(decoder.to("cpu:1"), "words") == "-".join(d.hexdigest()[:24] for d in digests)
    assert rules.waits == ["fingerprint"]


@pytest.mark.parametrize("kind", KINDS)
def test_where_compression_makes_the_host_wait(kind, rules):
    family, settings = KINDS[kind]
    model, batches = make(family, {"": "cpu:1"}, **settings), []
    model.compress("a mill")
    model.compressor.register_forward_pre_hook(lambda _, given: batches.append(given[0]))
    rules.waits.clear()
    model.compress(TEXTS)
    expected = Counter(_read=1, counted_segments=len(TEXTS))  # before any work is queued
    if model.config.form == "selected":  # how many cells each layer keeps is known only on the device
        expected.update(cells=len(batches), _map=sum(any(x.memory for x in batch.preceding) for batch in batches))
    assert Counter(rules.waits) == expected
