"""Receipts, charts and pages with random contents, on which to calibrate and train where no images are given."""

import random
from dataclasses import dataclass
from typing import Any

from transformers.utils import is_vision_available

if is_vision_available():
    from PIL import Image, ImageDraw, ImageFont

THINGS = (
    *("Bread", "Milk", "Rice", "Soap", "Candles", "Paper", "Honey", "Lemons", "Butter", "Pencils", "Socks", "Flour"),
    *("Onions", "Batteries", "Yogurt", "Glue", "Pasta", "Salt", "Towels", "Juice", "Nails", "Beans", "Stamps", "Oil"),
)
PLACES = ("Lisbon", "Osaka", "Denver", "Cairo", "Turin", "Lima", "Perth", "Bergen", "Quebec", "Nairobi", "Krakow")
TRADES = ("Market", "Stores", "Bakery", "Traders", "Supplies", "Library", "Museum", "Workshop", "Harbour", "College")
MONTHS = ("January", "March", "April", "June", "August", "October", "November")
COLOURS = ("red", "blue", "green", "orange", "purple", "grey", "brown")
PAPERS = ("white", "white", "ivory", "#eeeeee", "#e8f0fa")
FACTS = (  # a sentence, and the question that it answers
    ("It was founded in {year}.", "When was it founded?"),
    ("The main office stands in {place}.", "Where is the main office?"),
    ("Last year {number} visitors came.", "How many visitors came last year?"),
    ("A ticket costs ${price}.", "How much does a ticket cost?"),
    ("The doors are shut in {month}.", "In which month are the doors shut?"),
    ("Its best seller is {thing}.", "What is its best seller?"),
    ("The staff now numbers {number}.", "How large is the staff?"),
    ("Write to box {number} for details.", "Which box should one write to?"),
    ("A second branch opened in {place}.", "Where did the second branch open?"),
    ("The roof was mended in {year}.", "When was the roof mended?"),
)


@dataclass
class Drawing:
    image: Any
    questions: list[str]


class _Sheet:
    def __init__(self, rng: random.Random, width: int, height: int) -> None:
        self.image = Image.new("RGB", (width, height), rng.choice(PAPERS))
        self.pen, self.size = ImageDraw.Draw(self.image), rng.randint(22, 32)

    def write(self, x: float, y: float, text: str, anchor: str = "lm", scale: float = 1) -> None:
        self.pen.text((x, y), text, "black", ImageFont.load_default(self.size * scale), anchor)


def draw(count: int, seed: int = 0) -> list[Drawing]:
    """So many pictures, of each kind in turn, with questions that they answer."""
    return [(_receipt, _chart, _page)[at % 3](random.Random(f"{seed} {at}")) for at in range(count)]


def _receipt(rng: random.Random) -> Drawing:
    sheet, things = _Sheet(rng, 500, 1000), rng.sample(THINGS, rng.randint(4, 9))
    prices = [rng.randint(40, 4000) / 100 for _ in things]
    lines = [("Date", f"{rng.randint(1, 28)} {rng.choice(MONTHS)} {rng.randint(2001, 2030)}")]
    lines += [("Order", str(rng.randrange(10**5))), ("", "")]
    lines += [(thing, f"{price:.2f}") for thing, price in zip(things, prices, strict=True)]
    lines += [("", ""), ("TOTAL", f"${sum(prices):.2f}"), ("Paid by", rng.choice(("cash", "card", "cheque")))]
    top, step = rng.randint(40, 100), rng.randint(40, 54)
    sheet.write(250, top, f"{rng.choice(PLACES)} {rng.choice(TRADES)}", "mm", 1.4)
    for row, (left, right) in enumerate(lines, 2):
        sheet.write(35, top + row * step, left)
        sheet.write(465, top + row * step, right, "rm")
    asked = ["What is the total?", "What is the shop called?", "What is the date?", "What is the order number?"]
    return Drawing(sheet.image, [*asked, "How was it paid?", *(f"What did the {x.lower()} cost?" for x in things)])


def _chart(rng: random.Random) -> Drawing:
    sheet, names = _Sheet(rng, 1200, 600), rng.sample(rng.choice((THINGS, PLACES, MONTHS)), rng.randint(3, 6))
    values, step = rng.sample(range(8, 100), len(names)), 1040 / len(names)
    sheet.write(
        600, 40, f"{rng.choice(('Sales', 'Orders', 'Stock', 'Returns'))} in {rng.randint(1990, 2030)}", "mm", 1.3
    )
    sheet.pen.line([(80, 90), (80, 520), (1140, 520)], "black", 2)
    for at, (name, value) in enumerate(zip(names, values, strict=True)):
        x, top = 90 + step * (at + 0.5), 520 - 4 * value
        sheet.pen.rectangle([x - step / 3, top, x + step / 3, 519], rng.choice(COLOURS))
        sheet.write(x, top - 20, str(value), "mm")
        sheet.write(x, 550, name, "mm")
    asked = ["What is the chart's title?", "Which bar is the tallest?", "Which bar is the shortest?"]
    return Drawing(
        sheet.image, [*asked, "What colour is the first bar?", *(f"What is the value for {x}?" for x in names)]
    )


def _page(rng: random.Random) -> Drawing:
    sheet, facts = _Sheet(rng, 750, 1000), rng.sample(FACTS, rng.randint(6, len(FACTS)))
    sheet.write(60, 80, f"The {rng.choice(PLACES)} {rng.choice(TRADES)}", scale=1.6)
    lines = [""]
    for sentence, _ in facts:
        numbers = {"year": rng.randint(1850, 2025), "number": rng.randint(12, 9999), "price": rng.randint(2, 90)}
        names = {"place": rng.choice(PLACES), "month": rng.choice(MONTHS), "thing": rng.choice(THINGS).lower()}
        for word in sentence.format(**numbers, **names).split():
            lines += [""] * (sheet.pen.textlength(lines[-1] + word, font_size=sheet.size) > 630)
            lines[-1] += f"{word} "
    for row, line in enumerate(lines):
        sheet.write(60, 170 + 1.8 * sheet.size * row, line)
    return Drawing(sheet.image, ["What is the heading?", *(question for _, question in facts)])
