"""Writes cases adapted from RULER that share their contexts, to save compressing a context for every case.

No question is seen while compressing, so one context can hold the needles of many cases. Multi-key needles and chains
of variables are lm-eval's, which needs `pip install wonderwords nltk` and fetches a sentence splitter when imported.
The other needles are in words of their own, so that no case has more look-alikes than it has in RULER.
"""

import argparse
import json
import random
from pathlib import Path
from typing import Any

import numpy as np
from transformers import AutoTokenizer

from pic_compressor import PicCompressorConfig
from pic_compressor.data import load_texts

SINGLE_SUBJECTS = """combination of the iron safe, serial of the harbour pump, telephone of the night ferry,
population of the northern province, price of the crystal chandelier, licence of the delivery van, weight of the granite
statue, catalogue entry of the violin sonata, distance to the second comet, account of the village bakery, password of
the old library, mileage of the steam engine, budget of the new hospital, salary of the opera singer, barcode of the
honey jar, patent of the folding ladder, area of the pine forest, volume of the mountain lake, attendance at the summer
fair, circulation of the evening newspaper, frequency of the radio beacon, age of the amber fossil, debt of the wool
merchant, altitude of the weather balloon, score of the chess champion, harvest of the olive grove"""
PLURAL_SUBJECTS = ("winning lottery tickets", "unpaid garage invoices", "missing museum badges")
KEYS, VALUES, HOPS = 4, 4, 4
TOKENS_FOR_A_VALUE = 12
QUESTION_ROOM = 96  # tokens of the length that are left for the question and the reply

Needles = tuple[list[str], dict[str, Any]]  # sentences to hide in this order, and the case that asks for them


def case(task: str, question: str, prefix: str, answers: list[str]) -> dict[str, Any]:
    asked = {"question": "\n" + question, "answer_prefix": prefix}
    return {"task": task, **asked, "answer": answers, "max_new_tokens": TOKENS_FOR_A_VALUE * len(answers)}


def worded_needles(subject: str, count: int) -> Needles:
    values = list(map(str, random.sample(range(10**6, 10**7), count)))
    task, start, verb = ("Needle", "The", "is") if count == 1 else ("Multi-value", "One of the", "are")
    question = f"What {'is' if count == 1 else 'are all'} the {subject} mentioned in the provided text?"
    prefix = f"The {subject} mentioned in the provided text {verb}"
    return [f"{start} {subject} is: {value}." for value in values], case(task, question, prefix, values)


def keyed_needles(tokenizer: Any) -> tuple[str, list[Needles]]:
    """The words that open a context, and lm-eval's samples without their haystack."""
    from lm_eval.tasks.ruler.niah_utils import TEMPLATE, generate_samples

    kinds = {"type_haystack": "repeat", "type_needle_k": "words", "type_needle_v": "numbers", "template": TEMPLATE}
    found, hay = [], "Hay."
    for sample in generate_samples(hay, tokenizer, max_seq_length=400, num_samples=KEYS, **kinds):
        opening, needle, question = (line for line in sample["input"].splitlines() if line != hay)
        found.append(([needle], case("Multi-key", question, sample["gen_prefix"], sample["outputs"])))
    return opening + "\n", found


def chain() -> Needles:
    from lm_eval.tasks.ruler.vt_utils import CONFIG, generate_chains

    (names,), (statements,) = generate_chains(1, HOPS)
    setting: Any = CONFIG["variable_tracking"]
    fields = {"query": statements[0].split()[-1], "num_v": len(names)}
    question, prefix = setting["template"].splitlines()[-1].format(**fields), setting["answer_prefix"].format(**fields)
    return statements, case("Variables", question, prefix.strip(), names) | {
        "max_new_tokens": setting["tokens_to_generate"]
    }


def context_cases(prose: list[int], tokenizer: Any, length: int) -> list[dict[str, Any]]:
    """The cases of one context, whose haystack starts as the ids `prose` do."""
    from nltk import sent_tokenize

    opening, keyed = keyed_needles(tokenizer)
    single = [worded_needles(" ".join(subject.split()), 1) for subject in SINGLE_SUBJECTS.split(",")]
    hidden = [*single, *keyed, *(worded_needles(subject, VALUES) for subject in PLURAL_SUBJECTS), chain()]
    taken = len(tokenizer.tokenize(" ".join([opening, *(needle for needles, _ in hidden for needle in needles)])))
    sentences = sent_tokenize(tokenizer.decode(prose[: max(0, length - QUESTION_ROOM - taken)]))
    for needles, _ in hidden:
        depths = sorted(random.sample(range(len(sentences) + len(needles)), len(needles)))
        for depth, needle in zip(depths, needles, strict=True):
            sentences.insert(depth, needle)
    return [{"context": opening + " ".join(sentences), **asked} for _, asked in hidden]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="a JSON Lines file")
    parser.add_argument("--data", default="baber/paul_graham_essays", help="the haystack: a file or a Hub dataset id")
    parser.add_argument("--tokenizer", default=PicCompressorConfig.base_model)
    parser.add_argument("--contexts", type=int, default=4)
    parser.add_argument("--length", type=int, default=4096)
    options = parser.parse_args()
    tokenizer, text = AutoTokenizer.from_pretrained(options.tokenizer), " ".join(load_texts(options.data))
    prose = tokenizer.encode(" ".join(text.split()), add_special_tokens=False, verbose=False)
    if len(prose) < options.contexts * options.length:
        parser.error(f"--data has {len(prose):,} tokens, too few for {options.contexts} contexts of that length.")
    random.seed(0)
    np.random.seed(0)
    starts = range(0, options.contexts * options.length, options.length)
    cases = [case for start in starts for case in context_cases(prose[start:], tokenizer, options.length)]
    options.output.write_text("".join(json.dumps(case) + "\n" for case in cases), encoding="utf-8")


if __name__ == "__main__":
    main()
