"""Lays chats and plain prompts out as blocks. Their text has the very tokens that the plain decoder would read."""

import json
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

from jinja2 import TemplateError
from tokenizers.decoders import DecodeStream

from ..model.inputs.segments import Tokens, check_ratio, text_edges
from ..model.inputs.vision import Picture
from ..model.memory.memory import Memory
from ..model.modeling_pic import PicCompressorModel
from .blocks import NO_TOKENS, Block, Prompt, Role, cut_tokens
from .contents import ContentCache, common_length
from .structure import Stretch, paragraph_runs, stretches, with_lead, with_tail

LONG_TOKENS = 128  # a ratio leaves shorter content as text
MIN_PIECE_TOKENS = 32
BLOCK_TOKENS = 256  # at most, for prose
MARKUP_CHARACTERS = 80  # what a template writes between two contents, if it is longer, holds tool calls

Message = Mapping[str, Any]


class FileText(str):
    """A file's text. It is read as memory, unless the ratio is 1."""


@dataclass(frozen=True)
class _Text:
    """A part of a message that is read as text, for as long as there is room."""

    text: str
    role: Role
    is_exact: bool = False


class Prompter:
    """Makes prompts for `model`. A `ratio` compresses long content; None, only files and images; and 1, nothing."""

    def __init__(self, model: PicCompressorModel) -> None:
        self.model, self.layout = model, model.layout
        self._tokenizer = model.tokenizer.backend_tokenizer
        bos = model.tokenizer.bos_token_id
        self.opening = [bos] if model.tokenizer("a")["input_ids"][0] == bos else []

    def chat(
        self,
        messages: Sequence[Message],
        cache: ContentCache,
        ratio: float | None = None,
        *,
        note: str = "",
        reply_start: Sequence[int] = (),
        **template_options: Any,
    ) -> Prompt:
        """A content is a text, or a list of texts, pictures and memories. A `note` ends the last message, as text."""
        ratio = self._allowed(ratio)
        speakers = [message["role"] for message in messages]
        pieces: list[Block] = []
        texts: list[_Text] = []
        marked = []
        for number, (message, role) in enumerate(zip(messages, _roles(speakers), strict=True), 1):
            items = self._items(message.get("content") or [], cache, ratio, role, message["role"] == "user")
            if note and number == len(messages):
                items.append(_Text("\n\n" + note, Role.INSTRUCTION))
            content: list[str | Tokens] = []
            for item in items:
                if isinstance(item, Block):
                    content.append(Tokens("", [len(pieces)], [0]))  # the layout returns its number
                    pieces.append(item)
                else:
                    content.append(item.text)
                    texts += [item] if texts or role != Role.SYSTEM else []
            marked.append({**message, "content": content})
        first_turn = next((at for at, speaker in enumerate(speakers) if speaker != "system"), len(speakers))
        first_word = {"role": "user", "content": [NO_TOKENS]}
        try:
            parts: list[Any] = self.layout.chat(marked, add_generation_prompt=True, **template_options)
            opening: Any = self.layout.chat([*marked[:first_turn], first_word], **template_options)[0]
        except (TemplateError, TypeError) as error:  # a template may compute with any part of a tool's schema
            raise ValueError(f"The chat template refuses these messages: {error}") from error
        parts[-1] = [*parts[-1], *reply_start]
        reply_opening = len(self.layout.turn_end) + len(reply_start)
        placed = zip(accumulate(map(len, parts[::2])), (pieces[number] for (number,) in parts[1::2]), strict=False)
        tokens = self.spelt([id for part in parts[::2] for id in part])
        blocks = _blocks(tokens, texts, list(placed), common_length(opening, tokens.ids), reply_opening)
        return Prompt(blocks, ratio != 1, _conversation(messages), reply_opening)

    def text(self, text: str, ratio: float | None = None) -> Prompt:
        """A text to continue, with no chat template."""
        return self.ids([*self.opening, *self.layout.opening_ids(text)], ratio)

    def ids(self, ids: list[int], ratio: float | None = None) -> Prompt:
        """Tokens to continue."""
        if not ids:
            raise ValueError("The prompt is empty.")
        ratio, tokens = self._allowed(ratio), self.spelt(ids)
        opening = common_length(self.layout.sink, ids[:-1])
        body = cut_tokens(tokens, opening, len(ids) - 1)
        items = self._items([body.text], None, ratio, Role.LATEST, is_users=True)
        texts = [item for item in items if isinstance(item, _Text)]
        if len(texts) == len(items):
            return Prompt(_blocks(tokens, texts, [], max(opening, 1), reply_opening=1), ratio != 1)
        # Memories were written after the template's opening, and need it before them.
        blocks = [Block(self.spelt(ids[:opening] if opening > 1 else self.layout.sink), Role.SYSTEM)]
        sizes = (len(item.text if isinstance(item, _Text) else item.tokens.text) for item in items)
        edges = [0, *(bisect_left(body.starts, end) for end in accumulate(sizes))]
        edges[-1] = len(body.ids)
        for item, (start, end) in zip(items, pairwise(edges), strict=True):
            if start < end:
                wanted = item.ratio if isinstance(item, Block) else None
                blocks.append(Block(cut_tokens(body, start, end), item.role, item.is_exact, wanted))
        return Prompt([*blocks, Block(cut_tokens(tokens, len(ids) - 1, len(ids)), Role.INSTRUCTION)])

    def spelt(self, ids: list[int]) -> Tokens:
        """Ids with their text, in which control tokens are spelt out."""
        size = self.model.config.vocab_size
        if not all(0 <= id < size for id in ids):
            raise ValueError(f"A token id is outside the vocabulary, which runs from 0 to {size - 1}.")
        stream, pieces, broken = DecodeStream(skip_special_tokens=False), [], 0
        for id in ids:
            pieces.append(piece := stream.step(self._tokenizer, id) or "")
            broken = 0 if piece else broken + 1
            if broken > 8:  # bytes that form no character, over which the stream would take quadratic time
                stream, broken = DecodeStream(skip_special_tokens=False), 0
        return Tokens("".join(pieces), ids, list(accumulate(map(len, pieces), initial=0))[:-1])

    def _allowed(self, ratio: float | None) -> float | None:
        """A decoder with absolute positions cannot read memories amid a prompt."""
        if ratio is not None:
            check_ratio(ratio)
        return ratio if self.model.reader.can_move else 1

    def _items(
        self, content: Any, cache: ContentCache | None, ratio: float | None, role: Role, is_users: bool
    ) -> list[_Text | Block]:
        content = content if isinstance(content, list) else [content]
        parts: list[str | Picture | Memory] = []
        for number, part in enumerate(content, 1):
            parts += cache.with_passages(part) if cache and type(part) is str and ratio is None else [part]
            is_parted = isinstance(part, Picture) or (isinstance(part, str) and part[-1:].isspace())
            if number < len(content) and not is_parted:
                parts.append("\n")
        filled = [at for at, part in enumerate(parts) if not isinstance(part, str) or part.strip()] or [0]
        items: list[_Text | Block] = []
        for at, part in enumerate(parts):
            is_file = isinstance(part, FileText | Picture)
            wanted = 1 if role == Role.SYSTEM else ratio or (self.model.config.ratio if is_file else 1)
            if isinstance(part, Memory):
                items.append(Block(NO_TOKENS, role, memory=part))
            elif isinstance(part, Picture):
                items.append(Block(part, role, ratio=wanted))
            else:
                may_instruct = is_users and not is_file and (role == Role.LATEST or wanted > 1)
                found = self._stretches(part, may_instruct and at == filled[0], may_instruct and at == filled[-1])
                is_wanted = wanted > 1 and (role != Role.RESULT or is_file)
                items += self._compressed(found, role, wanted) if is_wanted else [_text(s, role) for s in found]
        return items

    def _stretches(self, text: str, is_first: bool, is_last: bool) -> list[Stretch]:
        found = stretches(text)
        found = with_tail(found, self.layout) if found and is_last else found
        found = with_lead(found) if found and is_first else found
        return [stretch for stretch in found if stretch.text]

    def _compressed(self, found: list[Stretch], role: Role, ratio: float) -> list[_Text | Block]:
        """Long content as pieces that recur from prompt to prompt, whatever surrounds them."""
        items: list[_Text | Block] = []
        for stretch in found:
            tokenized = [] if stretch.is_instruction or not stretch.text.strip() else list(self._pieces(stretch))
            if sum(len(tokens.ids) for tokens in tokenized) < MIN_PIECE_TOKENS:
                items.append(_text(stretch, role))
            else:
                items += [Block(tokens, role, stretch.is_exact, ratio) for tokens in tokenized]
        is_long = sum(item.num_tokens for item in items if isinstance(item, Block)) >= LONG_TOKENS
        return items if is_long else [_text(stretch, role) for stretch in found]

    def _pieces(self, stretch: Stretch) -> Iterator[Tokens]:
        tokenize = self.model.source_layout.tokenize
        if stretch.is_exact:
            yield tokenize(stretch.text)
            return
        for tokens in map(tokenize, paragraph_runs(stretch.text)):
            for (start, _), (end, _) in pairwise(text_edges(tokens, max(BLOCK_TOKENS, self.model.config.segment_size))):
                yield cut_tokens(tokens, start, end)


def _text(stretch: Stretch, role: Role) -> _Text:
    is_instruction = stretch.is_instruction and role == Role.LATEST
    return _Text(stretch.text, Role.INSTRUCTION if is_instruction else role, stretch.is_exact)


def _roles(speakers: list[str]) -> list[Role]:
    roles = [Role.SYSTEM if speaker == "system" else Role.EARLIER for speaker in speakers]
    last = {speaker: at for at, speaker in enumerate(speakers)}
    if "user" in last:
        roles[last["user"]] = Role.LATEST
    at = last.get("tool", -1)
    while at >= 0 and speakers[at] == "tool":
        roles[at], at = Role.RESULT, at - 1
    return roles


def _conversation(messages: Sequence[Message]) -> int | None:
    """A chat is known by its messages up to the first reply."""
    said = []
    for message in messages:
        content = message.get("content") or []
        said += [content] if isinstance(content, str) else [part for part in content if isinstance(part, str)]
        if message["role"] == "assistant":
            return hash((*said, str(message.get("tool_calls"))))
    return None


def _blocks(
    tokens: Tokens, texts: list[_Text], pieces: list[tuple[int, Block]], system: int, reply_opening: int
) -> list[Block]:
    """`tokens` cut where `texts` start and end. Each piece goes after its number of tokens."""
    count = len(tokens.ids)
    last = max(count - max(reply_opening, 1), pieces[-1][0] if pieces else 0)
    system = min(system, last)
    kinds = {0: (Role.SYSTEM, False)}  # from each token on: the role, and whether it is exact
    cursor = tokens.starts[system]
    for text, start, end in _located(tokens.text, cursor, texts):
        if start - cursor > MARKUP_CHARACTERS and len(kinds) > 1:
            kinds[bisect_left(tokens.starts, cursor)] = Role.EARLIER, True
        kinds[max(bisect_left(tokens.starts, start), system)] = text.role, text.is_exact
        kinds[bisect_left(tokens.starts, end)] = Role.EARLIER, False
        cursor = end
    kinds = {at: kind for at, kind in kinds.items() if at < last} | {last: (Role.INSTRUCTION, False)}
    blocks: list[Block] = []
    waiting, kind = pieces[::-1], kinds[0]
    for start, end in pairwise(sorted({*kinds, *(at for at, _ in pieces), count})):
        while waiting and waiting[-1][0] == start:
            blocks.append(waiting.pop()[1])
        kind = kinds.get(start, kind)
        block = Block(cut_tokens(tokens, start, end), *kind)
        edges = [0, end - start] if block.is_exact else [at for at, _ in text_edges(block.tokens, BLOCK_TOKENS)]
        blocks += [block.cut(*edge) for edge in pairwise(edges)]
    return blocks


def _located(rendered: str, cursor: int, texts: list[_Text]) -> Iterator[tuple[_Text, int, int]]:
    """Where each text stands. A template may trim it, quote it as JSON, or drop it, as it does old thoughts."""
    for text in texts:
        words = text.text.strip()
        for spelling in (words, json.dumps(words, ensure_ascii=False)[1:-1]) if words else ():
            if (start := rendered.find(spelling, max(cursor - 1, 0))) >= 0:
                cursor = start + len(spelling)
                yield text, start, cursor
                break
