"""Examples that do not run out: each is made from its number when it is needed, so any process can make any of them."""

import random
from collections.abc import Sequence
from dataclasses import replace

from torch.utils.data import Dataset

from ..data import Passage
from ..model.modeling_pic import PicCompressorModel
from .examples import Example, Mix, distillation_examples, pretraining_examples, qa_examples, quiz_examples
from .quizzes import SENTENCE_GAP, Planter

FROM_TEXT = (quiz_examples, distillation_examples, pretraining_examples)
TOKEN_CHARACTERS = 4
TRIES = 100


class ExampleStream(Dataset[Example]):
    """`length` examples of every objective. A passage that comes round again has other names and digits.

    Args:
        passages: with questions.
        texts: unlabelled, for the other objectives; by default the passages' own.
        mix: as for `qa_examples`.
        shares: of the examples, in the order qa, quiz, distill, pretrain.

    Example:
        >>> examples = ExampleStream(model, passages, articles, Mix([4, 16]), (5, 2, 2, 1), length=1_000_000)
    """

    def __init__(
        self,
        model: PicCompressorModel,
        passages: Sequence[Passage],
        texts: Sequence[str],
        mix: Mix,
        shares: Sequence[float],
        length: int,
    ) -> None:
        if len(shares) != 1 + len(FROM_TEXT) or min(shares) < 0 or not sum(shares) > 0:
            raise ValueError(f"shares are those of qa, quiz, distill and pretrain, from 0 up, not {list(shares)}.")
        self.model, self.passages, self.mix, self.shares, self.length = model, passages, mix, shares, length
        self.texts = texts or [passage.text for passage in passages]
        self.sizes = list(map(len, self.texts))
        self.order = random.Random(mix.seed).sample(range(len(passages)), len(passages))
        self.planter = Planter([passage.text for passage in passages], random.Random())

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> Example:
        if not 0 <= index < self.length:
            raise IndexError(index)
        rng = self.planter.rng = random.Random(f"{self.mix.seed} {index}")
        (kind,), size = rng.choices(range(len(self.shares)), self.shares), rng.choice(self.mix.group_sizes)
        mix = replace(self.mix, group_sizes=[size], seed=rng.getrandbits(32), planted=0)
        if not kind:
            return rng.choice(qa_examples(self.model, self._group(index, size, rng), mix))
        length = (size + 1) * self.model.config.segment_size * TOKEN_CHARACTERS
        for _ in range(TRIES):
            text = random_excerpt(self.texts, self.sizes, length, rng)
            if made := FROM_TEXT[kind - 1](self.model, [text], mix):
                return made[0]
        raise ValueError("The texts are too short to make examples of.")

    def _group(self, index: int, size: int, rng: random.Random) -> list[Passage]:
        turn, place = divmod(index, len(self.order))
        first = self.order[place]
        group = [self.planter.swap(own) if turn else own for own in self.passages[first : first + size]]
        return [self.planter(own) if rng.random() < self.mix.planted else own for own in group]


def random_excerpt(texts: Sequence[str], sizes: Sequence[int], length: int, rng: random.Random) -> str:
    """Up to `length` characters from anywhere in the texts, from the start of a sentence where one is near."""
    (text,) = rng.choices(texts, sizes)
    start = rng.randint(0, max(len(text) - length, 0))
    if start and (gap := SENTENCE_GAP.search(text, start, start + length // TOKEN_CHARACTERS)):
        start = gap.end()
    return text[start : start + length]
