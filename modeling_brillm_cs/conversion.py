"""From the files of BriLLM 0.5 to a whole checkpoint: weights, tokenizer and card."""

import re
from pathlib import Path
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from _brillm_pic.runs import naming_failed_writes

from .brillm_format import File, read_vocabulary
from .card import write_card
from .modeling_brillm_cs import BrillmCsForCausalLM
from .training.tokenizer import as_pretrained

UNKNOWN, PAD = "<unk>", "[PAD]"
SPECIAL = re.compile(r"<\w+>|\[\w+\]")


def brillm_tokenizer(vocabulary: File, tokenizer: File | None = None) -> PreTrainedTokenizerFast:
    """The tokenizer of a BriLLM model. The token that its authors pad texts with also stands between documents.

    Args:
        vocabulary: Its JSON file of tokens and their numbers.
        tokenizer: The JSON file of its subword tokenizer. Without one, each character is a token.

    Example:
        >>> tokenizer = brillm_tokenizer("vocab_wiki_4k_en.json", "wiki_bpe_tokenizer_4000_bytelevel.json")
    """
    tokens = read_vocabulary(vocabulary)
    if tokenizer is None:
        if word := next((token for token in tokens if len(token) > 1 and not SPECIAL.fullmatch(token)), None):
            raise ValueError(f"{vocabulary} has subwords, such as {word!r}, so its tokenizer's file is needed too.")
        # If no node stands for unknown characters, they get an id that the model refuses.
        tokens = {UNKNOWN: len(tokens)} | {token or UNKNOWN: number for token, number in tokens.items()}
        backend = Tokenizer(models.WordLevel(tokens, unk_token=UNKNOWN))
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.Split(Regex(r"[\s\S]"), "isolated"), decoders.Fuse()
    else:
        content = Path(tokenizer).read_bytes()
        try:
            backend = Tokenizer.from_buffer(content)
        except ValueError as error:
            raise ValueError(f"{tokenizer} is not a tokenizer's file: {error}") from error
        if backend.get_vocab() != tokens:
            raise ValueError(f"{tokenizer} and {vocabulary} do not hold the same tokens with the same numbers.")
    padding = PAD if PAD in tokens else UNKNOWN
    return as_pretrained(backend, pad_token=padding, eos_token=padding)


def convert(
    weights: File,
    vocabulary: File,
    output_dir: File,
    edges: File | None = None,
    tokenizer: File | None = None,
    **settings: Any,
) -> BrillmCsForCausalLM:
    """Write a checkpoint to an empty folder. The arguments are those of `from_brillm` and `brillm_tokenizer`.

    Example:
        >>> convert("model_zh.bin", "vocab_wiki_4k.json", "brillm-zh", edges="word_frequency.json")
    """
    folder = Path(output_dir)
    if folder.exists() and any(folder.iterdir()):
        raise ValueError(f"{folder} is not empty. Choose another output_dir.")
    converted_tokenizer = brillm_tokenizer(vocabulary, tokenizer)
    model = BrillmCsForCausalLM.from_brillm(weights, vocabulary, edges, **settings)
    with naming_failed_writes(folder):
        model.save_pretrained(folder)
        converted_tokenizer.save_pretrained(folder)
        write_card(model, folder, folder.absolute().name)
    return model
