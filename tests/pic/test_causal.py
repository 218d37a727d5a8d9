"""The model as an ordinary causal language model: logits, loss, a cache, and transformers' own tools."""

import copy

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM, Cache, DynamicCache, GenerationConfig, TextIteratorStreamer, pipeline

from pic_compressor import PicCompressorModel
from pic_compressor.model.decoder import reader

from . import reference, tiny

CLOSE = dict(atol=2e-4, rtol=2e-4)
EXACTLY = dict(do_sample=False, return_dict_in_generate=True, output_logits=True)


def steps(count):
    return dict(min_new_tokens=count, max_new_tokens=count, **EXACTLY)


@pytest.fixture(scope="module")
def memories(model):
    return model.compress([tiny.text(words, words) for words in (30, 9, 155)])


@pytest.mark.parametrize("side", ["left", "right"])
def test_logits_and_loss_are_those_of_each_row_read_alone(model, memories, side):
    inputs = model.tokenizer(
        ["the river was north", "a", "mill of"], return_tensors="pt", padding=True, padding_side=side
    )
    given, real = [memories[0], memories[2], None], inputs["attention_mask"].bool()
    is_scored = real & (real.cumsum(1) > 1)
    output = model(**inputs, memory=given, labels=inputs["input_ids"].where(is_scored, -100))
    losses = []
    for ids, flags, logits, memory in zip(inputs["input_ids"], real, output.logits, given, strict=True):
        expected = reference.logits(model, [*([model.layout.sink, memory] if memory else []), ids[flags].tolist()])
        assert_close(logits[flags], expected, **CLOSE)
        losses.append(F.cross_entropy(expected[:-1], ids[flags][1:], reduction="none"))
    assert_close(output.loss, torch.cat(losses).mean(), **CLOSE)
    assert isinstance(output.cache, Cache) and output.cache.get_seq_length() == real.shape[1]


def test_text_before_a_memory_does_not_see_it(model, memories):
    chat = [{"role": "user", "content": ["the mill", memories[0], "was north"]}]
    before, memory, after = model.layout.chat(chat, add_generation_prompt=True)
    expected = [reference.logits(model, parts) for parts in ([before], [before, memory, after])]
    output = model(**model.prepare_inputs(chat), output_hidden_states=True)
    assert_close(output.logits[0], torch.cat(expected), **CLOSE)
    plain = model.decoder(torch.tensor([before]), output_hidden_states=True).hidden_states
    assert_close([states[:, : len(before)] for states in output.hidden_states], list(plain), **CLOSE)


def test_a_long_prompt_read_in_passes_gives_the_same_logits(model, memories, monkeypatch):
    chats = [
        [{"role": "user", "content": [tiny.text(n), memories[0], tiny.text(9), memories[1], "a"]}] for n in (3, 30)
    ]
    inputs = model.prepare_inputs(chats)
    expected = model(**inputs).logits
    monkeypatch.setattr(reader, "PASS_COLUMNS", 7)
    with torch.no_grad():
        real = inputs["attention_mask"].bool()
        assert_close(model(**inputs).logits[real], expected[real], **CLOSE)
    assert_close(model.generate(**inputs, **steps(1), prefill_chunk_size=50).logits[0], expected[:, -1], **CLOSE)


def test_generate_goes_on_from_its_cache_and_rereads_nothing(model, memories, monkeypatch):
    ids = torch.tensor([model.layout.ids("the river was")])
    whole, first = (model.generate(ids, memory=memories[0], **steps(count)) for count in (9, 4))
    read, embed = [], model.reader.embed
    monkeypatch.setattr(model.reader, "embed", lambda ids: read.append(len(ids)) or embed(ids))
    rest = model.generate(first.sequences, cache=first.cache, draft=False, **steps(5))
    assert read == [1] * 5 and torch.equal(rest.sequences, whole.sequences)
    assert_close(first.logits + rest.logits, whole.logits, **CLOSE)
    with pytest.raises(ValueError, match="cannot be given another"):
        model.generate(rest.sequences, cache=rest.cache, memory=memories[1])
    with pytest.raises(ValueError, match="window holds 512"):
        model.generate(rest.sequences, cache=rest.cache, memory=memories[0], max_new_tokens=500)


def test_drafts_that_are_refused_leave_no_trace(model, memories):
    ids = torch.tensor([model.layout.ids("the river was the river of the river")])
    plain = model.generate(ids, memory=memories[0], max_new_tokens=20)
    assert torch.equal(model.generate(ids, memory=memories[0], max_new_tokens=20, prompt_lookup_num_tokens=3), plain)


def test_rows_share_their_memorys_cells_and_no_step_copies_them(base):
    class Written(TorchDispatchMode):
        largest = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and not function.is_view:
                self.largest = max(self.largest, result.numel())
            return result

    model = tiny.make_model(base)
    memory, ids = model.compress(tiny.text(400)), torch.tensor([[9, 40]])
    with torch.no_grad():
        one, many = (model(ids.expand(rows, -1), memory=memory).cache for rows in (1, 6))
        with Written() as step:
            model(ids[:, :1], cache=one)
    sizes = [sum(own.nbytes for own in cache.shared[0].layers) for cache in (one, many)]
    assert memory.slots.nbytes <= sizes[0] == sizes[1] < 1.25 * memory.slots.nbytes
    assert 0 < step.largest < max(pages.keys.numel() for pages in one.shared[0].layers)


def test_transition_scores_are_the_log_probabilities_of_the_tokens(model, memories):
    ids = torch.tensor([model.layout.ids("the river")])
    output = model.generate(ids, memory=memories[0], max_new_tokens=5, output_scores=True, **EXACTLY)
    scores = model.compute_transition_scores(output.sequences, output.scores, normalize_logits=True)
    logits = model(output.sequences, memory=memories[0]).logits[0, ids.shape[1] - 1 : -1]
    assert_close(scores[0], -F.cross_entropy(logits, output.sequences[0, ids.shape[1] :], reduction="none"), **CLOSE)


def test_ask_streams_samples_and_takes_beams(model, memories):
    streamer = TextIteratorStreamer(model.tokenizer, skip_special_tokens=True)
    answer = model.ask("Who?", memories[0], 8, streamer=streamer)
    assert "".join(streamer).strip() == answer == model.ask("Who?", memories[0], 8, do_sample=True, top_k=1)
    torch.manual_seed(0)
    assert len({model.ask("Who?", memories[0], 8, do_sample=True, temperature=2.0) for _ in range(4)}) > 1
    (together,) = model.ask_many([["Who?", "Where was it?"]], [memories[0]], 5, num_beams=3)
    assert together == [model.ask(question, memories[0], 5, num_beams=3) for question in ("Who?", "Where was it?")]
    with pytest.raises(ValueError, match="temprature"):
        model.ask("Who?", memories[0], temprature=2.0)


def test_the_auto_class_and_the_text_generation_pipeline(checkpoint):
    model = AutoModelForCausalLM.from_pretrained(checkpoint)
    memory, ids = model.compress(tiny.text(30)), model.tokenizer("the river", return_tensors="pt")
    expected = model.tokenizer.decode(
        model.generate(**ids, memory=memory, max_new_tokens=6)[0], skip_special_tokens=True
    )
    write = pipeline("text-generation", model=model, tokenizer=model.tokenizer, max_new_tokens=6, do_sample=False)
    assert write("the river", memory=memory) == [{"generated_text": expected}] != write("the river")


@pytest.mark.parametrize("load", [AutoModelForCausalLM.from_pretrained, PicCompressorModel.from_pretrained])
def test_a_misspelt_loading_option_is_an_error(checkpoint, load):
    with pytest.raises(TypeError, match="dtpye"):
        load(checkpoint, dtpye="bfloat16")


def test_no_call_passes_over_a_memory(model, memories):
    inputs = model.prepare_inputs([{"role": "user", "content": [memories[0], "why?"]}])
    with pytest.raises(ValueError, match="cannot read a memory"):
        model.decoder(**inputs)
    with pytest.raises(ValueError, match="cannot read this cache"):
        model.decoder(inputs["input_ids"][:, :1], cache=model(**inputs).cache)
    with pytest.raises(TypeError, match="memroy"):
        model(inputs["input_ids"], memroy=memories[0])
    with pytest.raises(TypeError, match="not a DynamicCache"):
        model.generate(**inputs, cache=DynamicCache())


def test_text_alone_may_use_the_decoders_own_caches(model):
    ids = torch.tensor([model.layout.ids("the river")])
    expected = model.generate(ids, max_new_tokens=5)
    for options in ({"cache": DynamicCache()}, {"cache_implementation": "static"}, {"use_cache": False}):
        assert torch.equal(model.generate(ids, max_new_tokens=5, **options), expected)


def test_float16_reads_a_memory_whose_keys_have_huge_biases():
    """q·k is about 700,000 here, past float16's 65,504."""
    decoder = tiny.make_decoder()
    for layer in decoder.model.layers:
        for projection in (layer.self_attn.q_proj, layer.self_attn.k_proj):
            projection.bias.data.fill_(300)
    model = PicCompressorModel(tiny.PicCompressorConfig(), decoder.half(), tiny.make_tokenizer())
    memory = model.compress(tiny.text(30), ratio=1)
    with torch.no_grad():
        assert model(torch.tensor([[9, 40]]), memory=memory).logits.isfinite().all()


@pytest.mark.parametrize("system", [[], [{"role": "system", "content": "Be brief."}]])
def test_a_memory_opens_the_first_users_turn_of_a_chat_that_is_already_templated(model, memories, system):
    ids = model.tokenizer.apply_chat_template([*system, {"role": "user", "content": "Why?"}], return_tensors="pt")
    placed = model.prepare_inputs([*system, {"role": "user", "content": [memories[0], "Why?"]}], False)
    assert_close(model(**ids, memory=memories[0]).logits, model(**placed).logits)


def test_a_prompts_own_start_token_is_not_read_twice(base):
    tokenizer = tiny.make_tokenizer()
    tokenizer.bos_token = "<|im_start|>"
    model = PicCompressorModel(tiny.PicCompressorConfig(base_model=base), tokenizer=tokenizer)
    memory, ids = model.compress("a mill"), model.layout.ids("the river")
    with_start, without = (model(torch.tensor([own]), memory=memory).logits for own in ([1, *ids], ids))
    assert_close(with_start[:, 1:], without, **CLOSE)


def test_a_copy_of_a_cache_goes_on_apart_and_no_other_decoder_reads_it(base, model, memories):
    first = model.generate(torch.tensor([[9, 40]]), memory=memories[0], **steps(2))
    caches = copy.deepcopy(first.cache), first.cache
    one, other = (model.generate(first.sequences, cache=cache, memory=memories[0], **steps(3)) for cache in caches)
    assert_close(one.logits, other.logits)
    with pytest.raises(ValueError, match="deepcopy"):
        model.generate(first.sequences, cache=first.cache)
    with pytest.raises(ValueError, match="another decoder"):
        tiny.make_model(base)(torch.tensor([[9]]), cache=first.cache)


def test_ask_follows_a_generation_config(model, memories):
    assert model.ask("Who?", memories[0], generation_config=GenerationConfig(max_new_tokens=3)) == model.ask(
        "Who?", memories[0], 3
    )
