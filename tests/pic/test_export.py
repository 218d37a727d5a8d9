"""`export_inputs`: the plain decoder reads from a stock cache what the PIC model reads from the memories."""

import pytest
import torch
from transformers import DynamicCache

from pic_compressor import Memory

from . import families, tiny

GREEDY = dict(max_new_tokens=3, min_new_tokens=3, do_sample=False, output_logits=True, return_dict_in_generate=True)


def user(*content):
    return {"role": "user", "content": list(content)}


def logits(output):
    return torch.stack(output.logits, dim=1)


def assert_read_alike(model, messages):
    inputs = model.export_inputs(messages)
    assert type(inputs["cache"]) is DynamicCache and set(inputs) == {"input_ids", "attention_mask", "cache"}
    expected = model.generate(**model.prepare_inputs(messages), **GREEDY)
    torch.testing.assert_close(logits(model.decoder.generate(**inputs, **GREEDY)), logits(expected), atol=2e-3, rtol=0)


def chats_of(model):
    first, second = model.compress([tiny.text(60, 1), tiny.text(25, 2)], even=True)
    reply = {"role": "assistant", "content": "the mill"}
    return [
        [user(first, "Who?")],
        [user("the river ", second, " and ", first + second, first, "Who?"), reply, user(second, "Why?")],
        [user("north")],
    ]


def test_the_plain_decoder_reads_memories_amid_turns_alone_and_in_a_batch(model):
    chats = chats_of(model)
    for messages in [*chats, chats]:
        assert_read_alike(model, messages)


@pytest.mark.parametrize("bits", [8, 4])
def test_a_saved_quantised_or_shrunk_memory_is_exported(model, bits, tmp_path):
    memory = model.compress(tiny.text(80), even=True)
    memory.quantize(bits).save(tmp_path / "memory")
    loaded = Memory.load(tmp_path / "memory")
    exported, widened = (model.export_inputs([user(x, "Who?")])["cache"] for x in (loaded, loaded.dequantize()))
    assert exported.layers[-1].keys.equal(widened.layers[-1].keys)
    assert_read_alike(model, [user(loaded.dequantize(), model.compress(memory, ratio=16, even=True), "Who?")])


def test_a_ragged_memory_another_decoders_and_one_past_the_window_are_refused(base, bases):
    model = tiny.make_model(base)
    with pytest.raises(ValueError, match="even=True"):
        model.export_inputs([user(model.compress(tiny.text(60)), "Who?")])
    memory = model.compress(tiny.text(200), even=True)
    with pytest.raises(ValueError, match="was made for the decoder"):
        tiny.make_model(bases["llama"]).export_inputs([user(memory, "Who?")])
    with pytest.raises(ValueError, match="window holds 512"):
        model.export_inputs([user(*[memory] * 12, "Who?")])


@pytest.mark.parametrize("family", ["glm4", "phi3", "mistral", "qwen3_5_text", "granitemoehybrid", "lfm2", "qwen3_vl"])
def test_other_rotations_and_recurrent_layers_are_exported(family):
    model = families.make(family)
    chats = chats_of(model)
    assert_read_alike(model, chats[1])
    assert_read_alike(model, chats)


@pytest.mark.parametrize(
    "family, reason",
    [("gemma3_text", "window"), ("gpt2", "absolute"), ("deepseek_v3", "another form"), ("qwen4_text", "an index")],
)
def test_a_decoder_whose_cache_cannot_hold_a_memory_is_refused(family, reason):
    model = families.make(family)
    with pytest.raises(ValueError, match=f"cannot be put in a stock cache.*{reason}"):
        model.export_inputs([user(model.compress(tiny.text(30), even=True), "Who?")])
