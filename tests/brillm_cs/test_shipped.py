"""The two checkpoints that come with the package."""

import re
from pathlib import Path

import pytest
import torch
import yaml
from transformers import pipeline

import modeling_brillm_cs
from modeling_brillm_cs.card import fingerprint, write_card
from modeling_brillm_cs.cli import main

ROOT = Path(__file__).parents[2]
NAMES = {"zh": "DEFAULT_CHECKPOINT", "en": "ENGLISH_CHECKPOINT"}
# Written for this test.
TEXTS = {
    "zh": "长江是中国最长的河流，流经多个省份，最后在上海注入东海。长江流域人口众多，是中国重要的经济地区。",
    "en": "The river flows through several provinces before it reaches the sea. Many people live along the river.",
}
ENDINGS = {"zh": ("中华人民", "共和国"), "en": ("He moved to the United States of", " America")}


@pytest.fixture(scope="module", params=NAMES)
def language(request):
    return request.param


@pytest.fixture(scope="module")
def generator(language):
    return pipeline("text-generation", getattr(modeling_brillm_cs, NAMES[language]))


def repeated_share(ids):
    """Of pairs of tokens. Wikipedia's own is about 0.15 at this length."""
    return 1 - len(set(zip(ids, ids[1:], strict=False))) / (len(ids) - 1)


def test_it_is_small_and_is_what_its_recipe_and_card_describe(language, generator, tmp_path):
    model, name = generator.model, f"brillm-cs-wiki-{language}"
    assert sum(file.stat().st_size for file in Path(model.name_or_path).iterdir()) < 20_000_000
    assert fingerprint(model) == model.config.run["fingerprint"]
    recorded = {**model.config.to_dict(), **model.config.run["recipe"]}
    recipe = yaml.safe_load((ROOT / "recipes" / f"{name}.yaml").read_bytes())
    assert {key for key, value in recipe.items() if recorded.get(key) != value} == {
        "data_name", "data_license", "model_license", "language", "example_prompt",
    }  # fmt: skip
    write_card(model, tmp_path, name, shipped=NAMES[language])
    assert (ROOT / "model_cards" / f"{name}.md").read_text() == (tmp_path / "README.md").read_text()


def test_the_cards_snippet_runs(language, generator, capsys):
    exec(re.search("```python\n(.*?)```", Path(generator.model.name_or_path, "README.md").read_text(), re.S)[1])
    prompt, printed = generator.model.config.run["example_prompt"], capsys.readouterr().out.strip()
    assert printed.startswith(prompt) and printed != prompt


@torch.no_grad()
def test_it_reads_its_language(language, generator, backend):
    model, ids = generator.model, generator.tokenizer(TEXTS[language], return_tensors="pt").input_ids
    bigrams = -model.network.graph.tables()[1].of(ids[0, :-1], ids[0, 1:]).log().mean()
    assert model(ids, labels=ids).loss < bigrams - 0.5
    prompt, ending = ENDINGS[language]
    assert generator(prompt, do_sample=False, max_new_tokens=3)[0]["generated_text"].startswith(prompt + ending)


@torch.no_grad()
def test_a_pair_that_was_seen_once_is_likely_again_however_rare_its_tokens(language, generator):
    model, text = generator.model, generator.tokenizer(TEXTS[language]).input_ids
    frequencies = model.network.graph.tables()[1].totals
    pairs = frequencies.masked_fill(frequencies < 200, 2**30).argsort(stable=True)[:32].view(-1, 2)
    rows = torch.cat([pairs, torch.tensor(text).expand(len(pairs), -1), pairs[:, :1]], dim=1)
    chances = model(rows, logits_to_keep=1).logits[:, 0].gather(1, pairs[:, 1:]).exp()
    assert chances.median() > 0.05


def test_default_text_does_not_loop(language, generator, capsys):
    model, tokenizer, prompt = generator.model, generator.tokenizer, generator.model.config.run["example_prompt"]
    inputs = {**tokenizer(prompt, return_tensors="pt"), "max_new_tokens": 200}
    unchecked = model.generate(**inputs, repetition_penalty=1.0, no_repeat_ngram_size=0)
    assert repeated_share(unchecked[0].tolist()) > 0.6
    torch.manual_seed(0)
    main(["generate", prompt, f"--model={language}", "--seed=0"])
    texts = (
        tokenizer.decode(model.generate(**inputs)[0]),
        generator(prompt)[0]["generated_text"],
        capsys.readouterr().out,
    )
    for ids in tokenizer(list(texts)).input_ids:
        assert len(ids) > 30 and repeated_share(ids) < 0.35
