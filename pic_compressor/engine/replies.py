"""One reply: takes each token, and turns the tokens into text, thoughts and tool calls."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from ..model.modeling_pic import PicCompressorModel
from .grammars import Grammar
from .parsing import Parser, Said, Syntax, ToolCall
from .sampling import Sampler, Sampling

BROKEN = "\ufffd"  # what the first bytes of a character decode to
LOOP_TOKENS = 256  # a shorter reply may repeat itself as it likes
LOOP_STEP = 32  # tokens between two looks for a loop


@dataclass(frozen=True)
class Form:
    """What is known of a reply beforehand.

    Attributes:
        continues: it goes on from a text, so a space that opens it is kept.
        syntax: by which its thoughts and tool calls are told from its text.
        grammar: which it must follow.
        known: its tokens, where they need no decoder.
    """

    continues: bool = False
    syntax: Syntax | None = None
    grammar: Grammar | None = None
    known: list[int] | None = None


@dataclass(frozen=True)
class Scored:
    """A token's text and its log-probability before any penalty or temperature, with the likeliest tokens'."""

    token: str
    logprob: float
    top: list[tuple[str, float]]


@dataclass(frozen=True)
class Update:
    """What one token adds to reply number `index`.

    Its last has a `finish_reason`, "stop", "length" or "tool_calls", and the `stop` string that ended it, if one did.
    """

    index: int
    text: str = ""
    reasoning: str = ""
    calls: Sequence[ToolCall] = ()
    scored: Sequence[Scored] = ()
    finish_reason: str | None = None
    stop: str | None = None

    @classmethod
    def join(cls, updates: Sequence["Update"]) -> "Update":
        """A whole reply."""
        return cls(
            index=updates[-1].index,
            text="".join(update.text for update in updates),
            reasoning="".join(update.reasoning for update in updates),
            calls=[call for update in updates for call in update.calls],
            scored=[scored for update in updates for scored in update.scored],
            finish_reason=updates[-1].finish_reason,
            stop=updates[-1].stop,
        )


class Reply:
    def __init__(
        self, model: PicCompressorModel, prompt_ids: list[int], sampling: Sampling, form: Form, limit: float, index: int
    ) -> None:
        self.layout, self.stop_ids = model.layout, model.stop_ids
        self.sampling, self.form, self.limit, self.index = sampling, form, limit, index
        self.ids: list[int] = []
        self._sampler = Sampler(sampling, prompt_ids, index)
        self._grammar = form.grammar and form.grammar.copy()
        self._parser = form.syntax and Parser(form.syntax)
        self._context = self._decoded = 0  # tokens between these are decoded again, since they shape the next's text
        self._held = ""  # text that may be the start of a stop string
        self._text = ""

    def advance(self, logits: Tensor) -> Update:
        """Choose a token from (vocabulary,) logits in float32, on the CPU."""
        token = self._sampler.choose(self._grammar.mask(logits) if self._grammar else logits, self.ids)
        if self._grammar and not self._grammar.take(token):
            self._grammar = None
        is_scored = self.sampling.top_logprobs is not None and token not in self.stop_ids
        return self.take(token, [self._score(logits, token)] if is_scored else [])

    def take(self, token: int, scored: Sequence[Scored] = ()) -> Update:
        self.ids.append(token)
        if token in self.stop_ids:
            return self._update("stop", scored)
        return self._update("length" if len(self.ids) >= self.limit or self._loops() else None, scored)

    def end(self, reason: str) -> Update:
        """The last update of a reply that whoever chose its tokens has ended."""
        self.ids.append(min(self.stop_ids))
        return self._update(reason, ())

    def _update(self, reason: str | None, scored: Sequence[Scored]) -> Update:
        text, stop = self._cut(self._decode(is_final=bool(reason)), is_final=bool(reason))
        self._text += text
        reason = "stop" if stop else reason
        said = self._parser.feed(text, reason) if self._parser else Said(text)
        if self._parser and self._parser.has_called and (reason == "stop" or not self._parser.may_call):
            reason = "tool_calls"
        return Update(self.index, said.text, said.reasoning, said.calls, scored, reason, stop)

    def _loops(self) -> bool:
        is_due = len(self.ids) >= LOOP_TOKENS and len(self.ids) % LOOP_STEP == 0
        return bool(is_due and self.sampling.is_looping and self.sampling.is_looping(self._text))

    def _decode(self, is_final: bool) -> str:
        """The text that the last token adds, once its last character is whole."""
        last, end = self.ids[-1], len(self.ids)
        delimiter = self.form.syntax.delimiters.get(last, "") if self.form.syntax and last not in self.stop_ids else ""
        spell = self.layout.continuation if self.form.continues or self._context else self.layout.text
        text = spell(self.ids[self._context : end - (last in self.stop_ids)])
        new = text[len(spell(self.ids[self._context : self._decoded])) :]
        if not (is_final or delimiter) and (not new or new.endswith(BROKEN)):
            return ""
        self._context, self._decoded = self._decoded, end
        return new + delimiter

    def _cut(self, new: str, is_final: bool) -> tuple[str, str | None]:
        """The text that can be released, and the stop string that follows it."""
        text, stops = self._held + new, self.sampling.stop
        if found := [(at, stop) for stop in stops if (at := text.find(stop)) >= 0]:
            end, stop = min(found)
            return text[:end], stop
        open_ends = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in stops))
        end = len(text) if is_final else next(open_ends, len(text))
        self._held = text[end:]
        return text[:end], None

    def _score(self, logits: Tensor, token: int) -> Scored:
        logprobs = logits.log_softmax(0)
        values, ids = logprobs.topk(self.sampling.top_logprobs or 0)
        return self.scored(token, float(logprobs[token]), dict(zip(ids.tolist(), values.tolist(), strict=True)))

    def scored(self, token: int, logprob: float, top: Mapping[int, float]) -> Scored:
        spell = self.layout.continuation
        return Scored(spell([token]), logprob, [(spell([id]), value) for id, value in top.items()])
