import json
import random
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from pic_compressor import Memory, PicCompressorModel
from pic_compressor.model.memory.memory import MEMORY_VERSION
from pic_compressor.model.memory.tensor_file import write_tensors
from pic_compressor.model.memory.validation import InvalidMemory

from . import families, test_kernels, tiny


def test_a_memory_comes_back_whole(model, tmp_path):
    for dtype in (torch.float32, torch.bfloat16):
        memory = model.compress(tiny.text(40)).to(dtype)
        memory.save(tmp_path / "new" / "a.memory")
        again = model.load_memory(tmp_path / "new" / "a.memory")
        torch.testing.assert_close(again.tensors(), memory.tensors(), atol=0, rtol=0)
        assert (again.spans, again.num_tokens, again.nbytes) == (memory.spans, memory.num_tokens, memory.nbytes)
        assert model.ask("Who?", again, 4) == model.ask("Who?", memory, 4)
    assert [file.name for file in (tmp_path / "new").iterdir()] == ["a.memory"]


def test_a_file_of_format_1_opens():
    memory = Memory.load(Path(__file__).with_name("format-1.memory"))
    assert memory.embeddings.tolist() == [[0.0, 1.0, 2.0], [3.0, 4.0, 5.0]]
    assert (memory.spans, memory.num_tokens, memory.decoder_name) == ([(0, 4), (4, 9)], 5, "example/decoder")
    assert memory.salience.tolist() == [1.5, 2.5]


@pytest.mark.parametrize("folder", [tiny.FORMAT_1, tiny.FORMAT_1.with_name("format-2")], ids=["1", "2"])
def test_a_checkpoint_and_kv_memory_of_an_earlier_format_answer_as_they_did(folder):
    model = PicCompressorModel.from_pretrained(folder, base_model=tiny.STORED_BASE)
    stored, expected = model.load_memory(folder / "kv.memory"), json.loads((folder / "expected.json").read_text())
    torch.testing.assert_close(model.compress(tiny.text(20)).slots, stored.slots, atol=2e-4, rtol=2e-4)
    assert model.generate(torch.tensor([[9]]), memory=stored, max_new_tokens=8).tolist() == expected
    newer = tiny.make_model(tiny.STORED_BASE)
    own = newer.compress("a mill")
    assert newer.ask("Who?", stored + own, 6) == newer.ask("Who?", [stored, own], 6)


def test_a_file_of_format_2_opens():
    memory = Memory.load(Path(__file__).with_name("format-2.memory"))
    assert memory.keys.flatten().tolist() == [0, 1, 2, 3] and memory.values.flatten().tolist() == [4, 5, 6, 7]
    assert [x.flatten().tolist() for x in memory.routes.tensors] == [[1, 1], [-0.25, 0.25], [3, 2]]


def test_joined_memories_span_the_joined_text(model):
    texts = [tiny.text(20), tiny.text(9, 1)]
    first, second = model.compress(texts)
    joined = second + first
    assert (len(joined), joined.num_tokens) == (len(first) + len(second), first.num_tokens + second.num_tokens)
    whole = texts[1] + texts[0]
    assert [whole[a:b] for a, b in joined.spans[len(second) :]] == [texts[0][a:b] for a, b in first.spans]
    assert hasattr(joined, "keys") != hasattr(joined, "embeddings")


def test_any_damage_is_named(model, tmp_path):
    path, rng = tmp_path / "a.memory", random.Random(0)
    model.compress(tiny.text(20)).save(path)
    whole = path.read_bytes()
    damaged = [b"", whole[:5], whole[:200], whole[:-1], whole + b"x", b"plain text, not a memory"]
    for at in [*rng.sample(range(400), 40), *rng.sample(range(len(whole)), 20)]:
        damaged.append(whole[:at] + bytes([whole[at] ^ 4]) + whole[at + 1 :])
    for data in damaged:
        path.write_bytes(data)
        with pytest.raises(ValueError, match="a.memory"):
            model.load_memory(path)


def test_a_newer_format_and_other_safetensors_are_named(model, checkpoint, tmp_path):
    model.compress("a mill").save(path := tmp_path / "a.memory")
    with safe_open(path, "pt") as file:
        save_file(load_file(path), tmp_path / "b", {**file.metadata(), "version": "99"})
    with pytest.raises(ValueError, match="format 99.*Upgrade"):
        model.load_memory(tmp_path / "b")
    with pytest.raises(ValueError, match="not a PIC memory"):
        model.load_memory(Path(checkpoint, "model.safetensors"))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_name_dtype_and_compressor_do_not_bind_a_memory(base, tmp_path, dtype):
    tiny.make_model(base).compress(tiny.text(20)).save(tmp_path / "a.memory")
    renamed = tiny.make_model(tiny.save_base(tmp_path / "renamed"), trained=False, carrier="embeddings").to(dtype)
    memory = renamed.load_memory(tmp_path / "a.memory")
    assert renamed.ask("Who?", memory, 4) != renamed.ask("Who?", None, 4)


@pytest.mark.parametrize("change", ["one weight", "rotary", "tokenizer", "adapter"])
def test_another_decoder_refuses_a_memory(base, checkpoint, tmp_path, change):
    memory = PicCompressorModel.from_pretrained(checkpoint).compress(tiny.text(20))
    memory.save(tmp_path / "a.memory")
    rotary = {"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}} if change == "rotary" else {}
    decoder = tiny.make_decoder(**rotary)
    decoder.name_or_path = "someone/other"
    tokenizer = tiny.make_tokenizer(300) if change == "tokenizer" else tiny.make_model(base).tokenizer
    if change == "one weight":
        decoder.model.layers[1].mlp.up_proj.weight.data[17, 9] += 0.05
    if change == "adapter":
        decoder = get_peft_model(decoder, LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    other = PicCompressorModel.from_pretrained(checkpoint, decoder=decoder, tokenizer=tokenizer)
    own = other.compress("a mill")
    for use in (
        lambda: other.load_memory(tmp_path / "a.memory"),
        lambda: other.ask("Who?", [own, memory]),
        lambda: other.generate(torch.tensor([[9]]), memory=memory),
        lambda: own + memory,
    ):
        with pytest.raises(ValueError, match=f"{Path(base).name}.*someone/other"):
            use()


def test_a_decoder_changed_after_loading_refuses_its_old_memories(base):
    model = tiny.make_model(base)
    memory = model.compress("a mill")
    model.decoder.model.layers[0].self_attn.q_proj.weight.data += 0.01
    with pytest.raises(ValueError, match="differs in weights"):
        model.ask("Who?", memory)


def test_a_memory_file_holds_no_local_path(model, base, tmp_path):
    model.compress("a mill").save(tmp_path / "a.memory")
    with safe_open(tmp_path / "a.memory", "pt") as file:
        assert str(Path(base).parent) not in json.dumps(file.metadata())


def test_a_memory_names_its_compressor_while_the_weights_are_the_checkpoints(base, checkpoint, tmp_path):
    model = PicCompressorModel.from_pretrained(checkpoint)
    model.compress("a mill").save(tmp_path / "a.memory")
    memory = Memory.load(tmp_path / "a.memory")
    assert (memory.compressor_name, memory.compressor_digest) == (Path(checkpoint).name, model.compressor_digest)
    assert str(Path(checkpoint).parent).encode() not in (tmp_path / "a.memory").read_bytes()
    with torch.no_grad():
        model.compressor.selector.up.add_(0.1)
    other = model.compress("a mill")
    assert other.compressor_name is None and other.compressor_digest != memory.compressor_digest
    assert (memory + memory).compressor_name and (memory + other).compressor_digest is None


def spoil(tensors, rng):
    """Change the shape, dtype or a number of one tensor, or drop it; or shorten all that share a size."""
    name = rng.choice(sorted(tensors))
    tensor, kind = tensors[name], rng.choice(["shape", "sizes", "dtype", "number", "drop"])
    axis = rng.randrange(max(tensor.dim(), 1))
    if kind == "drop":
        del tensors[name]
    elif kind == "dtype":
        tensors[name] = tensor.to(rng.choice([torch.bool, torch.int8, torch.long, torch.half, torch.double]))
    elif kind == "number" or not tensor.dim():
        numbers = [torch.nan, torch.inf, -6e4, 6e4] if tensor.is_floating_point() else [-1, 0, 100]
        tensors[name] = tensor.contiguous().clone()
        tensors[name].view(-1)[rng.randrange(tensor.numel())] = rng.choice(numbers)
    elif kind == "shape":
        tensors[name] = rng.choice([tensor.narrow(axis, 0, 0), torch.cat([tensor] * 2, axis), tensor[None], tensor[0]])
    else:
        for other, x in tensors.items():
            tensors[other] = x[tuple(slice(n // 2 if n == tensor.shape[axis] else n) for n in x.shape)]


@pytest.mark.parametrize("kind", ["kernels", "gemma3_text", "lfm2", "embeddings"])
@torch.no_grad()
def test_a_spoilt_memory_with_a_valid_checksum_is_refused_or_gives_finite_logits(kind, base, tmp_path):
    makers = {"kernels": test_kernels.make, "embeddings": lambda: tiny.make_model(base, carrier="embeddings")}
    model, rng, refused = makers.get(kind, lambda: families.make(kind))(), random.Random(0), 0
    memory, path = model.compress(tiny.text(12)), tmp_path / "a.memory"
    facts = {"num_tokens": str(memory.num_tokens), "decoder": "a", "fingerprint": model.fingerprint}
    for _ in range(120):
        tensors = rng.choice([memory, memory.quantize(8), memory.quantize(4)]).tensors()
        spoil(tensors, rng)
        write_tensors(path, "memory", MEMORY_VERSION, (tensors, facts))
        try:
            loaded = model.load_memory(path)
        except InvalidMemory:
            refused += 1
        else:
            for read in (loaded, loaded + memory):
                assert model(torch.tensor([[9]]), memory=read).logits.isfinite().all()
    assert 60 < refused < 120
