"""Encodes users' text and a template's markup together, so that only the markup can give a control token."""

import hashlib
import json
import re
import secrets
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any

from tokenizers import AddedToken, Tokenizer
from transformers import PreTrainedTokenizerBase

# Control tokens such as Qwen's <tool_call> are not all marked special.
CONTROL = re.compile(r"<.+>|\[.+\]")
MATCHING = ("single_word", "lstrip", "rstrip", "normalized")


class Encoder:
    """Holds private copies of the tokenizer, whose own calls change its settings and so cannot be shared by threads.

    In them each control token answers to a secret name, and its usual spelling is plain text.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise ValueError(
                f"PIC needs a tokenizer of the tokenizers library, and a {type(tokenizer).__name__} is none. "
                "Leave tokenizer= out, or for a Mistral load it with mistral_format=False."
            )
        spec: dict[str, Any] = json.loads(tokenizer.backend_tokenizer.to_str())
        spec |= {"truncation": None, "padding": None, "post_processor": None}
        self._special = {token["id"] for token in spec["added_tokens"] if token["special"]}
        controls = [token for token in spec["added_tokens"] if token["special"] or CONTROL.fullmatch(token["content"])]
        for token in controls:
            token["special"] = True
        self._opening = self._following = Tokenizer.from_str(json.dumps(spec))
        self._rules = [spec["model"].get("merges"), spec["normalizer"], spec["pre_tokenizer"]]

        steps = {name: _without_prefix(spec[name]) for name in ("normalizer", "pre_tokenizer")}
        if any(step != spec[name] for name, step in steps.items()):
            self._following = Tokenizer.from_str(json.dumps(spec | steps))
        self.secret = secrets.token_hex(12)
        self._spellings = {token["id"]: token["content"] for token in controls}
        self._ids = {spelling: id for id, spelling in self._spellings.items()}
        aliases = {
            token["id"]: AddedToken(self._alias(token["id"]), **{k: token[k] for k in MATCHING}) for token in controls
        }
        self._opening.add_tokens(list(aliases.values()))
        self._true_ids = {self._opening.token_to_id(alias.content): id for id, alias in aliases.items()}
        self._opening.encode_special_tokens = self._following.encode_special_tokens = True
        spelt = "|".join(map(re.escape, sorted(self._ids, key=len, reverse=True))) or "(?!)"
        self._spelt, self._escaped = re.compile(spelt), re.compile(rf"{self.secret}u(\d+)x")

    @cached_property
    def identity(self) -> str:
        """A digest of the vocabulary and of the rules by which a text is cut."""
        vocabulary = sorted(item for item in self._opening.get_vocab().items() if item[1] not in self._true_ids)
        return hashlib.sha256(json.dumps([vocabulary, self._rules], sort_keys=True).encode()).hexdigest()

    def _alias(self, id: int) -> str:
        return f"{self.secret}c{id}x"

    def text(self, text: str, is_opening: bool = False) -> tuple[list[int], list[int]]:
        """A user's text, amid a prompt or at its start: its ids, and the character at which each starts."""
        encoding = (self._opening if is_opening else self._following).encode(text, add_special_tokens=False)
        return encoding.ids, [start for start, _ in encoding.offsets]

    def escape(self, text: str, spared: Collection[str] = ()) -> str:
        """A user's text, for a template whose output goes to `markup`. The `spared` control tokens stay such."""
        return self._spelt.sub(lambda m: m[0] if m[0] in spared else f"{self.secret}u{self._ids[m[0]]}x", text)

    def markup(self, rendered: str, is_opening: bool = False) -> list[int]:
        """A template's output, from its start or from somewhere within."""
        first = None if is_opening else self._spelt.search(rendered)
        split = 0 if is_opening else first.start() if first else len(rendered)
        renamed = self._spelt.sub(lambda match: self._alias(self._ids[match[0]]), rendered[split:])
        lead, rest = (self._escaped.sub(lambda m: self._spellings[int(m[1])], x) for x in (rendered[:split], renamed))
        ids = self._opening.encode(rest, add_special_tokens=False).ids
        return self.text(lead)[0] + [self._true_ids.get(id, id) for id in ids]

    def decode(self, ids: Sequence[int], keep_special: bool = False) -> str:
        # A decoder's vocabulary may be padded past its tokenizer's, and reach the aliases.
        kept = [id for id in ids if id not in self._true_ids and (keep_special or id not in self._special)]
        return self._opening.decode(kept, skip_special_tokens=False)


def _without_prefix(step: Any) -> Any:
    """A normaliser or pre-tokenizer that puts no space before a text, as SentencePiece's do."""
    if isinstance(step, list):
        return [inner for inner in map(_without_prefix, step) if inner is not None]
    if not isinstance(step, dict):
        return step
    if step.get("type") == "Prepend":
        return None
    changes = {"prepend_scheme": "never", "add_prefix_space": False}
    return {name: changes.get(name, _without_prefix(value)) for name, value in step.items()}
