"""The docs' figures are the recorded ones."""

import re
import tomllib
from pathlib import Path

import pytest

from benchmarks.pic import docs, pages

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("path", docs.PAGES, ids=lambda path: path.name)
def test_a_page_holds_the_recorded_results_and_no_other_block(path):
    page, tables = path.read_text(encoding="utf-8"), docs.PAGES[path]()
    assert pages.fill(page, tables) == page, "Run python -m benchmarks."
    assert set(re.findall(r"<!-- (\S+) -->", page)) == {*tables, "end"}


def test_remote_code_asks_for_the_declared_transformers():
    required = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    code = (ROOT / "pic_compressor" / "model" / "configuration_pic.py").read_text()
    assert re.search(r'require_version\("(.+?)"', code)[1] in required


def test_an_empty_block_is_filled_as_a_full_one_is():
    filled = pages.fill("<!-- a -->\n<!-- end -->\n<!-- b -->\nold\n<!-- end -->", {"a": "one", "b": "two"})
    assert filled == "<!-- a -->\n\none\n\n<!-- end -->\n<!-- b -->\n\ntwo\n\n<!-- end -->"
