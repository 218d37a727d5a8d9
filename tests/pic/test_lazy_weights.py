"""A decoder that the CPU kernels run stays in its files, and is a float32 model to anyone who uses it."""

import copy
import io
import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from pic_compressor import PicCompressorModel
from pic_compressor.model.decoder.lazy_weights import LazyWeight

from . import tiny
from .test_kernels import CLOSE, SIZES

IDS = torch.arange(5, 20)[None]


def save(folder, dtype=torch.bfloat16, max_shard_size="1GB", **settings):
    tiny.make_decoder("llama", **SIZES, **settings).to(dtype).save_pretrained(folder, max_shard_size=max_shard_size)
    tiny.make_tokenizer().save_pretrained(folder)
    return str(folder)


def stock(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def stays_in_files(model):
    return all(type(weight) is LazyWeight for weight in model.decoder.parameters() if weight.dim() == 2)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save(tmp_path_factory.mktemp("lazy"), tie_word_embeddings=True)


@pytest.fixture
def model(folder):
    return tiny.make_model(folder)


@torch.no_grad()
def test_inference_saving_and_copying_load_no_weights(model, folder, tmp_path):
    memory = model.to("cpu").float().compress(tiny.text(80))
    model.ask("Who?", memory)
    model.save_pretrained(tmp_path)
    twin = copy.deepcopy(model)
    assert_close([model(IDS).logits, twin(IDS).logits], [stock(folder)(IDS).logits] * 2, **CLOSE)
    assert stays_in_files(model) and stays_in_files(twin) and model.dtype == torch.float32
    with pytest.raises(IndexError, match="328 embeddings"):
        model(IDS + 320)


@pytest.mark.parametrize(
    ("dtype", "weight_bits"), [(torch.bfloat16, None), (torch.bfloat16, 8), (torch.float16, 8), (torch.float32, 16)]
)
def test_sharded_files_give_the_float32_decoders_fingerprint_and_weights(tmp_path, dtype, weight_bits):
    folder = save(tmp_path, dtype, "200KB")
    config, expected = tiny.make_model(folder).config, stock(folder)
    model = PicCompressorModel(config, weight_bits=weight_bits)
    assert model.fingerprint == PicCompressorModel(config, expected).fingerprint and stays_in_files(model)
    assert_close(model.decoder.state_dict(), expected.state_dict(), atol=0, rtol=0)


def test_gradients_are_those_through_a_loaded_decoder(model, folder):
    plain = PicCompressorModel(model.config, stock(folder))
    plain.load_state_dict(model.state_dict())
    with torch.inference_mode():
        model.decoder.model.layers[1].mlp.up_proj.weight.sum()  # which must not make it an inference tensor
    for each in (model, plain):
        (memory,) = each.compressor.write([each.layout.tokenize(tiny.text(30))], [8])
        each(IDS, memory=memory, labels=IDS).loss.backward()
    assert_close(*([weight.grad for weight in tiny.hard_weights(each)] for each in (model, plain)), **CLOSE)


@torch.no_grad()
def test_the_decoder_can_be_called_edited_adapted_and_pickled(model, folder):
    memory, expected, file = model.compress("a mill"), stock(folder), io.BytesIO()
    torch.save(copy.deepcopy(model.decoder), file)
    assert torch.load(io.BytesIO(file.getvalue()), weights_only=False)(IDS).logits.equal(expected(IDS).logits)
    for decoder in (model.decoder, expected):
        decoder.model.layers[0].mlp.down_proj.weight.data[5] *= 4
    assert_close(model(IDS).logits, expected(IDS).logits, **CLOSE)
    model.decoder.model.layers[0].mlp.down_proj.weight.data[5] /= 4
    assert model.decoder(IDS).logits.equal(stock(folder)(IDS).logits)
    model.ask("Who?", memory)  # loaded weights are the same weights
    adapted = get_peft_model(model.decoder, LoraConfig(target_modules=["v_proj"], init_lora_weights=False))
    assert_close(model(IDS).logits, adapted(IDS).logits, **CLOSE)
    assert model.decoder.lm_head.weight is model.decoder.model.embed_tokens.weight


@torch.no_grad()
def test_files_may_be_deleted_but_not_overwritten_with_other_weights(folder, tmp_path):
    deleted, overwritten = (tiny.make_model(str(shutil.copytree(folder, tmp_path / name))) for name in "ab")
    shutil.rmtree(tmp_path / "a")
    assert_close(deleted(IDS).logits, stock(folder)(IDS).logits, **CLOSE)
    shutil.copyfile(f"{folder}/model.safetensors", file := tmp_path / "b" / "model.safetensors")
    assert overwritten(IDS).logits.equal(deleted(IDS).logits)
    other = save(tmp_path / "c", seed=1, tie_word_embeddings=True)
    shutil.copyfile(f"{other}/model.safetensors", file)
    with pytest.raises(OSError, match="has been written to"):
        overwritten(IDS)
