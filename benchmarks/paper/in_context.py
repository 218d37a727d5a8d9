"""In-context learning on GSM8K: solved problems as earlier turns of a chat, read as text, as memory, or not at all."""

import random
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from tqdm.auto import tqdm

from pic_compressor import PicCompressorModel
from pic_compressor.data import Question, load_passages
from pic_compressor.evaluation.report import Scores, summarize
from pic_compressor.model.attention.cache import Part
from pic_compressor.model.decoder.branches import Tree, open_trees
from pic_compressor.model.inputs.segments import count_slots
from pic_compressor.training.losses import token_losses

SHOTS = 4
GROUP = 20  # problems that share one draw of demonstrations
MAX_NEW_TOKENS = 192
RATIOS = (4, 16)
READS = ("full_text", *(f"memory {ratio}" for ratio in RATIOS), "truncation")  # each beside no demonstrations
CALCULATOR_NOTE = re.compile(r"<<.*?>>")
NUMBER = re.compile(r"-?\d+(?:\.\d+)?")


def load_problems(source: str, split: str) -> list[Question]:
    problems = [passage.questions[0] for passage in load_passages(source, split, "question", answers="answer")]
    return [Question(problem.text, [CALCULATOR_NOTE.sub("", problem.answers[0])]) for problem in problems]


def final_number(solution: str) -> float | None:
    """The first number after GSM8K's ####, or else the last one, so that a reply in another style can be right."""
    before, _, after = solution.replace(",", "").partition("####")
    numbers = NUMBER.findall(after)[:1] or NUMBER.findall(before)[-1:]
    return float(numbers[0]) if numbers else None


def contexts(model: PicCompressorModel, solved: list[Question]) -> dict[str, list[Part]]:
    pairs = ((("user", problem.text), ("assistant", problem.answers[0])) for problem in solved)
    turns = model.layout.turns([{"role": role, "content": content} for pair in pairs for role, content in pair])
    memories = model.compressor.compress(
        [turns] * len(RATIOS), [count_slots(len(turns.ids), ratio, None) for ratio in RATIOS]
    )
    return {
        "full_text": [turns.ids],
        **{f"memory {ratio}": [memory] for ratio, memory in zip(RATIOS, memories, strict=True)},
        "truncation": [turns.ids[-len(memories[0]) :]],
        "no_context": [],
    }


@torch.no_grad()
def measure(
    model: PicCompressorModel, train: str, test: str, count: int, reads: Sequence[str] = READS
) -> dict[str, Any]:
    rng, layout = random.Random(0), model.layout
    problems, solved = rng.sample(load_problems(test, "test"), count), load_problems(train, "train")
    scores: dict[str, Scores] = defaultdict(lambda: defaultdict(list))
    for at in tqdm(range(0, count, GROUP), desc="Groups of problems"):
        group = problems[at : at + GROUP]
        prompts = [layout.ids(problem.text) + layout.turn_end for problem in group]
        solutions = [[*layout.ids(problem.answers[0]), model.tokenizer.eos_token_id] for problem in group]
        whole = Tree([], [prompt + solution[:-1] for prompt, solution in zip(prompts, solutions, strict=True)])
        parts = contexts(model, rng.sample(solved, SHOTS))
        for name in (*reads, "no_context"):
            context = [[layout.sink, *parts[name]]]
            replies = map(layout.text, model.continue_trees(context, [Tree([], prompts)], MAX_NEW_TOKENS))
            last = model.reader.read(*open_trees(model.reader, model.embed, context, [whole]))
            read = zip(group, replies, solutions, last.split(list(map(len, whole.branches))), strict=True)
            for problem, reply, solution, states in read:
                losses = token_losses(model.reader, states[-len(solution) :], model.reader.tensor(solution))
                scores[name]["loss"].append(losses.tolist())
                scores[name]["accuracy"].append([100.0 * (final_number(reply) == final_number(problem.answers[0]))])
                scores[name]["format"].append([100.0 * ("####" in reply)])
    for own in scores.values():
        paired = zip(own["loss"], scores["no_context"]["loss"], strict=True)
        own["gain"] = [[b - a for a, b in zip(*pair, strict=True)] for pair in paired]
    return {"problems": count, "conditions": summarize(scores)}
