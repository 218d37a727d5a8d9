"""Each family of decoders as a tiny random model, with its real chat template as trl ships it."""

import time
from importlib.metadata import distribution

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from pic_compressor import Memory, MemoryStore, PicCompressorConfig, PicCompressorModel
from pic_compressor.model import calibration
from pic_compressor.model.inputs.layout import Layout

from . import tiny

CLOSE = dict(atol=3e-4, rtol=3e-4)
MIXED = dict(sliding_window=12, layer_types=["sliding_attention", "full_attention", "sliding_attention"])
LONGROPE = dict(rope_type="longrope", short_factor=[1.0, 1.5], long_factor=[3.0, 9.0], partial_rotary_factor=0.5)
FAMILIES = {  # the template, and what is particular to the architecture
    "qwen2": ("qwen2_5", dict(use_sliding_window=True, **MIXED)),
    "qwen3": ("qwen3", {}),
    "llama": ("llama3_2", {}),
    "mistral": ("mistral_7b_v0_3", dict(sliding_window=500)),
    "gemma2": (
        "gemma",
        dict(attn_logit_softcapping=2.0, final_logit_softcapping=3.0, query_pre_attn_scalar=5, **MIXED),
    ),
    "gemma3_text": ("gemma3", dict(query_pre_attn_scalar=5, **MIXED)),
    "phi3": ("phi3", dict(rope_parameters=LONGROPE, original_max_position_embeddings=400)),
    "smollm3": ("smollm3", dict(no_rope_layers=[1, 0, 1], max_position_embeddings=1024)),
}


def tokenizer_with(template):
    path = distribution("trl").locate_file(f"trl/chat_templates/{template}.jinja")
    tokenizer = tiny.make_tokenizer(template=path.read_text())
    tokenizer.bos_token = "<|im_start|>"
    return tokenizer


def make(family, **settings):
    template, particular = FAMILIES[family]
    decoder = tiny.make_decoder(family, **particular)
    decoder.set_attn_implementation("eager")  # SDPA leaves Gemma 2's cap out
    return PicCompressorModel(PicCompressorConfig(**settings), decoder, tokenizer_with(template))


def plain_logits(model, *texts):
    ids = model.layout.sink + [token for text in texts for token in model.layout.ids(text)]
    return model.decoder(torch.tensor([ids])).logits[0, -len(model.layout.ids(texts[-1])) :]


@pytest.mark.parametrize("segments", [{}, {"segment_size": 16, "context_slots": 200}], ids=["one", "chained"])
@pytest.mark.parametrize("family", FAMILIES)
def test_at_ratio_one_the_logits_are_the_texts(family, segments):
    model, text, after = make(family, **segments), tiny.text(40), " and the river was north of the mill " * 2
    ours = model(torch.tensor([model.layout.ids(after)]), memory=model.compress(text, ratio=1)).logits[0]
    assert_close(ours, plain_logits(model, text, after), **CLOSE)


@pytest.mark.parametrize("family", FAMILIES)
def test_text_alone_gives_the_templates_ids_and_the_decoders_tokens(family):
    model = make(family)
    chat = [{"role": role, "content": f" {tiny.text(9, i)} "} for i, role in enumerate(["user", "assistant", "user"])]
    stock = model.tokenizer.apply_chat_template(
        chat, add_generation_prompt=True, enable_thinking=False, return_tensors="pt"
    )
    assert torch.equal(
        model.generate(**model.prepare_inputs(chat), max_new_tokens=16),
        model.decoder.generate(**stock, max_new_tokens=16),
    )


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


def test_a_decoder_with_sliding_layers_calibrates_and_reads_long_memories_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(calibration, "cached_assets_path", lambda *args, **kwargs: tmp_path)
    decoder = make("gemma2").decoder
    model = PicCompressorModel.from_decoder(decoder, tiny.text(200), tokenizer=tokenizer_with("gemma"))
    memory = model.compress(tiny.text(500))
    assert model.compressor.selector.token_score.abs().max() > 0 and memory.num_tokens > 512
    assert model.ask("Who?", memory, 4) == model.ask("Who?", memory, 4, focus=False)


def test_a_store_holds_memories_with_sliding_layers(tmp_path):
    model, text = make("gemma2"), tiny.text(30)
    store = MemoryStore(tmp_path, model, bits=16)
    store.add("a", text)
    assert_close(store.get("a").recent, model.compress(text).recent, atol=1e-2, rtol=1e-2)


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
