"""Training examples for images: the memory learns to give the replies that the decoder gives to the whole image."""

import os
import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from tqdm.auto import tqdm

from ..model.decoder.branches import Tree
from ..model.inputs.vision import Picture
from ..model.memory.tensor_file import read_tensors, write_tensors
from ..model.modeling_pic import PicCompressorModel
from .examples import Example, Mix, example

FEATURES_VERSION = 1
REQUESTS = (
    "Describe this image.",
    "Write a short caption for this picture.",
    "Can you describe this image in detail?",
    "What is happening here?",
    "Read out the text in this image.",
)
QUESTIONS = (
    "What is the main subject?",
    "What colour is the main object?",
    "What is in the background?",
    "How many objects are there?",
    "What is on the left?",
    "What is on the right?",
    "Is this indoors or outdoors?",
    "Is there a person?",
    "What is at the top?",
    "What is at the bottom?",
)
REPLY_TOKENS = 56
EACH_EXAMPLE = 4, 1  # questions, and requests


def look_at(model: PicCompressorModel, images: Sequence[Any], folder: str | os.PathLike[str]) -> list[Picture]:
    """The images as pictures, whose vision features are kept in `folder`, so that the tower sees each only once.

    Example:
        >>> pictures = look_at(model, [Image.open(path) for path in paths], "runs/features")
    """
    pictures = []
    for image in tqdm(images, desc="Running the vision tower", delay=3):
        picture: Any = model.layout.tokenize(image)
        file = Path(folder, f"{model.fingerprint[:16]}-{picture.digest[:32]}")
        if file.exists():
            picture.features = [read_tensors(file, "features", FEATURES_VERSION)[0]["features"]]
        else:
            list(picture.look())
            file.parent.mkdir(parents=True, exist_ok=True)
            write_tensors(file, "features", FEATURES_VERSION, ({"features": torch.cat(picture.features)}, {}))
        pictures.append(picture)
    return pictures


@torch.no_grad()
def picture_examples(
    model: PicCompressorModel, pictures: Sequence[Picture], questions: Sequence[Sequence[str]], mix: Mix, each: int = 4
) -> list[Example]:
    """`each` examples of every picture, with some of its `questions` (or general ones) and a request for a description.

    Example:
        >>> examples = picture_examples(model, pictures, [[] for _ in pictures], Mix([8, 32]))
    """
    rng, layout, examples = random.Random(mix.seed), model.layout, []
    for picture, own in zip(tqdm(pictures, desc="Writing replies", delay=3), questions, strict=True):
        tree = model.question_tree(own or QUESTIONS)
        asked = [tree.stem + branch for branch in tree.branches]
        prompts = asked + [layout.ids(request) + layout.turn_end for request in REQUESTS]
        replies = model.continue_trees([layout.context(picture)], [Tree([], prompts)], REPLY_TOKENS)
        # The place after a reply's last token is scored too: there the decoder decides whether to stop.
        branches = [
            (prompt, [*reply, model.tokenizer.eos_token_id]) for prompt, reply in zip(prompts, replies, strict=True)
        ]
        for _ in range(each):
            kinds = zip((branches[: len(asked)], branches[len(asked) :]), EACH_EXAMPLE, strict=True)
            chosen = [branch for kind, count in kinds for branch in rng.sample(kind, min(count, len(kind)))]
            examples.append(example([picture], rng.choice(mix.ratios), [], chosen, distill=True))
    return examples
