import copy
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoModel, AutoModelForCausalLM, pipeline

from pic_compressor import PicCompressorConfig, PicCompressorModel
from pic_compressor.model.configuration_pic import CHECKPOINT_VERSION

from . import tiny

TEXT = tiny.text(40)


def test_a_checkpoint_holds_only_what_was_trained_and_comes_back_whole(model, tmp_path):
    model.save_pretrained(tmp_path)
    again = AutoModel.from_pretrained(tmp_path)
    assert type(again) is PicCompressorModel
    assert torch.equal(again.compress(TEXT).slots, model.compress(TEXT).slots)
    assert again.ask("Who?", TEXT, 5) == model.ask("Who?", TEXT, 5)
    trained = {name for name, parameter in again.named_parameters() if parameter.requires_grad}
    assert set(load_file(tmp_path / "model.safetensors")) == trained | {"prompt", "compressor.rarity"}
    assert not any(parameter.requires_grad for parameter in again.decoder.parameters())


def test_a_users_own_tokenizer_is_saved_with_the_checkpoint(base, tmp_path):
    model = PicCompressorModel(PicCompressorConfig(base_model=base), tokenizer=tiny.make_tokenizer(290))
    model.save_pretrained(tmp_path)
    assert AutoModel.from_pretrained(tmp_path).fingerprint == model.fingerprint != tiny.make_model(base).fingerprint


def test_a_users_decoder_is_reused_once_and_left_bit_for_bit(base, checkpoint):
    decoder, ids = AutoModelForCausalLM.from_pretrained(base), torch.arange(5, 40)[None]
    with torch.no_grad():
        before = decoder(ids).logits
    model = AutoModel.from_pretrained(checkpoint, decoder=decoder)
    model.ask("Who?", model.compress(TEXT), 2)
    assert model.decoder is decoder
    assert torch.equal(decoder(ids).logits, before)
    shared = {parameter.data_ptr() for parameter in decoder.parameters()}
    assert model.compressor.model.layers[0].mlp.up_proj.weight.data_ptr() in shared


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sixteen_bits_keep_rotary_frequencies_and_come_close(tmp_path, dtype):
    tiny.make_model(tiny.save_base(tmp_path / "base", "llama")).save_pretrained(tmp_path / "pic")
    exact = AutoModel.from_pretrained(tmp_path / "pic")
    loaded, cast = (
        AutoModel.from_pretrained(tmp_path / "pic", dtype=dtype, device_map="cpu"),
        copy.deepcopy(exact).to(dtype),
    )
    assert {p.dtype for p in loaded.parameters() if p.requires_grad} == {torch.float32}
    for model in (loaded, cast):
        assert (model.dtype, exact.dtype) == (dtype, torch.float32)
        for frequencies in (
            model.decoder.model.rotary_emb.inv_freq,
            model.reader.architecture.cached[0].rotary.frequencies,
        ):
            assert torch.equal(frequencies, exact.decoder.model.rotary_emb.inv_freq)
        memory, expected = (
            model.compress("the copper mill was north", slots=1),
            exact.compress("the copper mill was north", slots=1),
        )
        assert memory.slots.dtype == dtype
        assert_close(memory.slots.float(), expected.slots, atol=0.3, rtol=0.1)
        assert model.generate(torch.tensor([[9]]), memory=memory, max_new_tokens=2, min_new_tokens=2).shape == (1, 3)


def test_the_cpu_default_is_float32_whatever_the_base_stores(tmp_path):
    tiny.save_base(tmp_path)
    tiny.make_decoder().bfloat16().save_pretrained(tmp_path)
    assert tiny.make_model(str(tmp_path)).dtype == torch.float32


def test_offloading_a_wrong_decoder_and_damaged_weights_are_refused(base, checkpoint, tmp_path):
    tokenizer = tiny.make_tokenizer()
    with pytest.raises(ValueError, match="offloaded"):
        AutoModel.from_pretrained(checkpoint, device_map={"model": "cpu", "lm_head": "disk"})
    with pytest.raises(ValueError, match="was not trained for"):
        AutoModel.from_pretrained(checkpoint, decoder=tiny.make_decoder(hidden_size=64), tokenizer=tokenizer)
    with pytest.raises(ValueError, match="qwen2 model, not a PIC checkpoint"):
        PicCompressorModel.from_pretrained(base)
    shutil.copytree(checkpoint, tmp_path / "copy")
    Path(tmp_path, "copy", "model.safetensors").write_bytes(b"torn")
    with pytest.raises(ValueError, match="damaged"):
        AutoModel.from_pretrained(tmp_path / "copy")


def test_an_older_checkpoint_is_saved_as_the_present_format(base, tmp_path):
    tiny.make_model(base, format_version=2, context_slots=8).save_pretrained(tmp_path)
    assert AutoModel.from_pretrained(tmp_path).config.format_version == CHECKPOINT_VERSION


def test_the_pipeline_compresses_a_text_once_for_a_run_of_questions(model, monkeypatch):
    texts, compress = [], model.compress
    monkeypatch.setattr(model, "compress", lambda text, *sizes: texts.append(text) or compress(text, *sizes))
    answer = pipeline("pic-question-answering", model=model, max_new_tokens=2)
    answer(question=["Who?", "When?", "Why?"], context=[TEXT, TEXT, "a mill"])
    answer(question="Who?", context="a mill")
    assert texts == [TEXT, "a mill", "a mill"]


def test_the_pipeline_compresses_then_answers(checkpoint):
    answer, model = pipeline("pic-question-answering", model=checkpoint), AutoModel.from_pretrained(checkpoint)
    memory = model.compress(TEXT, ratio=2)
    expected = {"answer": model.ask("Who?", memory, 4), "tokens": memory.num_tokens, "slots": len(memory)}
    assert answer(question="Who?", context=TEXT, ratio=2, max_new_tokens=4) == expected
    assert answer([{"question": "Who?", "context": memory}] * 2, max_new_tokens=4, batch_size=2) == [expected] * 2
    with pytest.raises(ValueError, match="raito"):
        answer(question="Who?", context=TEXT, raito=2)
    with pytest.raises(ValueError, match="a question and a context"):
        answer(question="Who?")
