"""Which n-grams the table and the Count-Sketch count. Plain PyTorch and the kernels both follow these numbers."""

from typing import Any, NamedTuple

# An expert counts what followed the current context of n tokens, among the last so many tokens of the window.
WINDOW_EXPERTS = ((0, 96), (0, None), (1, None), (2, None), (3, None), (5, None))
# Three more count 1-, 2- and 3-grams in the whole document: the window's, plus the tail's.
WINDOW_PARTS = (1, 2, 3)
NUM_EXPERTS = len(WINDOW_EXPERTS) + len(WINDOW_PARTS)
NUM_FEATURES = 4 * NUM_EXPERTS + 1
# A topic scales the model's own prediction by how much commoner each token is in these experts than in the corpus.
TOPIC_PARTS = (0, len(WINDOW_EXPERTS))
NUM_TOPIC_FEATURES = NUM_EXPERTS + 2 + len(TOPIC_PARTS)
LONGEST_CONTEXT = 5
HASH_MULTIPLIER, HASH_MODULUS = 1_103_515_245, 2**31 - 1
EMPTY = -1
LEAST_PROBABILITY = 1e-37


class View(NamedTuple):
    """One count that the sketch keeps: what followed the last `context` tokens, fading by half every `half_life`."""

    context: int
    half_life: int
    haste: int  # A small sketch forgets sooner, and this view so many times sooner than the slowest.
    rows: int
    share: float  # of the sketch's cells


# Stored readers were fitted to these views and to `scramble`, so changing either is a change of format.
SKETCH_VIEWS = (
    View(context=0, half_life=32, haste=16, rows=1, share=0.015),
    View(context=0, half_life=256, haste=4, rows=1, share=0.045),
    View(context=0, half_life=8192, haste=1, rows=1, share=0.07),
    View(context=1, half_life=256, haste=4, rows=2, share=0.06),
    View(context=1, half_life=8192, haste=1, rows=3, share=0.40),
    View(context=2, half_life=8192, haste=1, rows=2, share=0.26),
    View(context=3, half_life=8192, haste=1, rows=2, share=0.15),
)
PAIR_VIEW = 4  # the pairs of the whole document
SKETCH_CONTEXT = max(view.context for view in SKETCH_VIEWS)
NUM_SKETCH_FEATURES = 4 * len(SKETCH_VIEWS) + 2
READER_WIDTH = 24
LEAST_READ_LOG = -16.0  # The reader sees no log-probability below this, as it is fitted on too few.
ONE_AS_BITS = 0x3F800000  # the float32 1.0


def scramble(code: Any, token: Any) -> Any:
    """The hash of a context, with one more token. It takes integers, or tensors of them."""
    code = (code + token + 2) * HASH_MULTIPLIER % HASH_MODULUS
    return (code ^ (code >> 15)) * 48_271 % HASH_MODULUS
