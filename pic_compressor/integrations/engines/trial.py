"""Tells whether an engine runs our decoder, and reads our cells as they are meant."""

from collections.abc import Callable, Mapping

import torch

from ...model.decoder.reader import Reader
from .cells import Cells, check_decoder

TEXT = "The ferry Aurelia was built in 1987. Its captain is Ingrid Solheim."
QUESTION, REPLY = "\n\nWho is the captain?", "The captain is Ingrid Solheim, as the text says."
POSITIONS = 6  # of the reply, at which the likeliest tokens are compared
TOP_TOKENS = 10
TOLERANCE = 0.1  # SmolLM2-135M-Instruct errs by 0.01 in Q8_0 and 0.05 in Q4_0, and its base model by 0.2

# Given what follows the prefix, and the token that is to come next: the likeliest tokens' log-probabilities.
Predictor = Callable[[list[int], int], Mapping[int, float]]


class Trial:
    """A short prefix, which the engine loads as it would a memory, and what the plain decoder predicts after it."""

    @torch.no_grad()
    def __init__(self, reader: Reader) -> None:
        check_decoder(reader)
        reader.load_weights()
        layout = reader.layout
        self.prefix = layout.sink + layout.ids(TEXT)
        self.cells = Cells.of(reader, [self.prefix])
        reply = layout.ids(REPLY)
        self._tail = layout.ids(QUESTION) + layout.turn_end + reply
        self._cuts = sorted({len(self._tail) - len(reply) + len(reply) * at // POSITIONS for at in range(POSITIONS)})
        logits = reader.model(reader.tensor(self.prefix + self._tail)[None], use_cache=False).logits[0]
        self._logprobs = logits[[len(self.prefix) + cut - 1 for cut in self._cuts]].float().log_softmax(dim=1).cpu()

    def error(self, predict: Predictor) -> float:
        """The mean difference in log-probabilities, as a share of how far the likeliest tokens lead the average one."""
        differences, leads = [], []
        for cut, expected in zip(self._cuts, self._logprobs, strict=True):
            top = predict(self._tail[:cut], self._tail[cut])
            if max(top) >= len(expected):
                return torch.inf
            differences.append((torch.tensor(list(top.values())) - expected[list(top)]).abs().mean())
            leads.append(expected.topk(TOP_TOKENS).values.mean() - expected.mean())
        return float(sum(differences) / sum(leads))

    def is_passed(self, predict: Predictor) -> bool:
        """Weights that are rounded to four bits pass."""
        return self.error(predict) <= TOLERANCE
