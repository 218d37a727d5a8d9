import json
import math
import random
import shutil
from itertools import pairwise

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from pic_compressor import PicCompressorConfig, PicCompressorModel
from pic_compressor.model.attention import reference as attention
from pic_compressor.model.configuration_pic import CHECKPOINT_VERSION
from pic_compressor.model.inputs.segments import BLOCK_CUTS, segment_edges, text_edges

from . import reference, tiny

CLOSE = dict(atol=2e-4, rtol=2e-4)
AWKWARD = ["Hello", "长江是中国最长的河流。它流经十一个省份！" * 6, "🙂👩‍👩‍👧 ok 🎉" * 5, "x" * 3000, "  a\n\n\n b \t"]


@pytest.mark.parametrize(
    "architecture, settings",
    [
        *((architecture, {}) for architecture in ("qwen2", "llama", "qwen3")),
        ("qwen2", {"mask": "global", "blocks": "equal", "compressor_layers": 2}),
        ("qwen3", {"form": "corrected"}),
        ("llama", {"carrier": "embeddings", "form": "corrected"}),
        ("qwen2", {"carrier": "embeddings", "compressor_layers": 2}),
        ("llama", {"carrier": "embeddings", "salience": "learned"}),
        ("qwen3", {"carrier": "embeddings", "form": "plain"}),
        ("llama", {"carrier": "embeddings", "form": "plain", "mask": "global"}),
    ],
)
def test_fast_path_equals_the_dense_mask_in_outputs_and_gradients(bases, architecture, settings, monkeypatch):
    monkeypatch.setattr(attention, "STEP_TOKENS", 7)
    model = tiny.make_model(bases[architecture], **settings)
    tokens = model.layout.tokenize(tiny.text(45))
    (memory,), segments = model.compressor.write([tokens], [17]), model.compressor.segments(tokens, 17)
    pieces = [reference.segment_slots(model, segment) for segment in segments]
    if memory.routes:
        pieces, owners, places = zip(*pieces, strict=True)
        assert memory.routes.owners.permute(2, 0, 1).flatten().tolist() == sum(owners, [])
        assert memory.routes.places.permute(2, 0, 1).flatten().tolist() == pytest.approx(sum(places, []), abs=1e-5)
    fast, slow = memory.slots, torch.cat(pieces, dim=-2)
    assert len({len(segment.ids) for segment in segments}) > 1
    assert_close(fast, slow, **CLOSE)

    weights, probe = tiny.hard_weights(model), torch.randn_like(fast)
    for ours, theirs in zip(*(torch.autograd.grad((x * probe).sum(), weights) for x in (fast, slow)), strict=True):
        assert theirs.abs().max() > 0
        assert_close(ours, theirs, atol=1e-3 * float(theirs.abs().max()), rtol=1e-3)


@pytest.mark.parametrize(
    "rotary",
    [
        {"rope_type": "default"},
        {"rope_type": "linear", "factor": 2.0},
        {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128},
    ],
)
def test_an_untrained_memory_at_ratio_one_is_the_text(tmp_path, rotary):
    base = tiny.save_base(tmp_path, rope_parameters={"rope_theta": 1e4, **rotary})
    model, text = tiny.make_model(base, trained=False, segment_size=256), tiny.text(30)
    prompt = model.layout.ids(" and then")
    options = dict(max_new_tokens=1, return_dict_in_generate=True, output_logits=True)
    ours = model.generate(torch.tensor([prompt]), memory=model.compress(text, ratio=1), **options).logits[0]
    plain = model.decoder(torch.tensor([model.layout.sink + model.layout.ids(text) + prompt])).logits[:, -1]
    assert_close(ours, plain, **CLOSE)


def test_the_path_that_accelerators_take_gives_the_same_memory(model, monkeypatch):
    monkeypatch.setattr(attention, "STEP_TOKENS", 7)  # so that a CPU reads these short segments in several steps
    expected = model.compress(tiny.text(90)).slots
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    assert_close(model.compress(tiny.text(90)).slots, expected, **CLOSE)


def test_a_memory_does_not_depend_on_its_batch(model):
    texts = [tiny.text(words, words) for words in (1, 7, 900, 40, 3)]
    for text, together in zip(texts, model.compress(texts), strict=True):
        alone = model.compress(text)
        assert alone.spans == together.spans
        assert_close(together.slots, alone.slots, **CLOSE)
        assert together.slots.untyped_storage().nbytes() == together.slots.nbytes  # it keeps no neighbour alive
    assert model.compress([]) == []


@pytest.mark.parametrize("text", AWKWARD)
def test_awkward_text_compresses(model, text):
    memory = model.compress(text)
    assert len(memory) == math.ceil(len(model.layout.ids(text)) / 4)
    assert "".join(text[start:end] for start, end in memory.spans) == text
    assert memory.slots.isfinite().all()


@pytest.mark.parametrize("seed", range(12))
def test_slots_follow_the_ratio_in_every_segment(model, seed):
    rng = random.Random(seed)
    text, ratio = tiny.text(rng.randint(1, 300), seed), rng.choice([1, 1.3, 2.5, 4, 16, 64, 200])
    memory = model.compress(text, ratio=ratio)
    assert len(memory) == len(memory.spans) == len(memory.salience) == math.ceil(memory.num_tokens / ratio)
    assert "".join(text[start:end] for start, end in memory.spans) == text
    segments = model.compressor.segments(model.layout.tokenize(text), len(memory))
    assert all(abs(len(s.edges) - 1 - len(s.ids) * len(memory) / memory.num_tokens) < 1 for s in segments)
    assert len(model.compress(text, slots=5)) == min(5, memory.num_tokens)


@pytest.mark.parametrize("name", BLOCK_CUTS)
def test_blocks_cover_the_segment_and_none_is_empty(name):
    rng = np.random.default_rng(0)
    for _ in range(300):
        tokens = int(rng.integers(1, 40))
        slots, salience = int(rng.integers(1, tokens + 1)), rng.choice([0, 0.1, 3, 15], tokens).astype(np.float32)
        edges = BLOCK_CUTS[name](salience, slots)
        assert (len(edges), edges[0], edges[-1]) == (slots + 1, 0, tokens)
        assert np.diff(edges).min() >= 1


@pytest.mark.parametrize("unit", ["the river was north. ", "河在北边。", "the mill. the river\n\n"])
def test_segments_end_where_sentences_and_paragraphs_do(model, unit):
    tokens = model.layout.tokenize(unit * 30)
    edges = segment_edges(tokens, 48)
    assert all(0 < end - start <= 48 for start, end in pairwise(edges))
    assert all(tokens.text[: tokens.starts[edge]].strip().endswith(unit.strip()) for edge in edges[1:-1])


def test_a_checkpoint_that_names_a_spread_opens(checkpoint, tmp_path):
    shutil.copytree(checkpoint, tmp_path, dirs_exist_ok=True)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps({**config, "spread": "dense"}))
    named, plain = (PicCompressorModel.from_pretrained(path).compress(tiny.text(60)) for path in (tmp_path, checkpoint))
    assert torch.equal(named.slots, plain.slots)


@pytest.mark.parametrize("text", [*AWKWARD, "\n" * 200 + "a" + " \n" * 200 + "b" + "\t" * 200], ids=range(6))
def test_pieces_cover_the_text_and_none_is_blank(model, text):
    pieces = [text[a:b] for (_, a), (_, b) in pairwise(text_edges(model.layout.tokenize(text), 24))]
    assert "".join(pieces) == text and all(piece.strip() for piece in pieces)


def test_work_is_linear_and_no_tensor_grows_with_the_text(model):
    class Watch(TorchDispatchMode):
        sizes = []

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and not function.is_view:
                self.sizes.append(result.numel())
            return result

    def sizes(words):
        Watch.sizes = []
        with Watch():
            result = {tensor.numel() for tensor in model.compress(tiny.text(words)).tensors().values()}
        return [size for size in Watch.sizes if size not in result]

    model.compress("warm")
    short, long = sizes(1500), sizes(15_000)
    assert max(long) <= 1.2 * max(short)
    assert sum(long) <= 11 * sum(short)


@pytest.mark.parametrize(
    "text, options, message",
    [
        ("", {}, "empty"),
        (" \n", {}, "empty"),
        (["fine", ""], {}, "empty"),
        ("text", {"ratio": 0.5}, "at least 1"),
        ("text", {"ratio": 0}, "at least 1"),
        ("text", {"ratio": math.nan}, "at least 1"),
        ("text", {"slots": 0}, "at least 1"),
        ("text", {"slots": 2.5}, "whole number"),
        ("text", {"slots": 2, "ratio": 2}, "not both"),
        ("\ud800", {}, "surrogate"),
    ],
    ids=range(10),
)
def test_bad_input_is_named(model, text, options, message):
    with pytest.raises(ValueError, match=message):
        model.compress(text, **options)


def test_text_past_the_limit_is_refused(model):
    with pytest.raises(ValueError, match="limit is 5,000,000"):
        model.compress("a" * 5_000_001)


@pytest.mark.parametrize("vocabulary", [320, 290])
@pytest.mark.parametrize("form", ["corrected", "plain"])
def test_embeddings_serve_a_larger_decoder(base, tmp_path, vocabulary, form):
    larger = tiny.save_base(tmp_path / "larger", "llama", tiny.make_tokenizer(vocabulary), hidden_size=64)
    model = tiny.make_model(base, carrier="embeddings", decoder_model=larger, form=form)
    memory = model.compress(tiny.text(40))
    assert memory.embeddings.shape == (len(memory), 64)
    model.save_pretrained(tmp_path / "checkpoint")
    again = PicCompressorModel.from_pretrained(tmp_path / "checkpoint")
    assert torch.equal(again.compress(tiny.text(40)).slots, memory.slots)
    assert again.ask("Who?", memory, 5) == model.ask("Who?", memory, 5) != model.ask("Who?", None, 5)


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"carrier": "tape"}, "kv, embeddings"),
        ({"decoder_model": "other/model"}, "need carrier='embeddings'"),
        ({"carrier": "embeddings", "form": "selected"}, "needs carrier='kv'"),
        ({"form": "states"}, "needs carrier='embeddings'"),
        ({"ratio": 0.5}, "ratio must be at least 1"),
        ({"format_version": CHECKPOINT_VERSION + 1}, "Upgrade"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(ValueError, match=message):
        PicCompressorConfig(**settings)
