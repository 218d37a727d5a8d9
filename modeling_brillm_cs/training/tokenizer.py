"""Trains the tokenizer: characters for Chinese, subwords for spaced scripts, and bytes for whatever is left."""

import json
from collections import Counter
from collections.abc import Sequence

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

PAD, END = "<|pad|>", "<|end|>"
RESERVED = [PAD, END, *(f"<0x{byte:02X}>" for byte in range(256))]
# Merges stay inside a piece. No piece mixes letters with punctuation, so none can spell a reserved token.
PIECES = r" ?[\p{L}\p{M}&&\P{Han}]+|\n+| ?[\p{N}\p{P}]|[\s\S]"
COVERAGE = 0.9999  # Characters rarer than this leave their entries to subwords.


def _alphabet(texts: Sequence[str], room: int) -> list[str]:
    counts: Counter[str] = Counter()
    for text in texts:
        counts.update(text)
    alphabet, missing = [], COVERAGE * counts.total()
    for character, count in counts.most_common(room):
        if missing > 0:
            alphabet.append(character)
            missing -= count
    return alphabet


def train_tokenizer(texts: Sequence[str], vocab_size: int = 4000) -> PreTrainedTokenizerFast:
    """A tokenizer that gives any text back unchanged, and keeps the text of a special token as text.

    Args:
        texts: What it learns its characters and subwords from.
        vocab_size: At most so many entries, of which 258 are bytes and special tokens.

    Example:
        >>> tokenizer = train_tokenizer(read_documents("articles.jsonl"))
    """
    if vocab_size <= len(RESERVED):
        raise ValueError(f"vocab_size must be above {len(RESERVED)}, the entries that bytes and special tokens take.")
    alphabet = _alphabet(texts, vocab_size - len(RESERVED))
    if not alphabet:
        raise ValueError("The corpus is empty: there is no text to train a tokenizer on.")
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(PIECES), "isolated")
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size, special_tokens=RESERVED, initial_alphabet=alphabet, limit_alphabet=len(alphabet)
    )
    tokenizer.train_from_iterator(texts, trainer, length=len(texts))

    # The trainer can only reserve entries as special tokens, and bytes have to be ordinary ones.
    learned = json.loads(tokenizer.to_str())["model"]
    final = Tokenizer(models.BPE(learned["vocab"], [tuple(pair) for pair in learned["merges"]], byte_fallback=True))
    final.pre_tokenizer = tokenizer.pre_tokenizer
    final.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    return as_pretrained(final, PAD, END)


def as_pretrained(tokenizer: Tokenizer, pad_token: str, eos_token: str) -> PreTrainedTokenizerFast:
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        pad_token=pad_token,
        eos_token=eos_token,
        padding_side="left",
        split_special_tokens=True,
        clean_up_tokenization_spaces=False,
        model_input_names=["input_ids", "attention_mask"],
    )
