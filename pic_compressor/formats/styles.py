"""Finds the elements of a page that its own CSS strikes out or raises."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import tinycss2
from selectolax.lexbor import LexborHTMLParser, LexborNode, SelectolaxError

# Each effect's value, with its properties. Utility classes have it from a style sheet that is not in the file.
STRUCK = (
    "line-through",
    ("text-decoration", "text-decoration-line"),
    "del, s, strike, [class$=line-through], .line-through",
)
RAISED = "super", ("vertical-align",), "sup"
GROUPS = ("media", "supports", "layer")

Effect = tuple[str, tuple[str, ...], str]
Weight = tuple[int, ...]  # in the cascade: importance, being inline, ids, classes, tags


def with_effect(page: LexborHTMLParser, effect: Effect) -> list[LexborNode]:
    value, properties, usual = effect
    found: dict[int, tuple[Weight, bool, LexborNode]] = {node.mem_id: ((), True, node) for node in page.css(usual)}

    def declare(node: LexborNode, weight: Weight, is_set: bool) -> None:
        if node.mem_id not in found or weight >= found[node.mem_id][0]:
            found[node.mem_id] = weight, is_set, node

    sheet = "\n".join(style.text() for style in page.css("style") if style.attributes.get("media") != "print")
    for selector, declarations in _rules(tinycss2.parse_stylesheet(sheet, True, True)) if value in sheet else ():
        for is_important, is_set in _settings(declarations, value, properties):
            with contextlib.suppress(SelectolaxError):  # a browser passes over a selector that it does not know, too
                for node in page.css(selector):
                    declare(node, (is_important, False, *_specificity(selector)), is_set)
    for node in page.css(f"[style*={properties[0]} i]"):
        for is_important, is_set in _settings(node.attributes["style"] or "", value, properties):
            declare(node, (is_important, True), is_set)
    return [node for _, is_set, node in found.values() if is_set]


def _rules(rules: list[Any]) -> Iterator[tuple[str, Any]]:
    """Each selector, with its declarations. Rules for printing do not hold on a screen."""
    for rule in rules:
        if rule.type == "qualified-rule":
            selectors = "".join("\0" if token == "," else token.serialize() for token in rule.prelude)
            yield from ((selector.strip(), rule.content) for selector in selectors.split("\0"))
        elif rule.type == "at-rule" and rule.lower_at_keyword in GROUPS and rule.content:
            is_printed = "print" in tinycss2.serialize(rule.prelude)
            yield from () if is_printed else _rules(tinycss2.parse_stylesheet(rule.content, True, True))


def _settings(declarations: Any, value: str, properties: tuple[str, ...]) -> Iterator[tuple[bool, bool]]:
    """For each declaration of one of the properties, whether it is important, and whether it sets the value."""
    for declaration in tinycss2.parse_blocks_contents(declarations, True, True):
        if declaration.type == "declaration" and declaration.lower_name in properties:
            yield declaration.important, value in tinycss2.serialize(declaration.value).lower()


def _specificity(selector: str) -> Weight:
    return selector.count("#"), len(re.findall(r"[.\[:]", selector)), len(re.findall(r"(?:^|[\s>+~])\w", selector))
