"""Tables are known by their content, and questions find their rows by exact values."""

import random

import pytest

from pic_compressor.store.terms import count_terms
from pic_compressor.tables import find_tables, look_up

from . import table_questions

SHOP = """\
| Product | Price | Stock | Colour | Supplier |
|---|---|---|---|---|
| Lamp | $34.50 | 120 | Red | Acme |
| Chair | $89.00 | 45 | Red | Birch & Sons |
| Desk | $215.00 | 12 | Oak | Acme |
| Desk Lamp | $45.00 | 78 | Black | Lumen |
"""
RELEASES = """\
version,codename,created,release,eol,eol-server
21.10,Impish Indri,2021-04-22,2021-10-14,2022-07-14
22.04 LTS,Jammy Jellyfish,2021-10-14,2022-04-21,2027-06-01,2027-06-02
22.10,Kinetic Kudu,2022-04-21,2022-10-20,2023-07-20
"""
STAFF = """\
Staff list;;;;;
Printed:;5 May 2031;;;;

Employee ID;Name;Department;Manager;Start date;Salary
101;Ann Smith;IT;Bo Chen;25/03/2020;52,000
102;Bo Chen;IT;Cy Diaz;01/02/2019;61,000
103;Cy Diaz;Sales;;02/01/2019;70,000
104;"Smith; Dee";Sales;Cy Diaz;30/06/2021;48,500

Office;Floor
Oslo;3
Bergen;5
"""
SETTINGS = '# Production\nPORT=80\nDB_PORT=5432\nexport DB_HOST="db.example.com"\nMAX_CONNECTIONS=40 # each\n'
NESTED = '{"name": "mill", "limits": {"maxRetries": 7}, "hosts": {"web-01": {"ram": "16GB"}, "web-02": {"ram": "8GB"}}}'
LOG = 'id=7 user=ann action="log in"\nid=8 user=bo action=upload\nid=9 user=cy action=upload'
YEARS = "## 2030\n\nCity|Rain\n-|-\nOslo|760\nRome|800\n\n## 2031\n\nCity|Rain\n-|-\nOslo|710\nRome|650\n"


@pytest.mark.parametrize(
    ("text", "question", "answer"),
    [
        (SHOP, "What is the Desk's price?", "$215.00"),
        (SHOP, "how much does the desk lamp cost", "$45.00"),
        (SHOP, "How much is a lamp?", "$34.50"),
        (SHOP, "How many chairs are in stock?", "45"),
        (SHOP, "How many desks do we have?", "12"),
        (SHOP, "Which product has a stock of 45?", "Chair"),
        (SHOP, "Which product costs $45?", "Desk Lamp"),
        (SHOP, "What costs 34.5?", "Lamp"),
        (SHOP, "Who supplies the Chair?", "Birch & Sons"),
        (SHOP, "Which red product is from Acme?", "Lamp"),
        (SHOP, "Which products are red?", "Lamp, Chair"),
        (SHOP, "What is the stock of the Chair and the Desk?", "Chair: 45; Desk: 12"),
        (SHOP, "What are the color and price of the Chair?", "Colour: Red, Price: $89.00"),
        (SHOP, "What is the total stock?", "255"),
        (SHOP, "What is the average price of the red products?", "$61.75"),
        (SHOP, "Which product has the highest price?", "Desk"),
        (SHOP, "Which product is the cheapest?", "Lamp"),
        (SHOP, "What is the lowest stock?", "12"),
        (SHOP, "How many products does Acme supply?", "2"),
        (RELEASES, "What is the codename of Ubuntu 22.04?", "Jammy Jellyfish"),
        (RELEASES, "When was 22.10 released?", "2022-10-20"),
        (RELEASES, "Which version was released on 21 April 2022?", "22.04 LTS"),
        (RELEASES, "Which version was created on April 21st, 2022?", "22.10"),
        (RELEASES, "Which version is Jammy?", "22.04 LTS"),
        (RELEASES, "When is the server EOL of v22.04?", "2027-06-02"),
        (RELEASES, "When does 21.10 reach end of life?", "2022-07-14"),
        (STAFF, "Who is Bo Chen's manager?", "Cy Diaz"),
        (STAFF, "Who has employee ID 104?", "Smith; Dee"),
        (STAFF, "What does employee 102 earn?", "61,000"),
        (STAFF, "Who earns 52000?", "Ann Smith"),
        (STAFF, "Who started on 1 February 2019?", "Bo Chen"),
        (STAFF, "Which department does Ann work in?", "IT"),
        (STAFF, "What is the total salary in IT?", "113,000"),
        (STAFF, "How many employees are in Sales?", "2"),
        (STAFF, "Which floor is the Bergen office on?", "5"),
        (SETTINGS, "What is DB_HOST set to?", "db.example.com"),
        (SETTINGS, "What is the port?", "80"),
        (SETTINGS, "Which port does the database use?", "5432"),
        (SETTINGS, "What is the maximum number of connections?", "40"),
        (SETTINGS, "Which key has the value 5432?", "DB_PORT"),
        (NESTED, "What is maxRetries?", "7"),
        (NESTED, "How much RAM does web-02 have?", "8GB"),
        (LOG, "What was the action of user ann?", "log in"),
        (YEARS, "How much rain did Oslo get in 2031?", "710"),
        ("Rent,1500\nDeposit,3000\nParking,80", "How much is the rent?", "1500"),
        ('Item;Cost\n"Lamp\nred";1.289,00\nDesk;34,50', "Which item costs 1,289?", "Lamp\nred"),
        ("Item,Stock\nLamp,120.0\nDesk,45.0", "Which item has a stock of 45?", "Desk"),
        (",Oslo,,Rome,\nMonth,Rain,Sun,Rain,Sun\nMay,50,200,40,290\nJune,70,250,20,310", "Rain in Rome in June?", "20"),
        (
            "Invoice No,Client,Issue Date\nA-1,Acme,2031-01-05\nA-2,Bo,2031-02-06",
            "When was Bo's invoice issued?",
            "2031-02-06",
        ),
        ("产品,价格\n台灯,34\n书桌,215", "书桌的价格是多少？", "215"),
        ("Python,Support\n3.1,ended\n3.10,security\n3.11,full", "What support has Python 3.10?", "security"),
    ],
)
def test_a_question_gets_its_cell(text, question, answer):
    assert look_up(text, question).answer == answer


@pytest.mark.parametrize(
    ("question", "answer"),
    [
        ("Which boat weighs 1975 lbs?", "Tern"),
        ("How much did the 1975 Gull weigh?", "2400"),
        ("What mph does the Tern do?", "31"),
        ("Which boat is in Bergen?", "Gull"),
        ("On which day did the boat in Oslo get a weight of 1975?", "1980-05-02"),
        ("Who launched the Tern?", None),
    ],
)
def test_the_title_says_what_the_rows_are(question, answer):
    rows = "Tern,1975,31,Oslo,1980-05-02\nGull,2400,22,Bergen,1975-01-09\nGull,2600,20,Moss,1979-03-01\n"
    text = f"Name,Weight_in_lbs,Miles_per_Hour,Port,Launched\n{rows}Old Boat,900,9,Molde,1950-01-01"
    assert look_up(text, question, "boats").answer == answer


@pytest.mark.parametrize("notation", table_questions.NOTATIONS)
def test_any_column_finds_any_other_in_every_notation(notation):
    rng = random.Random(0)
    grid = table_questions.orders(120, rng)
    text = table_questions.NOTATIONS[notation](grid)
    for question, answer in table_questions.lookups(grid, 15, rng) + table_questions.order_questions(grid, 15, rng):
        found = look_up(text, question)
        assert found.answer == answer and answer in text[found.start : found.rows[0].end], question


@pytest.mark.parametrize(
    "question", ["What is the sale price of the Desk?", "What is the price of the standing desk?", "Who approved 102?"]
)
def test_a_cell_is_not_given_for_something_that_only_sounds_like_it(question):
    found = look_up(f"{STAFF}\n{SHOP}", question)
    assert found.rows and found.answer is None


def test_a_row_comes_with_its_header_and_its_columns_names():
    found = look_up(STAFF.replace("\n", "\r\n"), "Which floor is Oslo on?")
    assert (found.quote, found.reading) == ("Office;Floor\nOslo;3", "Office: Oslo\nFloor: 3")


@pytest.mark.parametrize(
    ("text", "question", "missing"),
    [
        (SHOP, "What is the price of the sofa?", "sofa"),
        (SHOP, "What is the price of the Standing Desk?", "Standing Desk"),
        (SHOP, "Which product has a stock of 89?", "stock of 89"),
        (SHOP, "What was the price of the Desk in 2019?", "2019"),
        (SETTINGS, "What is DB_NAME?", "DB_NAME"),
        (RELEASES, "What is the codename of 22.05?", "22.05"),
        (STAFF, "What is Ann Jones's salary?", "Ann Jones"),
        (STAFF, "What is the salary of Ann Smith in Sales?", "Ann Smith with Sales"),
    ],
)
def test_a_value_that_no_row_has_is_named(text, question, missing):
    found = look_up(text, question)
    assert (found.missing, found.rows, found.answer) == (missing, [], None)


@pytest.mark.parametrize(
    ("text", "question"),
    [
        (SHOP, "Which products cost more than 45?"),
        (SHOP, "Which products are not red?"),
        (SHOP, "Which supplier has the most stock?"),
        (SHOP, "How many suppliers are there?"),
        (SHOP, "What is the total price of the wooden products?"),
        (SHOP, "What is the total value of the stock?"),
        (RELEASES, "Which version came after 22.04?"),
        (YEARS, "How much rain did Oslo get?"),
        ("Item,Weight\nA1,2 kg\nB2,300 g\nC3,1 kg", "What is the total weight?"),
        ("Item,Amount,Currency\nA1,2,EUR\nB2,3,USD", "What is the total amount?"),
        ("Item,Amount\nA1,2\nB2,3\nTotal,5", "What is the average amount?"),
        ("Item;Amount\nA1;1.250\nB2;900", "What is the highest amount?"),
    ],
)
def test_what_cannot_be_computed_surely_shows_rows_and_no_answer(text, question):
    found = look_up(text, question)
    assert found.operation and found.rows and found.answer is None


@pytest.mark.parametrize(
    "question",
    ["How do I assemble the desk?", "Does the warranty cover a broken lamp?", "Who founded the shop?", "What is it?"],
)
def test_a_question_about_the_prose_is_left_alone(question):
    assert look_up(f"The shop was founded by a joiner.\n\n{SHOP}", question) is None


@pytest.mark.parametrize(
    "text",
    [
        "When it rains, we stay in\nand read, or else we\ncook, and then we sleep.",
        'He said "no, never\n\nShe left.',
        "Set it so:\n\n```\ntimeout=5\nretries=2\n```\n\nThen run it.",
        "Call it so:\n\n    f(a,b,\n      c,d,\n      e,g)",
        "Name: mill\nTag: one\nTag: two\nTag: three\nTag: four",
        "[a link](x), and {more",
        "def f():\n\treturn 1\n\tpass",
    ],
)
def test_prose_and_code_hold_no_table(text):
    assert find_tables(text) == ()


def test_a_row_with_an_unquoted_separator_gives_no_cell():
    found = look_up("Name,City,Age\nAnn,Oslo,30\nBo,Paris, Texas,41\nCy,Rome,52", "What is Bo's age?")
    assert found.answer is None and "Paris, Texas" in found.quote


@pytest.mark.parametrize(
    ("asked", "text", "is_found"),
    [
        ("22.04", "2022-04-22, 22 or 04", False),
        ("22.04", "ubuntu-22.04 LTS", True),
        ("3.11", "Python 3.11.2", True),
        ("21 April 2022", "2022-04-21", True),
        ("2022", "2022-04-21", True),
        ("1250.50", "$1,250.50", True),
        ("250", "1,250", False),
        ("INV-2024-017", "inv-2024-017.", True),
        ("مكتبة", "المكتبة", True),
        ("المكتبة", "وبالمكتبة", True),
        ("مكتبة", "للمكتبة", True),
        ("المكتبة", "بمكتبة", True),
        ("وزير", "الوزير", True),
        ("التزام", "الالتزام", True),
    ],
)
def test_search_keeps_values_whole_and_looks_behind_arabic_prefixes(asked, text, is_found):
    assert bool(count_terms(asked) & count_terms(text)) == is_found
