"""Generated documents that hold exact strings, which no model can know or guess."""

import random
import string
from collections.abc import Callable
from dataclasses import dataclass

ITEM_WORDS = "pump valve boiler ladder lantern compressor generator cable winch crane furnace turbine filter gasket"
ITEMS = ITEM_WORDS.split()
REMARKS = (
    "It arrived a week later than planned.",
    "Nobody has reported a fault with it so far.",
    "The workshop checked it on the day it came.",
    "It is kept in the shed behind the main office.",
    "The supplier has promised to send a spare.",
)
STRINGS_EACH = 4


@dataclass
class Fact:
    cue: str  # what stands just before the string
    value: str
    rest: str
    question: str


def identifier(item: str, rng: random.Random) -> Fact:
    first, last = ("".join(rng.choices(string.ascii_uppercase, k=2)) for _ in range(2))
    value, rest = f"{first}-{rng.randrange(10**4, 10**5)}-{last}", f". {rng.choice(REMARKS)} "
    return Fact(f"The serial number of the {item} is", value, rest, f"What is the serial number of the {item}?")


def amount(item: str, rng: random.Random) -> Fact:
    value, rest = f"${rng.randrange(10**5, 10**7) / 100:,.2f}", f" in all. {rng.choice(REMARKS)} "
    return Fact(f"The {item} cost", value, rest, f"How much did the {item} cost?")


def code(item: str, rng: random.Random) -> Fact:
    function = f"{rng.choice(('read', 'load', 'probe', 'reset'))}_{rng.choice(('level', 'state', 'flow', 'heat'))}"
    value = f"{function}(port={rng.randrange(1024, 9999)}, retries={rng.randrange(1, 9)})"
    return Fact(f"{item} =", value, f"\nif {item} is None:\n    raise SystemExit(1)\n", f"What is {item} set to?")


def table_cell(item: str, rng: random.Random) -> Fact:
    rest = f" | {rng.choice(('north', 'south', 'east', 'west'))} shed | {rng.randrange(1990, 2025)} |\n"
    return Fact(f"| {item} |", str(rng.randrange(100, 10**4)), rest, f"What is the quantity for the {item}?")


KINDS: dict[str, tuple[str, Callable[[str, random.Random], Fact]]] = {  # a document's opening, and its facts
    "identifiers": ("These notes list the equipment of the harbour works. ", identifier),
    "amounts": ("These notes list what the harbour works bought last year. ", amount),
    "code": ("# Checks the equipment of the harbour works.\n", code),
    "table cells": ("| Item | Quantity | Place | Bought |\n| --- | --- | --- | --- |\n", table_cell),
}


def document(kind: str, rng: random.Random) -> tuple[str, list[Fact]]:
    opening, make = KINDS[kind]
    facts = [make(item, rng) for item in rng.sample(ITEMS, STRINGS_EACH)]
    return opening + "".join(f"{fact.cue} {fact.value}{fact.rest}" for fact in facts).strip(), facts
