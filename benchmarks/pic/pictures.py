"""Real photographs and scans, and drawn pictures that share no fonts, words or layouts with those of training."""

import io
import json
import random
import textwrap
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

import pypdfium2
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
QUESTIONS = Path(__file__).with_name("picture_questions.json")
PDF_SCALE = 2  # pixels a point


@dataclass
class Sample:
    kind: str
    image: Any
    answers: dict[str, list[str]]  # by question


def real(kind: str, folder: Path | None = None) -> list[Sample]:
    """The pictures of that kind, from scikit-image or else from `folder`."""
    samples = []
    for name, asked in json.loads(QUESTIONS.read_bytes())[kind].items():
        path = Path(str(files("skimage") / "data" / name))
        path = folder / name if folder and not path.exists() else path
        image = pypdfium2.PdfDocument(path)[0].render(PDF_SCALE).to_pil() if path.suffix == ".pdf" else Image.open(path)
        samples.append(Sample(kind, image, {question: answers.split("|") for question, answers in asked.items()}))
    return samples


def drawn(each: int) -> list[Sample]:
    return [make(random.Random(at)) for make in (_receipt, _chart, _page) for at in range(each)]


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
    return _sample("Drawn receipts", figure, answers | asked)


def _chart(rng: random.Random) -> Sample:
    members, town = dict(zip(rng.sample(SPORTS, 5), rng.sample(range(110, 990), 5), strict=True)), rng.choice(TOWNS)
    axes = (figure := Figure(figsize=(8, 4), layout="constrained")).subplots()
    axes.bar_label(rng.choice((axes.bar, axes.barh))(list(members), list(members.values())))
    axes.set_title(f"Club members in {town}, {(year := rng.randint(1995, 2024))}")
    answers: dict[str, object] = {"Which city is the chart about?": town, "Which year is shown?": year}
    answers["Which sport has the most members?"] = max(members, key=members.__getitem__)
    answers["Which sport has the fewest members?"] = min(members, key=members.__getitem__)
    asked = {f"How many members does {sport} have?": members[sport] for sport in rng.sample(list(members), 4)}
    return _sample("Drawn charts", figure, answers | asked)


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
    return _sample("Drawn pages", figure, {question: value for question, (_, value) in facts.items()})
