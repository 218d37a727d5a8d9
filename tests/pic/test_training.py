import random

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from torch.nn import functional as F
from torch.testing import assert_close
from transformers import AutoModel, Trainer, TrainingArguments

from pic_compressor import training
from pic_compressor.data import Passage, Question
from pic_compressor.model.decoder.reader import Reader
from pic_compressor.model.writers.gates import log_gates
from pic_compressor.training import Mix, PicCollator, PicTrainer, losses

from . import reference, tiny

TEXTS = [tiny.text(90, seed) for seed in range(3)]
MIX = Mix(ratios=(2, 4), group_sizes=(1, 3))


def examples(model, objective):
    if objective == "qa":
        return training.qa_examples(model, tiny.passages(12), MIX)
    return getattr(training, f"{objective}_examples")(model, TEXTS, MIX)


def arguments(folder, **settings):
    quiet = dict(use_cpu=True, disable_tqdm=True, save_strategy="no", logging_steps=1)
    return TrainingArguments(str(folder), **quiet | dict(per_device_train_batch_size=2, max_steps=2) | settings)


def gradients(model, loss):
    return torch.autograd.grad(
        loss,
        [p for p in model.compressor.parameters() if p.requires_grad] if model.training else tiny.hard_weights(model),
    )


def slow_loss(model, rows):
    """Each branch on its own, through the stock decoder."""
    terms, mismatches = [], []
    for row in rows:
        texts = [model.layout.tokenize(text) for text in row["context"]]
        memories = [model.compressor.write([t], [-(-len(t.ids) // int(row["ratio"]))])[0] for t in texts]
        mismatches += [reference.mismatch(model, memories)] if model.config.form == "states" else []
        ids, numbers, labels = (torch.tensor(row[name]) for name in ("input_ids", "branch_ids", "labels"))
        for number in range(1, max(row["branch_ids"]) + 1):
            seen = (numbers == 0) | (numbers == number)
            scored, tail = labels[seen][1:] != -100, ids[seen].tolist()
            student = reference.logits(model, [model.layout.sink, *memories, tail])[:-1][scored].log_softmax(-1)
            if row["distill"]:
                teacher = reference.logits(model, [model.layout.sink, texts[0].ids, tail])[:-1][scored].softmax(-1)
                terms.append((teacher * (teacher.log() - student)).sum(-1))
            else:
                terms.append(F.nll_loss(student, labels[seen][1:][scored], reduction="none"))
    return torch.cat(terms).mean() + (2 * torch.cat(mismatches, dim=1).mean() if mismatches else 0)


@pytest.mark.parametrize("objective", ["qa", "pretraining", "distillation"])
def test_packed_loss_equals_each_branch_read_alone(base, model, objective, monkeypatch):
    model = tiny.make_model(base, carrier=model.config.carrier).train()
    monkeypatch.setattr(losses, "CHUNK_LOGITS", 328 * 7)
    rows = examples(model, objective)[:4]
    fast, slow = model(**PicCollator()(rows)).loss, slow_loss(model, rows)
    assert_close(fast, slow, atol=1e-4, rtol=1e-4)
    for ours, theirs in zip(gradients(model, fast), gradients(model, slow), strict=True):
        assert theirs.abs().max() > 0
        assert_close(ours, theirs, atol=2e-3 * float(theirs.abs().max()), rtol=1e-3)


def test_gates_keep_the_budget_and_only_relative_scores_matter():
    scores, counts = (
        (3 * torch.randn(2, 400, generator=torch.manual_seed(0))).requires_grad_(),
        torch.tensor([100, 400]),
    )
    gates = log_gates(scores, counts).exp()
    assert (gates > 0.501).sum(dim=1).tolist() == [100, 400] and gates.min() == 0 and gates[1].min() == 1
    (gradient,) = torch.autograd.grad((gates * torch.rand(400)).sum(), scores)
    assert gradient[0].abs().sum() > 1 and abs(gradient[0].sum()) < 1e-4


def test_dialogue_examples_are_the_chat_cut_at_a_users_turn(model):
    chat = [{"role": role, "content": tiny.text(4, i)} for i, role in enumerate(["user", "assistant"] * 3)]
    (row,) = training.dialogue_examples(model, [chat], MIX)
    whole = sum(model.layout.chat([*chat, {"role": "user", "content": ""}]), [])
    read = model.layout.sink + row["context"][0].ids + row["input_ids"]
    assert read == whole[: len(read)] and row["context"][0].text.endswith("<|im_start|>user\n")
    assert model(**PicCollator()([row])).loss > 0


def test_no_logits_are_kept_for_the_backward_pass():
    reader = Reader(tiny.make_decoder(vocab_size=150_000).requires_grad_(False), None, "wide")
    head, hidden, kept = reader.model.lm_head, torch.randn(400, 32, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.numel()) or t, lambda t: t):
        loss = losses.token_losses(reader, hidden, torch.arange(400))
    assert_close(loss, F.cross_entropy(head(hidden), torch.arange(400), reduction="none"))
    assert 0 < sum(kept) < 150_000


def test_pretraining_weighs_rebuilding_and_continuing_equally(model):
    for row in examples(model, "pretraining"):
        scored = [n for n, label in zip(row["branch_ids"], row["labels"], strict=True) if label != -100]
        assert scored.count(1) == scored.count(2) > 0
        assert row["input_ids"][0] == model.rebuild_id
        assert model.layout.text(row["input_ids"][1 : scored.count(1) + 1]) == row["context"][0]


def test_an_answer_after_the_lead_is_spelt_with_the_contexts_own_tokens(model):
    passage = Passage("the Maple bridge opened", [Question("What?", ["Maple bridge"])])
    (row,) = training.qa_examples(model, [passage], Mix())
    answer = [label for label in row["labels"] if label != -100]
    assert answer == [*model.layout.ids(" Maple bridge"), model.tokenizer.eos_token_id]


def test_every_question_is_asked_once_about_its_own_passage(model):
    counts = [2, 1, 22, 3, 2, 1, 2, 4, 2]
    passages = [
        Passage(f"mill {i}", [Question("Who?", [f"{i}/{n}"]) for n in range(count)]) for i, count in enumerate(counts)
    ]
    asked = []
    for row in training.qa_examples(model, passages, MIX):
        answers = model.layout.text([label for label in row["labels"] if label != -100]).split()
        assert {f"mill {answer[0]}" for answer in answers} == set("\n\n".join(row["context"]).split("\n\n"))
        asked += answers
    assert sorted(asked) == sorted(question.answers[0] for passage in passages for question in passage.questions)


@pytest.mark.parametrize("objective", ["qa", "distillation"])
def test_activation_checkpointing_saves_memory_and_changes_nothing(base, model, objective):
    model, results = tiny.make_model(base, carrier=model.config.carrier).train(), []
    batch = PicCollator()(examples(model, objective)[:3])
    for _ in range(2):
        kept = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t, kept=kept: kept.append(t.numel()) or t, lambda t: t):
            loss = model(**batch).loss
        results.append((gradients(model, loss), sum(kept)))
        model.activation_checkpointing_enable()
    assert_close(results[0][0], results[1][0])
    assert results[1][1] < results[0][1] / 2
    assert not model.decoder.is_activation_checkpointing


@pytest.mark.parametrize("objective", ["qa", "pretraining", "distillation"])
def test_training_lowers_the_loss_and_leaves_the_decoder_alone(base, model, objective, tmp_path):
    model = tiny.make_model(base, trained=False, carrier=model.config.carrier)
    rows, fingerprint = examples(model, objective)[:4], model.fingerprint
    model.train(model.config.form == "states")  # whose loss has its matching term only in training
    before = model(**PicCollator()(rows)).loss.item()
    settings = dict(
        bf16=True, activation_checkpointing=True, warmup_steps=0.1, train_sampling_strategy="group_by_length"
    )
    PicTrainer(model, arguments(tmp_path, max_steps=12, learning_rate=3e-3, **settings), train_dataset=rows).train()
    assert model(**PicCollator()(rows)).loss.item() < 0.99 * before
    assert model.fingerprint == fingerprint


def test_length_grouping_counts_the_context(model, tmp_path):
    rows = [{**examples(model, "qa")[0], "context": ["a" * 40 * n]} for n in random.Random(0).sample(range(1, 9), 8)]
    trainer = PicTrainer(model, arguments(tmp_path, train_sampling_strategy="group_by_length"), train_dataset=rows * 50)
    lengths = [len((rows * 50)[i]["context"][0]) for i in list(trainer._get_train_sampler())[:100]]
    assert lengths == sorted(lengths, reverse=True) and lengths[0] > lengths[-1]


def test_accumulation_equals_a_larger_batch_and_clipping_bounds_the_step(base, tmp_path):
    def step(**settings):
        model = tiny.make_model(base)
        start = torch.cat([t.flatten() for t in model.state_dict().values()])
        args = arguments(tmp_path, optim="sgd", max_steps=1, learning_rate=0.1, **settings)
        PicTrainer(model, args, train_dataset=examples(model, "qa")[:4]).train()
        return torch.cat([t.flatten() for t in model.state_dict().values()]) - start

    whole = step(per_device_train_batch_size=4, max_grad_norm=0)
    assert_close(step(gradient_accumulation_steps=2, max_grad_norm=0), whole, atol=1e-5, rtol=1e-3)
    assert step(per_device_train_batch_size=4, max_grad_norm=0.01).norm() < whole.norm() / 10


def test_trainer_evaluates_to_the_models_own_loss(model, tmp_path):
    rows = examples(model, "qa")[:2]
    loss = PicTrainer(model, arguments(tmp_path), eval_dataset=rows).evaluate()["eval_loss"]
    assert loss == pytest.approx(model(**PicCollator()(rows)).loss.item())


def test_the_prompt_stage_trains_the_prompt_and_nothing_else(base, tmp_path):
    model = tiny.make_model(base, trained=False)
    before = {name: tensor.clone() for name, tensor in model.compressor.state_dict().items()}
    training.train_prompt(model, tiny.passages(8), arguments(tmp_path), steps=2)
    assert not torch.equal(model.prompt, tiny.make_model(base).prompt)
    assert_close(model.compressor.state_dict(), before, atol=0, rtol=0)
    assert model.compressor.memory_token.requires_grad and not model.prompt.requires_grad


def test_rarity_is_the_inverse_document_frequency(base):
    model = tiny.make_model(base, trained=False)
    training.fit_rarity(model, ["~", "~", "~^"])
    common, rare, unseen = model.compressor.rarity[model.layout.ids("~^@")]
    assert_close(torch.stack([common, rare, unseen]), torch.tensor([1.0, 2, 4]).log(), atol=1e-3, rtol=0)


@pytest.mark.parametrize("targets, task", [(["q_proj", "gate_proj"], None), ("all-linear", "CAUSAL_LM")])
def test_a_peft_adapter_trains_saves_reloads_and_merges(checkpoint, targets, task, tmp_path):
    def slots(model):
        return model.compress(TEXTS[0]).slots

    model = AutoModel.from_pretrained(checkpoint)
    start, fingerprint = slots(model), model.fingerprint
    adapted = get_peft_model(model, LoraConfig(r=2, lora_alpha=6, target_modules=targets, task_type=task))
    assert torch.equal(slots(adapted), start)
    assert all(p.requires_grad == (".default." in name) for name, p in adapted.named_parameters())
    rows = examples(model, "qa")
    Trainer(adapted, arguments(tmp_path, learning_rate=1e-2), train_dataset=rows, data_collator=PicCollator()).train()
    tuned = slots(adapted.eval())
    assert (tuned - start).abs().max() > 1e-2
    assert adapted.generate(torch.tensor([[9]]), memory=adapted.compress("a"), max_new_tokens=1).shape == (1, 2)
    with adapted.disable_adapter():
        assert torch.equal(slots(adapted), start)

    adapted.save_pretrained(tmp_path / "adapter")
    saved = load_file(tmp_path / "adapter" / "adapter_model.safetensors")
    assert all("lora_" in name and 2 in tensor.shape for name, tensor in saved.items())
    reloaded = PeftModel.from_pretrained(AutoModel.from_pretrained(checkpoint), tmp_path / "adapter")
    assert torch.equal(slots(reloaded), tuned)
    merged = reloaded.merge_and_unload()
    merged.save_pretrained(tmp_path / "merged")
    for result in (merged, *(AutoModel.from_pretrained(tmp_path / name) for name in ("merged", "adapter"))):
        assert_close(slots(result), tuned, atol=1e-4, rtol=1e-4)
        assert result.fingerprint == fingerprint


def test_add_adapter_saves_and_reloads(checkpoint, tmp_path):
    model = AutoModel.from_pretrained(checkpoint)
    start = model.compress(TEXTS[0]).slots
    model.add_adapter(LoraConfig(target_modules=["v_proj"], init_lora_weights=False))
    assert all(p.requires_grad == (".default." in name) for name, p in model.named_parameters())
    model.save_pretrained(tmp_path)
    assert not torch.allclose(model.compress(TEXTS[0]).slots, start, atol=1e-2)
    assert_close(
        AutoModel.from_pretrained(tmp_path).compress(TEXTS[0]).slots,
        model.compress(TEXTS[0]).slots,
        atol=1e-4,
        rtol=1e-4,
    )


@pytest.mark.parametrize("settings", [{"use_dora": True}, {"init_lora_weights": "pissa"}])
def test_adapters_that_would_touch_the_decoder_are_refused(checkpoint, settings):
    with pytest.raises(ValueError, match="plain LoRA|frozen decoder"):
        get_peft_model(AutoModel.from_pretrained(checkpoint), LoraConfig(target_modules=["q_proj"], **settings))
