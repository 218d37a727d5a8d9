"""Pictures with known contents, which share no fonts, words or layouts with those that the package trains on."""

import io
import random
import textwrap
from dataclasses import dataclass
from typing import Any

from matplotlib.figure import Figure
from PIL import Image

DISHES = ("Espresso", "Waffle", "Omelette", "Smoothie", "Bagel", "Noodles", "Brownie", "Salad", "Burrito", "Cider")
TOWNS = ("Austin", "Geneva", "Madrid", "Seoul", "Dublin", "Toronto", "Vienna", "Mumbai", "Havana")
SPORTS = ("Tennis", "Rugby", "Golf", "Hockey", "Rowing", "Judo", "Cycling")
DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday")
FILLER = (
    "We are grateful for your patience while the work goes on.",
    "Please keep this letter with your other papers.",
    "Nothing in it changes the terms that you agreed to.",
    "Our staff will be glad to help if anything is unclear.",
    "Notices will also be put up in the entrance hall.",
    "Bicycles should not be left on the stairs during this time.",
    "Some noise cannot be avoided, and we apologise for it.",
)
# Model-labelled. The photographs come with scikit-image, in the public domain or under CC0. Any listed answer is right.
PHOTOS = {
    "astronaut": {
        "What colour is her suit?": "orange",
        "Which country's flag is shown?": "usa|united states|american|america|us",
        "What is her job?": "astronaut",
        "What is the model behind her?": "shuttle|rocket|spaceship",
        "What is the round black object in front?": "helmet",
    },
    "camera": {
        "What is the man looking through?": "camera",
        "What does the camera stand on?": "tripod",
        "What is the man wearing?": "coat|jacket",
        "What covers the ground?": "grass",
        "What is on the horizon?": "buildings|building|city|skyline",
    },
    "chelsea": {
        "What animal is this?": "cat",
        "What colour are its eyes?": "green|yellow",
        "Which part of the animal is shown?": "face|head",
        "What colour is its nose?": "pink|brown|orange|red",
    },
    "coffee": {
        "What drink is this?": "coffee|espresso",
        "What lies beside the cup?": "spoon",
        "What colour is the saucer?": "red|brown",
        "What is the table made of?": "wood|wooden",
    },
    "coins": {
        "What are these objects?": "coins|coin",
        "What shape are they?": "round|circle|circular|circles",
        "How many rows are there?": "4|four",
        "What colour is the background?": "black|grey|gray|dark",
    },
    "rocket": {
        "What stands in the middle?": "rocket",
        "What colour is the sky?": "blue",
        "How many towers surround it?": "4|four",
        "What time of day is it?": "night|dusk|evening|nighttime|dawn",
        "What colour is the rocket?": "white",
    },
    "hubble_deep_field": {
        "What does this picture show?": "galaxies|galaxy|stars|space|universe",
        "What colour is the background?": "black",
    },
}


@dataclass
class Sample:
    kind: str
    image: Any
    answers: dict[str, list[str]]  # by question


def samples(each: int) -> list[Sample]:
    """Every photograph, and `each` of every drawn kind."""
    from skimage import data

    photos = [
        Sample("Photographs", Image.fromarray(getattr(data, name)()), {q: a.split("|") for q, a in asked.items()})
        for name, asked in PHOTOS.items()
    ]
    return photos + [make(random.Random(at)) for make in (_receipt, _chart, _page) for at in range(each)]


def _sample(kind: str, figure: Figure, answers: dict[str, object]) -> Sample:
    figure.savefig(file := io.BytesIO(), dpi=150)
    return Sample(kind, Image.open(file), {question: [str(answer)] for question, answer in answers.items()})


def _receipt(rng: random.Random) -> Sample:
    prices = {dish: rng.randint(150, 2400) / 100 for dish in rng.sample(DISHES, 7)}
    town, table, day, net = rng.choice(TOWNS), rng.randint(11, 89), rng.choice(DAYS), sum(prices.values())
    sums = {"Subtotal": net, "Tax": round(net * 0.08, 2), "Total": net + round(net * 0.08, 2)}
    lines = [
        "CORNER CAFE".center(26),
        f"{rng.randint(2, 99)} Mill Lane, {town}".center(26),
        "",
        f"{day}  Table {table}",
    ]
    for group in (prices, sums):
        lines += ["-" * 26, *(f"{name:<18}{price:8.2f}" for name, price in group.items())]
    figure = Figure(figsize=(3, 6))
    figure.text(
        0.1,
        0.95,
        "\n".join([*lines, "", "Thank you!".center(26)]),
        family="monospace",
        size=11,
        va="top",
        linespacing=1.7,
    )
    answers: dict[str, object] = {
        "What is the total?": f"{sums['Total']:.2f}",
        "How much is the tax?": f"{sums['Tax']:.2f}",
    }
    answers |= {"Which city is the cafe in?": town, "What is the table number?": table, "Which day was it?": day}
    asked = {f"What is the price of the {dish.lower()}?": f"{prices[dish]:.2f}" for dish in rng.sample(list(prices), 3)}
    return _sample("Receipts", figure, answers | asked)


def _chart(rng: random.Random) -> Sample:
    members, town = dict(zip(rng.sample(SPORTS, 5), rng.sample(range(110, 990), 5), strict=True)), rng.choice(TOWNS)
    axes = (figure := Figure(figsize=(8, 4), layout="constrained")).subplots()
    axes.bar_label(rng.choice((axes.bar, axes.barh))(list(members), list(members.values())))
    axes.set_title(f"Club members in {town}, {(year := rng.randint(1995, 2024))}")
    answers: dict[str, object] = {"Which city is the chart about?": town, "Which year is shown?": year}
    answers["Which sport has the most members?"] = max(members, key=members.__getitem__)
    answers["Which sport has the fewest members?"] = min(members, key=members.__getitem__)
    asked = {f"How many members does {sport} have?": members[sport] for sport in rng.sample(list(members), 4)}
    return _sample("Charts", figure, answers | asked)


def _page(rng: random.Random) -> Sample:
    facts = {
        "What is the reference number?": ("Your reference number is {}.", rng.randint(10000, 99999)),
        "On which day does the work start?": ("The work starts on {}.", rng.choice(DAYS)),
        "How many days will it last?": ("It will last {} days.", rng.randint(11, 60)),
        "How much is the fee?": ("Each flat pays a fee of {} euros.", rng.randint(120, 980)),
        "Where is the contractor based?": ("The contractor is based in {}.", rng.choice(TOWNS)),
        "In which room are keys collected?": ("Keys can be collected in room {}.", rng.randint(101, 499)),
        "Which court will be closed?": ("The {} court will be closed.", rng.choice(("tennis", "squash", "basketball"))),
    }
    sentences = [sentence.format(value) for sentence, value in facts.values()] + list(FILLER)
    rng.shuffle(sentences)
    body = "\n\n".join(textwrap.fill(" ".join(sentences[at : at + 5]), 62) for at in range(0, len(sentences), 5))
    figure = Figure(figsize=(6, 8))
    figure.text(0.09, 0.92, "Notice of repairs", family="serif", size=17, weight="bold")
    figure.text(
        0.09, 0.86, f"Dear resident,\n\n{body}\n\nThe management", family="serif", size=10.5, va="top", linespacing=1.6
    )
    return _sample("Pages", figure, {question: value for question, (_, value) in facts.items()})
