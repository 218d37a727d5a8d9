"""Puts the boxes of each slide in the order in which they are read, and marks where each slide starts."""

from functools import cache
from itertools import pairwise
from typing import NamedTuple

from lxml import etree

from .charts import DRAWING
from .package import Element, Package, text_in

SHAPES = ("{*}sp", "{*}grpSp", "{*}graphicFrame", "{*}AlternateContent")
TITLES = ("title", "ctrTitle")
OVERLAP = 0.1  # of its size, by which a box may reach into its neighbour and still stand beside it
MAX_OVERLAP = 100_000  # EMU, about 3 mm


class Box(NamedTuple):
    shape: Element
    spans: tuple[tuple[float, float], ...]  # from top to bottom, and from the side where reading starts


def find_slides(package: Package) -> list[str]:
    """The part of each slide, in the order of the show; "" for one that is missing."""
    deck = package.link("", "officeDocument")
    parts, listed = package.links(deck, "slide"), package.root(deck).iterfind("{*}sldIdLst/{*}sldId")
    return [parts.get(slide.xpath("string(@*[local-name() = 'id'][namespace-uri()])"), "") for slide in listed]


def arrange_slides(package: Package, marks: dict[str, str]) -> None:
    """`marks` has, for each slide's part, the text to put before all else on it."""

    @cache
    def placeholders(part: str) -> list[Element]:
        """Those of a layout, and then those of its master."""
        if not part:
            return []
        shapes = [shape for shape in package.root(part).iter("{*}sp") if _placeholder(shape) is not None]
        return shapes + placeholders(package.link(part, "slideMaster") if "slideMaster" not in part else "")

    footers: set[str] = set()
    for part, mark in marks.items():
        slide = package.root(part)
        if (tree := slide.find("{*}cSld/{*}spTree")) is not None:
            _arrange(tree, placeholders(package.link(part, "slideLayout")))
            _keep_new_footers(tree, footers)
            body = f'<txBody><a:p xmlns:a="{DRAWING}"><a:r><a:t>{mark}</a:t></a:r></a:p></txBody>'
            tree.insert(0, etree.fromstring(f'<sp xmlns="{etree.QName(tree).namespace}">{body}</sp>'))
            package.replace(part, slide)


def _keep_new_footers(tree: Element, seen: set[str]) -> None:
    """anydoc drops footers. Each is made an ordinary box on the first slide that has it."""
    for shape in tree.iterchildren("{*}sp"):
        placeholder = _placeholder(shape)
        if placeholder is not None and placeholder.get("type") == "ftr" and text_in(shape) not in seen:
            seen.add(text_in(shape))
            placeholder.getparent().remove(placeholder)


def _placeholder(shape: Element) -> Element:
    """None if the shape is no placeholder."""
    return shape.find("*/{*}nvPr/{*}ph")


def _frame(shape: Element, inherited: list[Element]) -> Element | None:
    """A shape's position and size. A placeholder that was never moved has its layout's, by its index or its type."""
    sources = [shape]
    if (placeholder := _placeholder(shape)) is not None:
        for key, default in (("idx", "0"), ("type", "body")):
            sources += [s for s in inherited if _placeholder(s).get(key, default) == placeholder.get(key, default)]
    frames = (source.find(".//{*}xfrm") for source in sources)
    return next((frame for frame in frames if frame is not None and len(frame) > 1), None)


def _arrange(group: Element, inherited: list[Element]) -> None:
    """Titles come first, and shapes that have no position last. A group is read as one box."""
    shapes = [s for s in group.iterchildren(*SHAPES) if text_in(s).strip() or s.find(".//{*}graphic") is not None]
    lines = group.findall(".//{*}pPr")
    direction = -1 if 2 * sum(line.get("rtl") == "1" for line in lines) > len(lines) else 1
    titles, boxes, others = [], [], []
    for shape in shapes:
        if shape.tag.endswith("grpSp"):
            _arrange(shape, inherited)
        if (placeholder := _placeholder(shape)) is not None and placeholder.get("type") in TITLES:
            titles.append(shape)
        elif (frame := _frame(shape, inherited)) is None:
            others.append(shape)
        else:
            (x, y), (width, height) = _pair(frame[0], "x", "y"), _pair(frame[1], "cx", "cy")
            boxes.append(Box(shape, (_inner(y, height), _inner(x if direction > 0 else -x - width, width))))
    group.extend([*titles, *(box.shape for box in _in_order(boxes)), *others])


def _pair(element: Element, first: str, second: str) -> tuple[float, float]:
    return float(element.get(first, 0)), float(element.get(second, 0))


def _inner(start: float, size: float) -> tuple[float, float]:
    margin = min(OVERLAP * size, MAX_OVERLAP) / 2
    return start + margin, start + size - margin


def _in_order(boxes: list[Box]) -> list[Box]:
    """XY-cut: part the boxes at their widest gaps, into rows or into columns, and then each of those in turn."""
    cuts = [_gaps(boxes, axis) for axis in (0, 1)]
    ordered, gaps = max(cuts, key=lambda cut: max(cut[1], default=0))
    if (widest := max(gaps, default=0)) <= 0:
        return sorted(boxes, key=lambda box: [start for start, _ in box.spans])
    edges = [0, *(number for number, gap in enumerate(gaps, 1) if gap > widest / 2), len(boxes)]
    return [box for start, end in pairwise(edges) for box in _in_order(ordered[start:end])]


def _gaps(boxes: list[Box], axis: int) -> tuple[list[Box], list[float]]:
    """The boxes along an axis, and the room between each but the first and all those before it."""
    ordered = sorted(boxes, key=lambda box: box.spans[axis])
    gaps, reach = [], float("-inf")
    for box in ordered:
        gaps.append(box.spans[axis][0] - reach)
        reach = max(reach, box.spans[axis][1])
    return ordered, gaps[1:]
