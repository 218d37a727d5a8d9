"""Refuses a prompt that the decoder's window cannot hold, and says what would fit."""

import math
from collections.abc import Sequence

from ..inputs.layout import Part
from ..memory.memory import Memory


def check_window(window: int, context: Sequence[Part], reserved: int) -> None:
    """`context` is what could be compressed further; `reserved` counts the rest, new tokens included."""
    sizes = [(len(part), part.num_tokens if isinstance(part, Memory) else len(part)) for part in context]
    check_sizes(window, sizes, reserved)


def check_sizes(window: int, sizes: Sequence[tuple[int, int]], reserved: int) -> None:
    """As `check_window`, from the (positions, source tokens) of each piece of context."""
    needed = reserved + sum(positions for positions, _ in sizes)
    if needed <= window:
        return
    problem = f"The prompt and the new tokens need {needed:,} positions, and the decoder's window holds {window:,}."
    room = window - reserved - len(sizes) + 1  # each piece rounds its slots up
    if not sizes or room < 1:
        raise ValueError(f"{problem} Shorten the prompt, or ask for fewer new tokens.")
    ratio = math.ceil(sum(tokens for _, tokens in sizes) / room)
    raise ValueError(f"{problem} Compressed at ratio {ratio}, the context would fit.")
