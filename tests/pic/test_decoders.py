"""What is particular to some decoders: sliding and recurrent layers, positions, quantised weights and templates."""

import time

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from pic_compressor import Memory, PicCompressorConfig, PicCompressorModel
from pic_compressor.model.decoder import quirks
from pic_compressor.model.decoder.mirror import UnsupportedDecoder
from pic_compressor.model.inputs.layout import Layout

from . import families, tiny
from .families import make, plain_logits
from .tiny import tokenizer_with

CLOSE = dict(atol=3e-4, rtol=3e-4)


def test_sliding_layers_read_their_window_of_a_memory_as_they_read_the_text(tmp_path):
    """With the full layer's output cut off, compression can lose nothing, and only positions could differ."""
    model, after = make("gemma3_text", segment_size=16, context_slots=200), " the river was north"
    model.decoder.model.layers[1].self_attn.o_proj.weight.data.zero_()
    text, ids = tiny.text(50), torch.tensor([model.layout.ids(after)])
    memory = model.compress(text, ratio=8)
    assert memory.slots.shape[0] == 1 and memory.recent.shape[::3] == (2, 12)
    memory.save(tmp_path / "a.memory")
    for own in (
        memory,
        Memory.load(tmp_path / "a.memory"),
        model.compress(memory, slots=2),
        model.compress("a b c") + memory,
    ):
        assert_close(model(ids, memory=own).logits[0], plain_logits(model, text, after), **CLOSE)
    questions = ["Who?", "Where was it?"]
    assert model.ask_many([questions], [memory], 6) == [[model.ask(question, text, 6) for question in questions]]


@torch.no_grad()
def test_after_joined_memories_recurrent_layers_go_on_from_the_last():
    """With attention's output cut off, the recurrent layers alone carry a text."""
    model, after = make("qwen3_5_text", segment_size=16), " the river was north"
    model.decoder.model.layers[1].self_attn.o_proj.weight.data.zero_()
    text, ids = tiny.text(50), torch.tensor([model.layout.ids(after)])
    first, memory = model.compress(["a mill of copper", text], ratio=8)
    for read in (memory, first + memory, model.compress(memory, slots=2)):
        assert_close(model(ids, memory=read).logits[0], plain_logits(model, text, after), atol=2e-3, rtol=2e-3)
    amid = model.prepare_inputs([{"role": "user", "content": ["the", first, "and", memory, after]}])
    alone = model.prepare_inputs([{"role": "user", "content": [memory, after]}])
    assert_close(model(**amid).logits[0, -1], model(**alone).logits[0, -1], **CLOSE)


def test_a_hybrids_sizes_count_its_state_and_what_it_cannot_do_is_named():
    model = make("qwen3_5_text")
    memory = model.compress("a mill")
    state = sum(tensor.nbytes for tensor in memory.state.values())
    assert memory.nbytes > state > 10 * memory.slots.nbytes and state / 2 < memory.quantize(4).nbytes < state
    cache = model(torch.tensor([[9, 10]]), memory=memory).cache
    assert cache.nbytes > state
    with pytest.raises(ValueError, match="recurrent layers"):
        cache.crop(-1)
    with pytest.raises(ValueError, match="do not run this qwen3_5_text"):
        PicCompressorModel(PicCompressorConfig(), model.decoder, model.tokenizer, weight_bits=8)


def test_with_absolute_positions_a_memory_is_read_only_where_it_was_written(tmp_path):
    model = make("gpt2", segment_size=16)
    model.compress(tiny.text(30)).save(tmp_path / "a.memory")
    memory = model.load_memory(tmp_path / "a.memory")
    for use in (
        lambda: memory + memory,
        lambda: model.ask("Who?", [memory, memory]),
        lambda: model.ask("Who?", ["a", memory]),
    ):
        with pytest.raises(ValueError, match="absolute positions"):
            use()
    for use in (lambda: model.compress(tiny.text(600)), lambda: model.ask("Who?", memory, 512 - memory.num_tokens)):
        with pytest.raises(ValueError, match="window holds 512"):
            use()


@torch.no_grad()
def test_gpt_2_with_its_real_weights_recalls_a_name_from_half_of_its_cells():
    model = PicCompressorModel(PicCompressorConfig(base_model="openai-community/gpt2", lora_rank=1))
    text, after = "The ferry at Tessel was built in 1874 by Orla Quimby, who had come from the north.", " Orla"
    ids = torch.tensor([model.layout.ids(after)])
    assert_close(model(ids, memory=model.compress(text, 1)).logits[0], plain_logits(model, text, after), **CLOSE)
    replies = (model.generate(ids, memory=x, max_new_tokens=3) for x in (model.compress(text, 2, method="exact"), None))
    assert ["Quimby" in model.tokenizer.decode(reply[0]) for reply in replies] == [True, False]


def test_what_the_trial_cannot_match_is_refused_by_name(monkeypatch):
    def load(decoder):
        return PicCompressorModel(PicCompressorConfig(), decoder, tiny.make_tokenizer())

    with pytest.raises(UnsupportedDecoder, match="a mamba model: it has no attention"):
        load(families.make_decoder("mamba"))
    with pytest.raises(UnsupportedDecoder, match="a bloom model"):
        load(families.make_decoder("bloom"))
    monkeypatch.setattr(quirks.AttentionTemperature, "applies_to", staticmethod(lambda body: False))
    with pytest.raises(UnsupportedDecoder, match=r"logits differ from its own by \d"):
        load(families.make_decoder("llama4_text", floor_scale=2, attn_scale=2.0))


def test_dynamic_rotary_scaling_is_read_within_the_length_that_it_leaves_alone():
    decoder = tiny.make_decoder("llama", rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4})
    model, text = PicCompressorModel(PicCompressorConfig(), decoder, tiny.make_tokenizer()), tiny.text(20)
    ours = model(torch.tensor([model.layout.ids(" a mill")]), memory=model.compress(text, ratio=1)).logits[0]
    assert_close(ours, plain_logits(model, text, " a mill"), **CLOSE)
    assert model.window == 512


def test_a_gguf_file_that_transformers_cannot_read_is_named(tmp_path):
    (tmp_path / "tiny.gguf").write_bytes(b"torn")
    for name in (tmp_path, tmp_path / "tiny.gguf"):
        with pytest.raises(ValueError, match="GGUF"):
            PicCompressorModel.from_decoder(name)


def test_the_window_is_what_the_decoder_really_sees():
    yarn = dict(rope_type="yarn", rope_theta=1e4, factor=4.0, original_max_position_embeddings=512)
    stretched = PicCompressorModel(
        PicCompressorConfig(), tiny.make_decoder(rope_parameters=yarn), tiny.make_tokenizer()
    )
    assert [model.window for model in (stretched, make("mistral"), make("phi3"), make("gemma2"))] == [
        2048,
        500,
        400,
        512,
    ]


@pytest.mark.parametrize("bits", [{"load_in_4bit": True}, {"load_in_8bit": True}], ids=["4", "8"])
def test_bitsandbytes_weights_compress_and_are_read(tmp_path, bits):
    base = tiny.save_base(tmp_path, "llama", hidden_size=64, intermediate_size=128, head_dim=16, initializer_range=0.05)
    options = dict(quantization_config=BitsAndBytesConfig(**bits), device_map="cpu")
    model, text, after = PicCompressorModel(PicCompressorConfig(base_model=base), **options), tiny.text(20), " the mill"
    assert not model.decoder.model.layers[0].mlp.up_proj.weight.is_floating_point()
    with torch.no_grad():
        ours = model(torch.tensor([model.layout.ids(after)]), memory=model.compress(text, ratio=1)).logits[0]
        assert_close(ours, plain_logits(model, text, after), atol=0.03, rtol=0)
    assert model.fingerprint != tiny.make_model(base).fingerprint
    loaded = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32, **options)
    assert PicCompressorModel(PicCompressorConfig(), loaded).fingerprint == model.fingerprint


@pytest.mark.parametrize("template", ["llama3_2", "smollm3"])
def test_the_sink_does_not_change_with_the_date(template):
    tokenizer = tokenizer_with(template)
    today = tokenizer.apply_chat_template([{"role": "user", "content": "a"}], tokenize=False)
    assert time.strftime("%Y") in today and time.strftime("%Y") not in tokenizer.decode(Layout(tokenizer).sink)


@pytest.mark.parametrize("template", ["qwen3", "qwen3_thinking_2507", "deepseek_r1_distill", "smollm3"])
def test_an_answer_does_not_begin_inside_a_thought(template):
    tokenizer = tokenizer_with(template)
    ending = tokenizer.decode(Layout(tokenizer).turn_end)
    assert ending.count("<think>") == ending.count("</think>") == 1


@pytest.mark.parametrize("template, maker", [("smollm2", "Hugging Face"), ("qwen2_5", "Alibaba")])
def test_a_system_prompt_takes_the_place_of_the_templates_own(template, maker):
    tokenizer = tokenizer_with(template)
    default, own = (tokenizer.decode(Layout(tokenizer, prompt).sink) for prompt in (None, "Read."))
    assert maker in default and maker not in own and "Read." in own
    assert Layout(tokenizer_with("gemma"), "Read.").sink == Layout(tokenizer_with("gemma")).sink
