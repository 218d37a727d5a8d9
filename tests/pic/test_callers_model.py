"""The decoder stays its owner's: it is left as it was, its hooks fire, and edits to it are noticed."""

import random

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.testing import assert_close

from pic_compressor import PicCompressorConfig, PicCompressorModel
from pic_compressor.model.decoder.snapshot import Snapshot

from . import families, test_kernels, tiny

CLOSE = dict(atol=5e-4, rtol=5e-4)
IDS = torch.arange(5, 20)[None]


def test_gradients_mode_attention_and_hooks_are_left_as_they_were():
    decoder = tiny.make_decoder(attention_dropout=0.5).train()

    def outline():
        modules = [(m.training, sorted(vars(m)), *m._forward_hooks, *m._forward_pre_hooks) for m in decoder.modules()]
        return modules, [(p.requires_grad, p.grad) for p in decoder.parameters()], decoder.config._attn_implementation

    before = outline()
    model = PicCompressorModel(PicCompressorConfig(), decoder, tiny.make_tokenizer())
    (memory,) = model.compressor.write([model.layout.tokenize(tiny.text(20))], [5])
    output = model(IDS, memory=memory, labels=IDS)
    output.loss.backward()
    assert outline() == before and model.compressor.selector.up.grad.any()
    assert_close(model(IDS, memory=memory).logits, output.logits)  # no dropout


@torch.no_grad()
def test_hooks_fire_with_their_own_module_even_where_the_kernels_would_run():
    model, seen = test_kernels.make(), []
    before, layer = model(IDS).logits, model.decoder.model.layers[1]
    hooks = [
        layer.register_forward_hook(lambda module, _, output: seen.append(module) or output + 1),
        layer.mlp.down_proj.register_forward_pre_hook(lambda _, inputs: 2 * inputs[0]),
        model.decoder.lm_head.register_forward_hook(lambda _, __, logits: logits / 2),
    ]
    steered = model(IDS).logits
    assert seen == [layer] and not model.reader.backend
    assert_close(steered, model.decoder(IDS).logits, **CLOSE)
    memory, shift = model.compress("a mill"), [0.0]
    hooks.append(model.decoder.model.layers[0].register_forward_hook(lambda _, __, output: output + shift[0]))
    model(IDS, memory=memory)
    shift[0] = 0.5
    after_sink = model.reader.logits(model.reader.read(model.reader.prefill([[model.layout.sink]]), IDS.tolist()))
    whole = torch.tensor([model.layout.sink + IDS[0].tolist()])
    assert_close(after_sink, model.decoder(whole).logits[0, -IDS.shape[1] :], **CLOSE)
    for hook in hooks:
        hook.remove()
    assert torch.equal(model(IDS).logits, before) and model.reader.backend


@torch.no_grad()
def test_an_adapter_that_is_added_or_switched_off_later_is_followed():
    model = families.make("llama")
    plain = model(IDS).logits
    adapted = get_peft_model(model.decoder, LoraConfig(target_modules=["q_proj", "up_proj"], init_lora_weights=False))
    assert_close(model(IDS).logits, adapted(IDS).logits, **CLOSE)
    assert not torch.allclose(model(IDS).logits, plain, **CLOSE)
    with adapted.disable_adapter():
        assert_close(model(IDS).logits, plain, **CLOSE)


@torch.no_grad()
def test_edited_columns_reach_the_kernels_and_old_memories_are_refused():
    model = test_kernels.make()
    memory, cache = model.compress("a mill"), model(IDS).cache
    model.decoder.model.layers[1].self_attn.o_proj.weight.data[:, 64:] = 0
    assert_close(model(IDS).logits, model.decoder(IDS).logits, **CLOSE)
    with pytest.raises(ValueError, match="differs in weights"):
        model.ask("Who?", memory)
    model.decoder.lm_head.weight.data[77] = 0
    assert not model(IDS, cache=cache).logits[..., 77].any()


@pytest.mark.parametrize("family", ["qwen3_next", "gpt2"])
def test_an_edit_of_any_row_or_column_is_noticed(family):
    decoder, rng = families.make_decoder(family), random.Random(0)
    for weight in decoder.parameters():
        if weight.dim() > 1 and weight.shape[-2] > 1:
            weight.data[..., 0] = weight.data[..., 0, :] = 0  # as pruning may leave them
    snapshot = Snapshot(decoder)
    for name, weight in decoder.named_parameters():
        for axis in range(max(weight.dim() - 2, 0), weight.dim()):
            line = [rng.randrange(size > 1, size) for size in weight.shape]
            line[axis] = slice(None) if weight.dim() > 1 else line[axis]
            before = weight.data.clone()
            weight.data[tuple(line)] *= -1
            assert snapshot.compare() == (before.equal(weight), True), name
            weight.data.copy_(before)
