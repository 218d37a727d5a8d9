"""Every family of decoders, through all that a user does with a model."""

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModel

from pic_compressor import MemoryStore, PicCompressorModel, training
from pic_compressor.calibration import fitting, focus_heads

from . import families, tiny
from .serving import served

CLOSE = dict(atol=2e-3, rtol=2e-3)
TEXT, AFTER = tiny.text(24), " and the river was north of the mill"
ONE_OF_EACH_KIND = ["qwen3_5_text", "lfm2", "gemma4_text", "gpt_oss", "deepseek_v3", "gpt2", "gemma3"]


@pytest.fixture(scope="module", params=[*families.FAMILIES, *families.MULTIMODAL])
def model(request):
    return families.make(request.param, segment_size=32, context_slots=200, lora_rank=2)


@torch.no_grad()
def test_at_ratio_one_the_logits_are_the_texts(model):
    memory = model.compress(TEXT, ratio=1)
    assert memory.num_tokens > model.config.segment_size
    ours = model(torch.tensor([model.layout.ids(AFTER)]), memory=memory).logits[0]
    assert_close(ours, families.plain_logits(model, TEXT, AFTER), **CLOSE)


def test_chats_get_the_templates_ids_and_the_decoders_beams(model):
    chats = [[{"role": "user", "content": tiny.text(words, words)}] for words in (3, 8)]
    inputs, options = model.prepare_inputs(chats), dict(max_new_tokens=3, num_beams=2, pad_token_id=0)
    if model.tokenizer.chat_template:
        stock = model.tokenizer.apply_chat_template(chats[1], add_generation_prompt=True, enable_thinking=False)
        assert inputs["input_ids"][1].tolist() == stock["input_ids"]
    for row, ours in enumerate(model.generate(**inputs, **options)):
        ids = inputs["input_ids"][row][inputs["attention_mask"][row].bool()]
        assert ours[-3:].tolist() == model.decoder.generate(ids[None], **options)[0, -3:].tolist()


def test_rows_of_a_batch_read_their_own_memories(model):
    memories, questions = model.compress([TEXT, "a mill of copper"]), [["Who?", "Where was it?"], ["When?"]]
    alone = [[model.ask(q, memory, 2) for q in asked] for asked, memory in zip(questions, memories, strict=True)]
    together = model.ask_many(questions, memories, 2)
    assert together == alone
    assert_close(*([a.log_probability for answers in each for a in answers] for each in (together, alone)), **CLOSE)


@torch.no_grad()
def test_a_saved_checkpoint_memory_and_store_read_as_before(model, tmp_path):
    model.decoder.save_pretrained(tmp_path / "base")
    model.save_pretrained(tmp_path / "pic")
    memory, ids = model.compress("the copper mill was north"), torch.tensor([[9, 10]])
    memory.save(tmp_path / "a.memory")
    again, expected = (
        AutoModel.from_pretrained(tmp_path / "pic", base_model=str(tmp_path / "base")),
        model(ids, memory=memory),
    )
    assert_close(again(ids, memory=again.load_memory(tmp_path / "a.memory")).logits, expected.logits, **CLOSE)
    store = MemoryStore(tmp_path / "store", again, bits=16)
    store.add("a", "the copper mill was north")
    assert_close(again(ids, memory=store.get("a")).logits, expected.logits, atol=0.1, rtol=0.1)
    answer = store.ask("copper mill", max_new_tokens=2, instruction="Say it.")  # which is not checked against the text
    assert [source.document_id for source in answer.sources] == ["a"]


def test_the_server_gives_the_decoders_reply_and_compresses_what_it_can(model):
    inputs = model.prepare_inputs([{"role": "user", "content": "a mill"}])
    expected = model.decoder.generate(**inputs, max_new_tokens=3, pad_token_id=0)[0, inputs["input_ids"].shape[1] :]
    with served(model) as server:
        replies = server.chat("a mill", max_tokens=3, temperature=0, n=2).choices
        # Where the template opens a thought, the reply's first tokens are reasoning.
        texts = [getattr(reply.message, "reasoning_content", None) or reply.message.content for reply in replies]
        assert [text.strip() for text in texts] == [model.layout.text(expected.tolist()).strip()] * 2
        assert server.chat(tiny.text(130), max_tokens=2).usage.completion_tokens


@pytest.mark.parametrize("family", ONE_OF_EACH_KIND)
def test_a_calibration_scores_focuses_and_trains_on(family, tmp_path, monkeypatch):
    monkeypatch.setattr(fitting, "cached_assets_path", lambda *args, **kwargs: tmp_path)
    monkeypatch.setattr(focus_heads, "QUESTIONS", 2)
    decoder, tokenizer = families.make_decoder(family), families.tokenizer_for(family)
    model = PicCompressorModel.from_decoder(decoder, tiny.text(60), tokenizer=tokenizer)
    assert model.compressor.selector.token_score.abs().max() > 0
    assert not model.compress(TEXT, method="exact").routes.owners.equal(model.compress(TEXT).routes.owners)
    if model.reader.can_move:
        memory = model.compress(tiny.text(400))
        assert memory.num_tokens > 512 and model.focus("Who?", memory).spans
        assert isinstance(model.ask("Who?", memory, 2), str)

    def gradients(checkpoints):
        model.zero_grad()
        model.reader.checkpoints = checkpoints
        examples = training.qa_examples(model, tiny.passages(2), training.Mix())
        model.train()(**training.PicCollator()([examples[0], examples[1]])).loss.backward()
        return {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}

    training.add_answer_adapter(model, 2)
    plain = gradients(False)
    assert_close(gradients(True), plain, **CLOSE)
    assert all(plain[name].any() for name in ("compressor.selector.up", "answer_adapter.up.0"))
    assert all(weight.grad is None and weight.requires_grad for weight in decoder.parameters())
