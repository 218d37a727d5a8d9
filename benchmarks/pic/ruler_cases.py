"""Writes cases of RULER's tasks that share their contexts, for a machine on which each context is dear.

No question is seen while compressing, so one context can hold the needles of many cases. They come from lm-eval's
generators, which need `pip install wonderwords nltk` and fetch NLTK's sentence splitter when they are imported.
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

# RULER's single needle resembles nothing else in its context. So each of these is in words of its own.
SUBJECTS = (
    "combination of the iron safe",
    "serial number of the harbour pump",
    "telephone number of the night ferry",
    "population of the northern province",
    "price of the crystal chandelier",
    "licence number of the delivery van",
    "weight of the granite statue",
    "catalogue number of the violin sonata",
    "distance to the second comet",
    "account number of the village bakery",
)
KEYS, MULTI_VALUE_KEYS, VALUES, CHAINS, HOPS = 10, 3, 4, 2, 4
TOKENS_FOR_A_VALUE = 12
EXAMPLE_NOISES = 6
QUESTION_ROOM = 96  # tokens of a context's length that are left for the question and the reply

Needles = tuple[list[str], dict[str, Any]]  # sentences to hide in this order, and the case that asks for them


def case(task: str, question: str, prefix: str, answers: list[str], limit: int) -> dict[str, Any]:
    return {
        "task": task,
        "question": "\n" + question,
        "answer_prefix": prefix,
        "answer": answers,
        "max_new_tokens": limit,
    }


def single_needle(subject: str) -> Needles:
    value = str(random.randrange(10**6, 10**7))
    question = f"What is the {subject} mentioned in the provided text?"
    prefix = f"The {subject} mentioned in the provided text is"
    return [f"The {subject} is: {value}."], case("Needle", question, prefix, [value], TOKENS_FOR_A_VALUE)


def keyed_needles(task: str, count: int, values: int, tokenizer: Any) -> list[Needles]:
    """lm-eval's samples, without their haystack."""
    from lm_eval.tasks.ruler.niah_utils import TEMPLATE, generate_samples

    kinds = {"type_haystack": "repeat", "type_needle_k": "words", "type_needle_v": "numbers", "template": TEMPLATE}
    found, hay = [], "Hay."
    for sample in generate_samples(hay, tokenizer, max_seq_length=400, num_samples=count, num_needle_v=values, **kinds):
        _, *needles, question = (line for line in sample["input"].splitlines() if line != hay)
        limit = values * TOKENS_FOR_A_VALUE
        found.append((needles, case(task, question, sample["gen_prefix"], sample["outputs"], limit)))
    return found


def chain() -> Needles:
    from lm_eval.tasks.ruler.vt_utils import CONFIG, generate_chains

    (names,), (statements,) = generate_chains(1, HOPS)
    setting: Any = CONFIG["variable_tracking"]
    fields = {"query": statements[0].split()[-1], "num_v": len(names)}
    question, prefix = setting["template"].splitlines()[-1].format(**fields), setting["answer_prefix"].format(**fields)
    return statements, case("Variables", question, prefix.strip(), names, setting["tokens_to_generate"])


def opening() -> str:
    """RULER's worked example of tracking variables, and its request to remember the needles."""
    from lm_eval.tasks.ruler.niah_utils import TEMPLATE
    from lm_eval.tasks.ruler.vt_utils import generate_input_output

    example, names = generate_input_output(EXAMPLE_NOISES, 1, HOPS, is_icl=True)
    return f"{example} {' '.join(names)}\n\n{TEMPLATE.splitlines()[0].format(type_needle_v='numbers')}\n"


def context_cases(prose: list[int], tokenizer: Any, length: int) -> list[dict[str, Any]]:
    """The cases of one context, whose haystack starts as the ids `prose` do."""
    from nltk import sent_tokenize

    hidden = [*map(single_needle, SUBJECTS), *keyed_needles("Multi-key", KEYS, 1, tokenizer)]
    hidden += [*keyed_needles("Multi-value", MULTI_VALUE_KEYS, VALUES, tokenizer), *(chain() for _ in range(CHAINS))]
    start = opening()
    taken = len(tokenizer.tokenize(" ".join([start, *(needle for needles, _ in hidden for needle in needles)])))
    sentences = sent_tokenize(tokenizer.decode(prose[: max(0, length - QUESTION_ROOM - taken)]))
    for needles, _ in hidden:
        depths = sorted(random.sample(range(len(sentences) + len(needles)), len(needles)))
        for depth, needle in zip(depths, needles, strict=True):
            sentences.insert(depth, needle)
    return [{"context": start + " ".join(sentences), **asked} for _, asked in hidden]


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
