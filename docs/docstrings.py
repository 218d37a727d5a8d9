"""Two habits of this project's docstrings, rewritten as the site's parser of Google's style expects them."""

import re
from typing import Any

import griffe

EXAMPLE = re.compile(r"^Example:$", re.MULTILINE)
SHARED_ENTRY = re.compile(r"^    (\w+(?:, \w+)+):(.*(?:\n {8}.*)*)", re.MULTILINE)


def one_entry_each(entry: re.Match[str]) -> str:
    """Arguments or attributes that share a description, as in `start, end: ...`, each get a copy of it."""
    return "\n".join(f"    {name}:{entry[2]}" for name in entry[1].split(", "))


class ProjectStyle(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **kwargs: Any) -> None:
        if obj.docstring:
            text = EXAMPLE.sub("Examples:", obj.docstring.value)  # only under this title are >>> lines code
            obj.docstring.value = SHARED_ENTRY.sub(one_entry_each, text)
