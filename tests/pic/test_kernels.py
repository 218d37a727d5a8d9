"""The CPU kernels, against the PyTorch path and the stock decoder."""

import copy
import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from pic_compressor import PicCompressorConfig, PicCompressorModel
from pic_compressor.backends.kernels import compiled, forms
from pic_compressor.model.decoder.modules import Decoder

from . import tiny

CLOSE = dict(atol=5e-4, rtol=5e-4)
SIZES = dict(hidden_size=128, intermediate_size=320, head_dim=64, initializer_range=0.08, max_position_embeddings=2048)
YARN = dict(rope_type="yarn", factor=4.0, original_max_position_embeddings=512, rope_theta=1e4)
FAMILIES = {
    "qwen2": dict(rope_parameters=YARN),
    "qwen3": dict(head_dim=128),
    "llama": dict(num_attention_heads=2),
    "phi3": dict(num_attention_heads=2, num_key_value_heads=1),
    "smollm3": dict(no_rope_layers=[1, 0, 1]),
}


def make(family="qwen2", exact=True, weight_bits=None, **settings):
    decoder = tiny.make_decoder(family, **SIZES | FAMILIES.get(family, {}))
    for parameter in decoder.parameters() if exact else ():
        parameter.data = parameter.data.bfloat16().float()
    config = PicCompressorConfig(**{"segment_size": 96, "lora_rank": 2, **settings})
    return PicCompressorModel(config, decoder, tiny.make_tokenizer(), weight_bits=weight_bits)


@pytest.fixture(scope="module")
def model():
    return make(context_slots=48)


@pytest.fixture(params=[1, 3])
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    assert torch.get_num_threads() == request.param
    torch.set_num_threads(before)


def both_ways(call):
    """With gradients on, nothing goes through the kernels."""
    with torch.no_grad():
        return call(), torch.enable_grad()(call)()


def batch(lengths, seed=0):
    ids = torch.randint(3, 320, (len(lengths), max(lengths)), generator=torch.Generator().manual_seed(seed))
    return ids, (torch.arange(max(lengths)).flip(0) < torch.tensor(lengths)[:, None]).long()


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_logits_and_states_are_the_decoders(family):
    model, (ids, _) = make(family), batch([601])
    assert model.reader.backend
    ours, stock = (own(ids, output_hidden_states=True) for own in (model, model.decoder))
    assert_close(ours.logits, stock.logits, **CLOSE)
    assert_close(ours.hidden_states, stock.hidden_states, **CLOSE)
    assert_close(model(ids).logits, stock.logits, **CLOSE)  # in several passes


@pytest.mark.parametrize("seed", range(6))
def test_ragged_rows_with_and_without_memories_go_on_as_in_pytorch(model, threads, seed):
    rng = random.Random(seed)
    pool = [None, *model.compress([tiny.text(rng.randint(1, 400), seed + i) for i in range(2)])]
    pool += [pool[1].quantize(8), pool[2].quantize(4)]
    pool[1:3] = [memory.to(torch.float16) for memory in pool[1:3]] if seed % 2 else pool[1:3]
    lengths = [rng.choice([1, 2, 5, 70, 161]) for _ in range(rng.randint(1, 5))]
    memory, (ids, mask) = rng.choices(pool, k=len(lengths)), batch(lengths, seed)

    def read():
        first = model(ids, mask, memory)
        return first.logits[mask.bool()], model(ids[:, -1:], cache=first.cache).logits

    assert_close(*both_ways(read), **CLOSE)


@pytest.mark.parametrize("bits", [8, 4])
def test_quantised_memories_amid_text_are_read_as_their_floats_are(model, bits):
    coded = [own.quantize(bits) for own in model.compress([tiny.text(150), tiny.text(30, 1)])]

    def read(memories):
        chat = [{"role": "user", "content": ["the mill", memories[0], " and ", memories[1], "why?"]}]
        return model(**model.prepare_inputs(chat))

    floats = read([own.dequantize() for own in coded])
    for output in both_ways(lambda: read(coded)):
        assert_close(output.logits, floats.logits, **CLOSE)
        assert {pages.keys.dtype for pages in output.cache.shared[0].layers} == {torch.int8}


def test_pytorch_goes_on_from_a_cache_that_the_kernels_padded(model):
    ids, mask = batch([3, 40])
    first, second = (model(ids[:, :2], cache=own.cache).logits for own in both_ways(lambda: model(ids, mask)))
    assert_close(first, second, **CLOSE)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen2", dict(context_slots=48)),
        ("qwen2", dict(mask="global", lora_rank=20, lora_targets=["k_proj", "up_proj"], compressor_layers=2)),
        ("phi3", dict()),
    ],
)
def test_memories_and_answers_are_those_without_the_kernels(family, settings, threads, monkeypatch):
    texts, questions = [tiny.text(300), tiny.text(20, 1)], [["Who?", "Where was the mill?"], ["When?"]]
    model = make(family, **settings)
    for parameter in model.compressor.parameters():
        parameter.data += torch.randn_like(parameter) * 0.05
    with monkeypatch.context() as patch:
        patch.setattr(Decoder, "run", None)  # no pass is left to the modules, not even the memory tokens'
        memories = model.compress(texts, ratio=2)
    monkeypatch.setenv("PIC_KERNELS", "0")
    plain = make(family, **settings)
    plain.load_state_dict(model.state_dict())
    assert model.reader.backend and not plain.reader.backend
    expected = [memory.slots for memory in plain.compress(texts, ratio=2)]
    assert_close([memory.slots.float() for memory in memories], expected, atol=2e-3, rtol=2e-3)
    assert model.ask_many(questions, memories, 8) == plain.ask_many(questions, memories, 8)


def test_an_edited_adapter_reaches_the_kernels():
    model, text = make(), tiny.text(40)
    for parameter in model.compressor.selector.parameters():
        parameter.data += 0.05
    before = model.compress(text, ratio=2)
    for parameter in model.compressor.model.parameters():
        parameter.data.normal_(std=0.1)
    after, expected = both_ways(lambda: model.compressor.write([model.layout.tokenize(text)], [len(before)])[0].slots)
    assert_close(after, expected, **CLOSE)
    assert not torch.allclose(after, before.slots, **CLOSE)


@torch.no_grad()
def test_cells_take_16_bits_unless_they_would_blur_or_overflow(model):
    llama, text = make("llama"), tiny.text(50)
    assert (llama.compress(text).slots.dtype, model.compress(text).slots.dtype) == (torch.float16, torch.float32)
    llama.decoder.model.layers[2].self_attn.v_proj.weight.mul_(2**17)
    slots = llama.compress(text).slots
    assert slots.dtype == torch.float32 and 65504 < slots.max() < torch.inf


@torch.no_grad()
def test_callers_on_several_threads_do_not_mix(model, threads):
    rows = [batch([20 + seed], seed)[0] for seed in range(8)]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(torch.no_grad()(lambda ids: model(ids).logits), rows))
    assert_close(together, [model.decoder(ids).logits for ids in rows], **CLOSE)


@torch.no_grad()
def test_changed_and_copied_weights_are_noticed():
    model, (ids, _) = make(), batch([9])
    before, twin = model(ids).logits, copy.deepcopy(model)
    model.decoder.model.layers[1].mlp.down_proj.weight.mul_(2)
    assert_close(model(ids).logits, model.decoder(ids).logits, **CLOSE)
    assert_close(twin(ids).logits, before, **CLOSE)
    assert not torch.allclose(model(ids).logits, before, **CLOSE)


@torch.no_grad()
def test_shapes_that_would_be_read_past_their_end_are_refused(model):
    with pytest.raises(ValueError, match="128 numbers, not 64"):
        model(inputs_embeds=torch.zeros(1, 3, 64))
    memory = model.compress("a mill by the river")
    with pytest.raises(ValueError, match="does not fit the decoder"):
        model(batch([2])[0], memory=replace(memory, slots=memory.slots.repeat(1, 1, 1, 1, 2)))


def test_weights_that_sixteen_bits_would_change_stay_in_pytorch():
    assert make(exact=False).reader.backend is None


@pytest.mark.parametrize(
    ("form", "most"), [(forms.INT8, 2e-3), (forms.INT16, 5e-3), (forms.INT8_DOTS, 0.08), (forms.BFLOAT16_DOTS, 0.02)]
)
@torch.no_grad()
def test_each_form_rounds_only_the_inputs_to_weights_that_it_can_hold(threads, monkeypatch, form, most):
    """Where the processor lacks a form's instruction, plainer ones stand in for it."""
    monkeypatch.setattr(compiled, "choose_form", lambda bits: form)
    model = make("llama", weight_bits=8)
    for weight in (weight for weight in model.decoder.parameters() if weight.dim() == 2):
        codes = (weight * 512).round().clamp(-127, 127).unflatten(1, (-1, forms.GROUP))
        codes[..., 0] = -127
        weight.copy_((codes / 2.0 ** torch.randint(9, 12, (*codes.shape[:2], 1))).flatten(1))
    for length in (*range(1, 8), 300):
        right, ours = (each(batch([length])[0]).logits for each in (model.decoder, model))
        assert 1e-5 < (ours - right).norm() / right.norm() < most


@torch.no_grad()
def test_eight_bit_weights_stay_close_and_read_the_same_memories(model):
    memory = model.compress(tiny.text(50))
    right, ours = (each(*batch([150, 7]), memory).logits for each in (model, make(weight_bits=8)))
    assert 1e-3 < (ours - right).norm() / right.norm() < 0.08


@torch.no_grad()
def test_sixteen_bits_round_the_weights_that_need_it(model):
    ids, _ = batch([9])
    right, ours = model(ids).logits, make(exact=False, weight_bits=16)(ids).logits
    assert (ours - right).norm() / right.norm() < 0.02


def test_eight_bits_name_what_is_in_their_way(base):
    with pytest.raises(ValueError, match="multiples of 64"):
        PicCompressorModel(PicCompressorConfig(base_model=base), weight_bits=8)
    with pytest.raises(ValueError, match="do not run this gemma2"):
        make("gemma2", weight_bits=8)
    with pytest.raises(ValueError, match="weight_bits is 8 or 16"):
        make(weight_bits=4)


def test_a_processor_with_no_wide_vectors_gives_the_same(python, tmp_path):
    script = """
import sys, torch
sys.path.insert(0, sys.argv[1])
from tests.pic.test_kernels import batch, make, tiny
from pic_compressor.backends.kernels.vectors import LANES
exact, rounded, (ids, _) = make(), make(weight_bits=8), batch([30])
memory = exact.compress(tiny.text(90)).to(torch.float16)
right = exact(ids, memory=memory).logits
with torch.no_grad():
    errors = [(own(ids, memory=memory).logits - right).norm() / right.norm() for own in (exact, rounded)]
print(LANES, bool(errors[0] < 1e-4), bool(errors[1] < 0.08))
"""
    generic = {"NUMBA_CPU_NAME": "generic", "NUMBA_CACHE_DIR": str(tmp_path), "OMP_NUM_THREADS": "1"}
    assert python(script, tiny.FORMAT_1.parents[2], env=generic) == "16 True True\n"
