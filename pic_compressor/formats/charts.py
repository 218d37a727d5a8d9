"""Reads the values that a chart keeps of its data, as tables."""

from typing import NamedTuple

from . import markup
from .package import Element, is_on, text_in
from .sheets import format_numbers

CHART = "http://schemas.openxmlformats.org/drawingml/2006/chart"
DRAWING = "http://schemas.openxmlformats.org/drawingml/2006/main"

Points = dict[int, str]  # by their index; an empty point has none


class Series(NamedTuple):
    name: str
    labels: list[Points]  # each level of its categories, the outermost first; or its x values
    columns: dict[str, Points]


def chart_titled(title: str) -> bytes:
    """A chart that holds nothing but this title."""
    text = f"<title><tx><rich><a:p><a:r><a:t>{title}</a:t></a:r></a:p></rich></tx></title>"
    return f'<chartSpace xmlns="{CHART}" xmlns:a="{DRAWING}"><chart>{text}</chart></chartSpace>'.encode()


def read_chart(chart: Element) -> tuple[str, bool]:
    """Its titles and a table for each set of categories, and whether every series had values to read."""
    is_1904 = is_on(chart.find("{*}date1904"))
    axes = [*chart.iter("{*}catAx", "{*}dateAx"), *chart.iter("{*}valAx")]
    label_title, *value_titles = [_title(axis) for axis in axes] or [""]
    dates = chart.find(".//{*}dateAx/{*}numFmt")
    date_code = "" if dates is None else dates.get("formatCode", "")
    every = [_series(series, number, date_code, is_1904) for number, series in enumerate(chart.iter("{*}ser"), 1)]
    groups: dict[str, list[Series]] = {}
    for series in every:
        # A series without categories of its own is drawn over the first one's.
        series = series if series.labels else series._replace(labels=every[0].labels)
        groups.setdefault(repr(series.labels), []).append(series)
    tables = [
        _table(group, label_title or ("x" if chart.find(".//{*}xVal") is not None else "")) for group in groups.values()
    ]
    text = markup.paragraphs([_title(chart.find("{*}chart")), *dict.fromkeys(value_titles), *tables])
    return text, all(any(series.columns.values()) for series in every)


def _title(owner: Element | None) -> str:
    title = None if owner is None else owner.find("{*}title")
    lines = [] if title is None else [text_in(line) for line in title.iterfind("{*}tx//{*}p")]
    return markup.one_line(" ".join(lines) or text_in(title, "v"))


def _series(series: Element, number: int, date_code: str, is_1904: bool) -> Series:
    name = " ".join(value.text or "" for value in series.iterfind("{*}tx//{*}v")) or f"Series {number}"
    labels = next(series.iterchildren("{*}cat", "{*}xVal"), None)
    levels = [] if labels is None else [*labels.iter("{*}lvl")][::-1] or [labels]
    values = series.iterchildren("{*}val", "{*}yVal", "{*}bubbleSize")
    columns = {f"{name} size" if v.tag.endswith("Size") else name: _points(v, "", is_1904) for v in values}
    return Series(name, [_points(level, date_code, is_1904) for level in levels], columns)


def _points(source: Element, usual_code: str, is_1904: bool) -> Points:
    points = {int(p.get("idx", n)): p for n, p in enumerate(source.iter("{*}pt")) if p.findtext("{*}v")}
    code = source.findtext(".//{*}formatCode") or "General"
    code = usual_code if code == "General" and usual_code else code
    texts = [point.findtext("{*}v") for point in points.values()]
    if next(source.iter("{*}numCache", "{*}numLit"), None) is not None:
        codes = [point.get("formatCode", code) for point in points.values()]
        texts = format_numbers([*zip(texts, codes, strict=True)], is_1904)
    return dict(zip(points, texts, strict=True))


def _table(group: list[Series], label_title: str) -> str:
    levels = group[0].labels
    columns = [column for series in group for column in series.columns.items()]
    indexes = sorted({index for points in (*levels, *(points for _, points in columns)) for index in points})
    rows, labels = [], [""] * max(len(levels), 1)
    for index in indexes:
        # An outer category is written once, at the first of the points that it spans.
        labels = [level.get(index, label) for level, label in zip(levels[:-1], labels, strict=False)]
        labels.append(levels[-1].get(index, "") if levels else str(index + 1))
        rows.append([*labels, *(points.get(index, "") for _, points in columns)])
    header = [""] * (len(labels) - 1) + [label_title, *(name for name, _ in columns)]
    return markup.grid([header, *rows]) if rows else ""
