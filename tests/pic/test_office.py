"""Charts, slides and sheets, in files that python-pptx and XlsxWriter make."""

import io
from datetime import date

import pptx
import pytest
import xlsxwriter
from pptx.chart.data import BubbleChartData, CategoryChartData
from pptx.enum.chart import XL_CHART_TYPE

from pic_compressor.files import EmptyFile, load_stream
from pic_compressor.tables import look_up

from .documents import RELATIONS, SCHEMAS, archive, relations

BLANK, COMPARISON = 6, 4  # layouts


def read(deck):
    deck.save(file := io.BytesIO())
    return load_stream(io.BytesIO(file.getvalue()), "deck")


def charted(data, kind=XL_CHART_TYPE.LINE):
    deck = pptx.Presentation()
    return deck, deck.slides.add_slide(deck.slide_layouts[BLANK]).shapes.add_chart(kind, 0, 0, 9, 9, data).chart


def rows(document):
    lines = [line for line in document.text.split("\n") if line.startswith("|") and "---" not in line]
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]


def test_a_chart_keeps_its_gaps_titles_and_number_formats():
    data = CategoryChartData(number_format="0%")
    data.categories = [date(2031, month, 1) for month in (1, 2, 3)]
    data.add_series("Boats", [0.25, None, 0.4])
    data.add_series("Fees", [None, 1234.5, 7], number_format='"$"#,##0.00')
    deck, chart = charted(data)
    chart.chart_title.text_frame.text, chart.category_axis.axis_title.text_frame.text = "Harbour", "Month"
    document = read(deck)
    assert document.text.startswith("Harbour\n\n") and not document.notes
    assert rows(document) == [
        ["Month", "Boats", "Fees"],
        ["2031-01-01", "25%", ""],
        ["2031-02-01", "", "$1,234.50"],
        ["2031-03-01", "40%", "$7.00"],
    ]


def test_a_chart_keeps_each_category_with_its_levels():
    data = CategoryChartData()
    for coast, ports in {"West": ["Bergen", "Molde"], "East": ["Oslo"]}.items():
        category = data.add_category(coast)
        for port in ports:
            category.add_sub_category(port)
    data.add_series("Boats", [1, 2, 3])
    assert rows(read(charted(data)[0]))[1:] == [["West", "Bergen", "1"], ["West", "Molde", "2"], ["East", "Oslo", "3"]]


def test_points_keep_their_own_x_and_a_series_without_values_is_noted():
    data = BubbleChartData()
    data.add_series("A").add_data_point(1.5, 20, 3)
    data.add_series("B").add_data_point(2.5, 40, 6)
    data.add_series("C")
    document = read(charted(data, XL_CHART_TYPE.BUBBLE)[0])
    assert rows(document) == [["x", "A", "A size"], ["1.5", "20", "3"], ["x", "B", "B size"], ["2.5", "40", "6"]]
    assert document.notes == ["the values of some of its charts could not be read"]


def test_slides_are_read_as_they_are_laid_out_and_keep_their_numbers():
    deck = pptx.Presentation()
    first, _, third = (deck.slides.add_slide(deck.slide_layouts[layout]) for layout in (COMPARISON, BLANK, BLANK))
    boxes = list(first.placeholders)
    for box, text in zip(boxes, ["Plan", "Left", "one", "Right", "two"], strict=True):
        box.text = text
    first.shapes.element.extend(box.element for box in reversed(boxes))
    first.notes_slide.notes_text_frame.text = "note"
    group = third.shapes.add_group_shape()
    for shapes, text, x, y in [
        (group.shapes, "d", 2, 3),
        (group.shapes, "c", 0, 3),
        *((third.shapes, *box) for box in [("b", 2, 0), ("a", 0, 0)]),
    ]:
        shapes.add_textbox(x * 10**6, y * 10**6, 1_900_000, 10**6).text = text
    document = read(deck)
    words = document.text.replace("#", "").replace("-", "").split()
    assert words == ["Plan", "Left", "one", "Right", "two", "note", "a", "b", "c", "d"]
    places = [document.place(document.text.index(word)) for word in ("#", "note", "a\n\nb")]
    assert (document.unit, places) == ("slide", [1, 1, 3])


def test_a_footer_is_read_once():
    deck = pptx.Presentation()
    for text in ("one", "two"):
        slide = deck.slides.add_slide(deck.slide_layouts[1])
        slide.shapes.title.text, slide.placeholders[1].text = text, "Rope Works"
        slide.placeholders[1].element.ph.set("type", "ftr")
    assert read(deck).text == "## one\n\nRope Works\n\n## two"


def test_a_deck_without_slides_is_empty():
    with pytest.raises(EmptyFile, match="holds no text"):
        read(pptx.Presentation())


def test_a_chart_in_word_stands_in_its_place():
    data = CategoryChartData()
    data.categories = ["May", "June"]
    data.add_series("Boats", [None, 31])
    chart = f'<c:chart xmlns:c="{SCHEMAS}/drawingml/2006/chart" xmlns:r="{RELATIONS}" r:id="chart"/>'
    graphic = f'<graphic xmlns="{SCHEMAS}/drawingml/2006/main"><graphicData>{chart}</graphicData></graphic>'
    body = f"<p><r><drawing>{graphic}</drawing></r></p><p><r><t>After</t></r></p>"
    parts = {
        "_rels/.rels": relations(officeDocument="word/document.xml"),
        "word/document.xml": f'<document xmlns="{SCHEMAS}/wordprocessingml/2006/main"><body>{body}</body></document>',
        "word/_rels/document.xml.rels": relations(chart="charts/chart1.xml"),
        "word/charts/chart1.xml": data.xml_bytes(XL_CHART_TYPE.LINE),
    }
    document = load_stream(io.BytesIO(archive(parts)), "report")
    assert rows(document)[1:] == [["May", ""], ["June", "31"]] and document.text.endswith("|\n\nAfter")


def workbook(cells, fill=None):
    with xlsxwriter.Workbook(file := io.BytesIO(), {"in_memory": True}) as book:
        sheet = book.add_worksheet()
        for number, row in enumerate(cells):
            sheet.write_row(number, 0, row)
        if fill:
            fill(book, sheet)
    return load_stream(io.BytesIO(file.getvalue()), "book")


def test_each_table_of_a_sheet_has_its_own_header():
    prices = [["Product", "Price", "Stock"], ["Lamp", 34, 120], [], ["Large"], ["Desk", 215, 12]]
    staff = [["Name", "Town", "Role"], ["Ann", "Oslo", "Joiner"], ["Bo", "Moss", "Driver"]]
    document = workbook([["Price list"], ["Printed:", "May"], [], *prices, [], *staff, [], ["Source: the shop"]])
    assert document.text.startswith("Price list\n\nPrinted: May\n\n| Product | Price | Stock |\n| --- |")
    assert "| 12 |\n\n| Name | Town | Role |\n| --- |" in document.text and document.text.endswith(
        "|\n\nSource: the shop"
    )
    assert [look_up(document.text, q).answer for q in ("What does the Desk cost?", "What is Bo's role?")] == [
        "215",
        "Driver",
    ]


def test_a_sheets_text_box_is_read():
    assert workbook([["Prices"]], lambda _, sheet: sheet.insert_textbox("C3", "With tax")).text == "Prices\n\nWith tax"


def test_tables_side_by_side_come_apart():
    document = workbook([["Port", "Boats", "", "Month", "Rain"], ["Oslo", 3, "", "May", 50], ["Moss", 4]])
    assert rows(document) == [["Port", "Boats"], ["Oslo", "3"], ["Moss", "4"], ["Month", "Rain"], ["May", "50"]]


def test_what_a_cell_strikes_out_is_marked():
    def fill(book, sheet):
        struck = book.add_format({"font_strikeout": True, "num_format": "0%"})
        sheet.write_row(1, 0, ["Lamp", 0.25], struck)
        sheet.write_rich_string(2, 1, struck, "40", " 55")
        sheet.conditional_format("A1:A9", {"type": "blanks", "format": struck})

    document = workbook([["Product", "Rebate"], [], ["Desk"]], fill)
    assert rows(document)[1:] == [["~~Lamp~~", "~~25%~~"], ["Desk", "~~40~~ 55"]]
    assert "conditional format" in document.notes[0]
