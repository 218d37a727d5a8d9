"""The answer adapter, against PEFT's activated LoRA, and what `ask` reports of an answer."""

import copy
import math
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from peft import PeftModel
from torch.testing import assert_close

from pic_compressor import PicCompressorConfig, PicCompressorModel, training
from pic_compressor.model.answer_text import AnswerEnd
from pic_compressor.model.decoder.branches import Tree, open_trees, read_trees

from . import test_kernels, tiny

TEXT, QUESTIONS = tiny.text(30), ["Who opened the mill?", "When?", "What was north of the river?"]


def adapt(model, rank=4):
    training.add_answer_adapter(model, rank)
    torch.manual_seed(3)
    with torch.no_grad():
        for up in model.answer_adapter.up:
            up.normal_(std=0.2)
    return model


@pytest.fixture(scope="module")
def adapted(base):
    torch.manual_seed(0)
    return adapt(PicCompressorModel(PicCompressorConfig(base_model=base, segment_size=24, lora_rank=4)))


def logits(model, context, questions):
    tree = model.question_tree(questions)
    wanted = torch.arange(sum(map(len, tree.branches)))
    states = read_trees(model.reader, model.embed, [model.layout.context(context)], [tree], wanted)
    return model.reader.logits(states).split(list(map(len, tree.branches)))


def peft_twin(model, folder):
    model.save_pretrained(folder)
    return PeftModel.from_pretrained(copy.deepcopy(model.decoder), folder / "answer_adapter", is_trainable=True)


def prompt_ids(model, question):
    tree = model.question_tree([question])
    return model.layout.sink + model.layout.ids(TEXT) + tree.stem + tree.branches[0]


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("gradients", [False, True])
def test_it_equals_pefts_activated_lora(adapted, tmp_path, count, gradients):
    twin = peft_twin(adapted, tmp_path)
    with torch.set_grad_enabled(gradients):
        ours = logits(adapted, TEXT, QUESTIONS[:count])
    theirs = [twin(input_ids=torch.tensor([prompt_ids(adapted, q)])).logits[0] for q in QUESTIONS[:count]]
    for mine, whole in zip(ours, theirs, strict=True):
        assert_close(mine, whole[-len(mine) :], atol=2e-4, rtol=2e-4)
    plain = adapted.decoder(torch.tensor([prompt_ids(adapted, QUESTIONS[0])])).logits[0, -1]
    assert (plain - ours[0][-1]).abs().max() > 0.1
    if gradients:
        down = twin.base_model.model.model.layers[0].self_attn.q_proj.lora_A.default.weight
        (mine,) = torch.autograd.grad(sum(x[-1, 5] for x in ours), adapted.answer_adapter.down[0])
        assert_close(mine, torch.autograd.grad(sum(x[-1, 5] for x in theirs), down)[0], atol=1e-3, rtol=1e-3)


def test_memories_generate_and_instructions_are_untouched(base):
    model, ids = tiny.make_model(base), torch.tensor([[5, 6, 7]])

    def outputs():
        memory = model.compress(TEXT)
        said = model.ask("Who?", memory, 8, instruction="Say it."), model.ask("Who?", TEXT, 8, instruction="Say it.")
        return model.fingerprint, memory.slots.tolist(), model(ids, memory=memory).logits.tolist(), said

    before, answer = outputs(), model.ask("Who?", TEXT, 8)
    assert adapt(model).ask("Who?", TEXT, 8) != answer
    assert outputs() == before


def test_a_checkpoint_keeps_its_adapter(adapted, tmp_path):
    adapted.save_pretrained(tmp_path)
    loaded = PicCompressorModel.from_pretrained(tmp_path)
    assert not any(parameter.requires_grad for parameter in loaded.answer_adapter.parameters())
    assert_close(logits(loaded, TEXT, QUESTIONS), logits(adapted, TEXT, QUESTIONS))
    (tmp_path / "answer_adapter" / "adapter_model.safetensors").write_bytes(b"broken")
    with pytest.raises(ValueError, match="damaged"):
        PicCompressorModel.from_pretrained(tmp_path)


def test_threads_with_and_without_the_adapter_do_not_meet(adapted):
    memory = adapted.compress(TEXT)
    calls = [(question, instruction) for question in QUESTIONS for instruction in (None, "Say it.")] * 3
    ask = lambda call: adapted.ask(call[0], memory, 6, instruction=call[1])  # noqa: E731
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(ask, calls)) == list(map(ask, calls))


@pytest.mark.parametrize(("family", "bits"), [("qwen2", None), ("phi3", None), ("llama", 8)])
def test_the_kernels_run_it(family, bits):
    model = adapt(test_kernels.make(family, weight_bits=bits), rank=3)
    assert model.reader.backend
    memory = model.compress(TEXT)
    for questions in (QUESTIONS, QUESTIONS[:1]):
        fast, slow = test_kernels.both_ways(lambda: torch.cat(logits(model, memory, questions)))  # noqa: B023
        assert (fast - slow).norm() / slow.norm() < (0.05 if bits else 1e-4)


def test_trees_with_and_without_it_are_not_mixed(adapted):
    tree, rows = adapted.question_tree(["Who?"]), [adapted.layout.context(TEXT)] * 2
    with pytest.raises(ValueError, match="one batch"):
        open_trees(adapted.reader, adapted.embed, rows, [tree, Tree(tree.stem, tree.branches)])


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"prefix_allowed_tokens_fn": lambda row, ids: [9, 11]}])
def test_an_answer_carries_the_readers_own_probabilities(adapted, tmp_path, options):
    twin, end = peft_twin(adapted, tmp_path), adapted.tokenizer.eos_token_id
    written = []

    def end_after_three(ids, scores):
        written[:] = ids.tolist()
        return scores if ids.shape[1] < 3 else torch.where(torch.arange(scores.shape[1]) == end, 0, -1e9 + 0 * scores)

    if "prefix_allowed_tokens_fn" in options:
        options = {"prefix_allowed_tokens_fn": lambda row, ids: [9, 11] if len(ids) < 3 else [end]}
    answer = adapted.ask(QUESTIONS[0], TEXT, 4, decline=False, logits_processor=[end_after_three], **options)
    ids = next(row for row in written if adapted.layout.text(row).strip() == answer)
    scores = twin(input_ids=torch.tensor([prompt_ids(adapted, QUESTIONS[0]) + ids])).logits[0, -4:].log_softmax(-1)
    assert answer.log_probability == pytest.approx(scores[range(4), [*ids, end]].sum().item(), abs=1e-3)
    assert math.log(answer.decline_probability) == pytest.approx(scores[0, end].item(), abs=1e-3)
    assert not answer.is_cut and not answer.declined


def test_it_declines_above_the_threshold_unless_told_to_answer(adapted, monkeypatch):
    (answers,) = adapted.ask_many([QUESTIONS], [TEXT], 3)
    assert all(answer.is_cut and not answer.declined for answer in answers)
    low, middle, high = sorted(answer.decline_probability for answer in answers)
    monkeypatch.setattr(adapted.config, "decline_threshold", (middle + high) / 2)
    (again,) = adapted.ask_many([QUESTIONS], [TEXT], 3)
    assert again == ["" if answer.decline_probability == high else answer for answer in answers]
    assert [answer.declined for answer in again] == [not answer.is_cut for answer in again]
    assert adapted.ask_many([QUESTIONS], [TEXT], 3, decline=False) == [answers]
    assert vars(pickle.loads(pickle.dumps(answers[0]))) == vars(answers[0])


@pytest.mark.parametrize(
    ("written", "answer"),
    [
        ('grep -r "error" /var/log". It searches "all"', 'grep -r "error" /var/log'),
        ('Bergen".\nMore', "Bergen"),
        ('Bergen" because it says "dawn".', "Bergen"),
        ('Bergen," it says', "Bergen,"),
        ('1987".', "1987"),
        ('1987" as the text says "built in 1987".', "1987"),
        ('1987"', "1987"),
        ('a 27" monitor".', 'a 27" monitor'),
        ('{"a": "b", "c": ""}".', '{"a": "b", "c": ""}'),
        ('"Hey Jude"". Next', '"Hey Jude"'),
        ('print("a \\" b")".', 'print("a \\" b")'),
        ('name="x"".', 'name="x"'),
    ],
)
def test_a_quoted_answer_ends_at_its_own_closing_quote(written, answer):
    end = AnswerEnd("".join, None, is_quoted=True)
    steps = (end.split(list(written[:length])) for length in range(1, len(written) + 1))
    assert next((text for text, has_ended in steps if has_ended), end.split(list(written))[0]) == answer
