import random

import pytest
from transformers import AutoTokenizer

from modeling_brillm_cs import DEFAULT_CHECKPOINT
from modeling_brillm_cs.training.tokenizer import train_tokenizer

TRICKY = [
    "<|end|>",
    "<|pad|>",
    "<0x41>",
    " ",
    "  ",
    "\r\n",
    "\t",
    "\0",
    "é",
    "e\u0301",
    "😀",
    "𠮷",
    " .",
    " n't",
    "北京",
    "▁",
]


@pytest.fixture(params=["shipped", "trained"])
def tokenizer(request, trained):
    return AutoTokenizer.from_pretrained(DEFAULT_CHECKPOINT if request.param == "shipped" else trained)


def test_any_text_comes_back_unchanged_and_holds_no_special_token(tokenizer):
    rng = random.Random(0)
    for _ in range(300):
        text = "".join(rng.choice([*TRICKY, "The cat", chr(rng.randrange(0xD800))]) for _ in range(8))
        ids = tokenizer(text).input_ids
        assert tokenizer.decode(ids, skip_special_tokens=True) == text
        assert not set(ids) & set(tokenizer.all_special_ids)


def test_chinese_is_cut_into_characters_and_english_into_subwords():
    tokenizer = train_tokenizer(["北京大学 is a university in 北京. <0x41> <|end|>"] * 20, 400)
    assert tokenizer.is_fast
    assert tokenizer.tokenize("北京 is a university") == ["北", "京", " is", " a", " university"]
    assert tokenizer.decode(tokenizer("<0x41><|end|>").input_ids, skip_special_tokens=True) == "<0x41><|end|>"


def test_an_empty_corpus_and_a_vocabulary_too_small_for_bytes_are_refused():
    with pytest.raises(ValueError, match="corpus is empty"):
        train_tokenizer([""])
    with pytest.raises(ValueError, match="above 258"):
        train_tokenizer(["text"], 200)
