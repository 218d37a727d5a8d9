"""Focus: the search beside a naive one on the stock decoder, what is then read, and who asks for it."""

import random
from pathlib import Path

import pytest
import torch
from torch.nn import functional as F
from transformers import AutoModel, pipeline
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

import pic_compressor
from pic_compressor import PicCompressorModel
from pic_compressor.evaluation.answers import AnswerCache
from pic_compressor.model import focus
from pic_compressor.model.excerpts import excerpt
from pic_compressor.training import find_focus_heads

from . import reference, tiny

HEADS = [[1, 3], [0, 0], [1, 1]]
TEXT = tiny.text(450)
QUESTIONS = ["Who opened the mill?", "copper", "Was the lantern by the river?"]
RAILWAY = (Path(__file__).parents[2] / "examples" / "lighthouse_railway.md").read_text()


@pytest.fixture(scope="module", params=[{}, {"form": "corrected"}, {"carrier": "embeddings"}], ids=str)
def model(request, base):
    return tiny.make_model(base, focus_heads=HEADS, **request.param)


@pytest.fixture(scope="module")
def memory(model):
    memory = model.compress(TEXT)
    assert memory.num_tokens > focus.LONG_TOKENS and len(memory) < model.window - 100
    return memory


def stock_states(model, embeddings, layer):
    """Queries and keys before the rotary embedding, (tokens, heads, head size), of what follows the sink."""
    decoder, sink = model.decoder, model.embed(model.layout.sink)
    states = decoder(inputs_embeds=torch.cat([sink, embeddings])[None], output_hidden_states=True).hidden_states
    module = decoder.model.layers[layer]
    inputs = module.input_layernorm(states[layer][0, len(sink) :])
    return module.self_attn.q_proj(inputs).view(len(inputs), 4, 8), reference.states_of(module.self_attn, inputs)[0]


@torch.no_grad()
def test_attention_over_a_memory_is_that_of_the_stock_decoders_heads(model, memory):
    lead, questions = model.layout.ids("\nQuestion:"), list(map(model.layout.ids, QUESTIONS))
    finder = focus.Finder(model.reader, HEADS, [memory])
    for question, queries in zip(questions, finder.queries(questions), strict=True):
        for (layer, head), attention in zip(HEADS, finder.attention(queries), strict=True):
            query = stock_states(model, model.embed(lead + question), layer)[0][None, None, len(lead) :, head]
            turn = model.decoder.model.rotary_emb(query, torch.tensor([[focus.DISTANCE]]))
            query = apply_rotary_pos_emb(query, query, *turn)[0][0, 0]
            if memory.carrier == "kv":
                is_own = memory.full_routes().owners == 2 * layer + head // 2
                keys, slots = memory.keys[is_own], torch.arange(len(memory)).expand_as(is_own)[is_own]
            else:
                rows = memory.embeddings.split(focus.ROW_SLOTS)
                keys = torch.cat([stock_states(model, row, layer)[1][:, head // 2] for row in rows])
                slots = torch.arange(len(memory))
            bins = ((slots.double() + 0.5) * memory.num_tokens / len(memory)).long() // focus.BIN_TOKENS
            expected = (query @ keys.T / 8**0.5).softmax(1) @ F.one_hot(bins, finder.size).float()
            torch.testing.assert_close(attention, expected, atol=1e-4, rtol=1e-3)


def test_ask_reads_what_focus_returns_alone_or_in_a_batch(model, memory, monkeypatch):
    monkeypatch.setattr(focus, "MAX_EXCERPTS", 3)  # random heads find every place alike
    found = [model.focus(question, memory) for question in QUESTIONS]
    assert len({tuple(own.spans) for own in found}) > 1 and all(len(own.context[0]) < len(memory) for own in found)
    expected = [model.ask(q, own.context, 6, focus=False) for q, own in zip(QUESTIONS, found, strict=True)]
    short = model.compress(tiny.text(30))
    assert model.ask_many([QUESTIONS, ["Who?"]], [memory, short], 6) == [expected, [model.ask("Who?", short, 6)]]
    assert model.ask(QUESTIONS[0], memory, 6) == expected[0]


def test_everything_is_read_without_focus_without_heads_and_in_evaluations(model, memory, monkeypatch):
    tree = model.question_tree(QUESTIONS)
    whole = [model.layout.text(ids).strip() for ids in model.continue_trees([model.layout.context(memory)], [tree], 6)]
    assert model.ask_many([QUESTIONS], [memory], 6, focus=False) == [whole] != model.ask_many([QUESTIONS], [memory], 6)
    assert AnswerCache(model, None, 6).ask([QUESTIONS], [memory]) == [whole]
    monkeypatch.setattr(model.config, "focus_heads", None)
    assert model.ask_many([QUESTIONS], [memory], 6) == [whole]
    assert model.focus("Who?", memory).spans == [(0, 0, len(TEXT))]


def test_short_memories_and_texts_stay_whole(model, memory):
    short = model.compress(tiny.text(100))
    assert model.focus("Who?", [short, TEXT]).context == [short, TEXT]
    assert model.focus("Who?", ["Before.", memory, "After."]).context[::2] == ["Before.", "After."]


@pytest.mark.parametrize("seed", range(4))
def test_any_mix_of_memories_gives_sound_excerpts(model, memory, seed, tmp_path):
    rng, note = random.Random(seed), model.compress("A mill.")
    kinds = [note, memory, model.compress(memory, ratio=24), model.compress(memory, slots=1), note + memory]
    memories = [*rng.choices(kinds, k=seed), kinds[seed + 1]]
    found = model.focus(tiny.text(rng.choice([1, 80]), seed), memories)
    assert found.spans and all(0 <= s.start < s.end <= memories[s.memory].spans[-1][1] for s in found.spans)
    for own in found.context:
        assert own.slots.shape[-2] == len(own) == len(own.salience)
        assert own.routes is None or -0.5 <= own.routes.places.min() <= own.routes.places.max() <= len(own) - 0.5
        own.save(tmp_path / "excerpt")
        assert model.load_memory(tmp_path / "excerpt").slots.equal(own.slots)


def test_a_segment_that_is_cut_out_is_that_segments_own_memory(base):
    model = tiny.make_model(base)
    first, second = model.compress([tiny.text(12), tiny.text(12, 1)])
    cut = excerpt(first + second + first, [slice(len(first), len(first) + len(second))])
    assert cut.slots.equal(second.slots) and cut.spans == second.spans and cut.routes.owners.equal(second.routes.owners)
    torch.testing.assert_close(cut.routes.places, second.routes.places, atol=0.5, rtol=0)


def test_a_memory_may_be_longer_than_the_window(model, memory):
    book = memory + memory + memory + memory
    with pytest.raises(ValueError, match="window"):
        model.ask("Who?", book, focus=False)
    assert model.ask("Who?", book, 6) == model.ask("Who?", model.focus("Who?", book).context, 6, focus=False)


@pytest.mark.parametrize("name", ["format-1", "format-2"])
def test_memories_of_earlier_formats_are_searched(name):
    folder = tiny.FORMAT_1.with_name(name)
    model = PicCompressorModel.from_pretrained(folder, base_model=tiny.STORED_BASE)
    find_focus_heads(model, [TEXT])
    book = pic_compressor.Memory.join([model.load_memory(folder / "kv.memory")] * 200)
    (read,) = model.focus("Who?", book).context
    assert len(book) > model.window > len(read) and model.ask("Who?", book, 6) == model.ask(
        "Who?", read, 6, focus=False
    )


def test_generate_focuses_only_when_asked(model, memory):
    def run(**inputs):
        return model.generate(**inputs, max_new_tokens=4, output_logits=True, return_dict_in_generate=True).logits[0]

    def chats(memories):
        pairs = zip(memories, QUESTIONS, strict=True)
        return model.prepare_inputs([[{"role": "user", "content": [own, " " + question]}] for own, question in pairs])

    cuts = [model.focus(question, memory).context[0] for question in QUESTIONS]
    whole = chats([memory] * 3)
    torch.testing.assert_close(run(**whole, focus=True), run(**chats(cuts)))
    torch.testing.assert_close(run(**whole, focus=QUESTIONS[0]), run(**chats(cuts[:1] * 3)))
    torch.testing.assert_close(run(**whole), model(**whole).logits[:, -1], atol=1e-3, rtol=1e-3)
    ids = torch.tensor([[9, 10], [11, 12]])
    torch.testing.assert_close(
        run(input_ids=ids, memory=memory, focus=QUESTIONS[1]), run(input_ids=ids, memory=cuts[1])
    )


def test_the_pipeline_focuses_unless_told_not_to(model, memory):
    answer = pipeline("pic-question-answering", model=model, max_new_tokens=6)
    for options in ({}, {"focus": False}):
        expected = [model.ask(question, memory, 6, **options) for question in QUESTIONS]
        assert [own["answer"] for own in answer(question=QUESTIONS, context=memory, **options)] == expected


def test_bad_input_is_named(model, memory, bases, monkeypatch):
    with pytest.raises(ValueError, match="made for the decoder"):
        tiny.make_model(bases["llama"], focus_heads=HEADS).focus("Who?", memory)
    with pytest.raises(ValueError, match="question is empty"):
        model.focus(" ", memory)
    with pytest.raises(ValueError, match="window"):
        model.focus(TEXT, memory)
    with pytest.raises(ValueError, match="no text"):
        find_focus_heads(model, [" "])
    monkeypatch.setattr(model.config, "focus_heads", [[3, 0]])
    with pytest.raises(ValueError, match="focus_heads must be"):
        model.ask("Who?", memory)


def test_heads_that_are_found_are_saved(base, tmp_path):
    model = tiny.make_model(base)
    heads = find_focus_heads(model, ["一二三" * 40, "a"])
    model.save_pretrained(tmp_path)
    assert len(set(map(tuple, heads))) == 6 and AutoModel.from_pretrained(tmp_path).config.focus_heads == heads


def test_real_heads_are_found_again_and_find_facts(shipped, monkeypatch):
    stored = shipped.config.focus_heads
    monkeypatch.setattr(shipped.config, "focus_heads", None)
    assert all(head in stored for head in find_focus_heads(shipped, [RAILWAY])[:2])
    text = RAILWAY[:6000] + " The harbour bell had been cast in Antwerp. " + RAILWAY[6000:8000]
    memory, question = shipped.compress(text), "Where had the harbour bell been cast?"
    read = [text[span.start : span.end] for span in shipped.focus(question, memory).spans]
    assert "Antwerp" in "".join(read) and len("".join(read)) < len(text) / 2
    assert "Antwerp" in shipped.ask(question, memory)
