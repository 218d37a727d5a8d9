"""The README, the guides and the notebook run on the shipped checkpoints, and print what they say."""

import json
import re
import shlex
import shutil
from itertools import chain
from pathlib import Path

import pytest
import skimage
from PIL import Image

import pic_compressor
from pic_compressor_cli.__main__ import parse_options

pytestmark = pytest.mark.usefixtures("one_decoder", "meanings")

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return "\n".join(re.findall(rf"```(?:{language})\n(.*?)```", page.read_text(), re.DOTALL))


@pytest.mark.parametrize("page", ["../README", "pic", "pic-documents", "pic-chat", "pic-files"])
def test_a_pages_examples_print_what_their_comments_say(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copy(ROOT / "LICENSE", tmp_path)
    code = blocks(ROOT / "docs" / f"{page}.md", "python")
    exec(code, {})
    promised = re.findall(r"^print\(.*  # (.*)", code, re.MULTILINE)
    assert promised and capsys.readouterr().out.splitlines() == promised


def test_the_images_page_runs_on_a_real_photograph(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.fromarray(skimage.data.chelsea()[70:180]).save("photo.jpg")  # a strip has few tiles
    exec(blocks(ROOT / "docs" / "pic-images.md", "python"), scope := {})
    assert "cat" in scope["answer"].lower() and len(scope["memory"]) == -(-scope["memory"].num_tokens // 8)


def test_the_notebook_prints_what_it_shows(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copy(ROOT / "examples" / "lighthouse_railway.md", tmp_path)
    scope = {}
    for cell in json.loads((ROOT / "examples" / "tour.ipynb").read_text())["cells"]:
        if cell["cell_type"] == "code":
            exec("".join(cell["source"]), scope)
            printed = capsys.readouterr().out
            if "varies" not in cell["metadata"].get("tags", ()):  # by rounding, which differs between processors
                shown = [output["text"] for output in cell["outputs"] if output.get("name") == "stdout"]
                assert printed == "".join(chain.from_iterable(shown))
    assert scope["answer"].text == "1871"


def test_every_command_in_the_manual_has_only_known_flags():
    shell = "\n".join(blocks(page, "sh|console") for page in PAGES).replace("\\\n", " ")
    lines = re.findall(r"^[ $]*pic-compressor ([^&|>\n]*)", shell, re.MULTILINE)
    assert len(lines) > 20
    for line in lines:
        command, *flags = shlex.split(line, comments=True)
        if "--config" not in flags:  # the recipes have their own test
            parse_options(command, flags)


def test_the_readmes_links_lead_to_files():
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", (ROOT / "README.md").read_text())
    assert targets and [target for target in targets if not (ROOT / target).exists()] == []


def test_the_reference_has_every_public_name():
    reference = (ROOT / "docs" / "api.md").read_text()
    assert [name for name in pic_compressor.__all__ if not re.search(rf"[.`]{name}\b", reference)] == []
