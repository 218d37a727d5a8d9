"""`ask`: lays questions out behind their contexts, and decodes the answers through the answer adapter."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import torch
from transformers import PrefixConstrainedLogitsProcessor

from .answer_text import AnswerEnd, AnswerText, Decline, ReaderScores
from .decoder.branches import Tree, tree_batches
from .decoder.generation import continue_batch, count_beams, decoding, stop_tokens, token_limit
from .focus import is_long
from .inputs.layout import INSTRUCTION, QUESTION_LEAD, Content
from .long_reading import LongReading
from .memory.memory import Memory

if TYPE_CHECKING:
    from .modeling_pic import PicCompressorModel

SHORT_ANSWER_TOKENS = 32
SENTENCE_TOKENS = 64  # an answer adapter may quote a sentence
NEVER = 2.0  # as a threshold for a probability


def question_tree(model: "PicCompressorModel", questions: Sequence[str], instruction: str | None = None) -> Tree:
    """What follows a context: the prompt, then each question up to where its answer starts."""
    layout, config = model.layout, model.config
    if instruction is not None:
        prompt, lead = layout.ids("\n" + instruction), []
    elif config.prompt_length:
        learned = [model.rebuild_id + 1 + at for at in range(config.prompt_length)]
        split = len(learned) - config.lead_length
        prompt, lead = learned[:split], learned[split:]
    else:
        prompt, lead = layout.ids(INSTRUCTION), layout.ids(config.answer_opening)
    adapter = model.answer_adapter.factors() if model.answer_adapter and instruction is None else None
    return Tree(prompt + layout.ids(QUESTION_LEAD), [layout.question(text) + lead for text in questions], adapter)


@dataclass
class Asker:
    """One call of `ask_many`, whose arguments these are."""

    model: "PicCompressorModel"
    max_new_tokens: int | None = None
    instruction: str | None = None
    decline: bool = True
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def is_adapted(self) -> bool:
        return self.model.answer_adapter is not None and self.instruction is None

    @property
    def new_tokens(self) -> int:
        if self.max_new_tokens is not None:
            return self.max_new_tokens
        return SENTENCE_TOKENS if self.is_adapted else SHORT_ANSWER_TOKENS

    def answer(
        self, questions: Sequence[Sequence[str]], contexts: Sequence[Sequence[Content]], focus: bool
    ) -> list[list[AnswerText]]:
        if not all(asked and not isinstance(asked, str) for asked in questions):
            raise ValueError("Each context needs a list of at least one question.")
        jobs = list(zip(questions, contexts, strict=True))
        are_long = [focus and is_long(self.model.config.focus_heads, context) for context in contexts]
        with decoding(self.model, self.options):
            short = iter(self.read([job for job, long in zip(jobs, are_long, strict=True) if not long]))
            return [
                LongReading(self, context).answer(asked) if long else [next(short) for _ in asked]
                for (asked, context), long in zip(jobs, are_long, strict=True)
            ]

    def quietly(self, decline: bool) -> "Asker":
        """For readings that may not be the last word, and so are not streamed."""
        return replace(self, decline=decline, options={**self.options, "streamer": None})

    def stream(self, answer: AnswerText) -> AnswerText:
        """Give the caller's streamer an answer that was found quietly, as `generate` would have."""
        if streamer := self.options.get("streamer"):
            streamer.put(torch.zeros(1, 0, dtype=torch.long))  # the prompt
            for token in self.model.layout.ids(answer):
                streamer.put(torch.tensor([token]))
            streamer.end()
        return answer

    def room(self, questions: Sequence[str], context: Sequence[Content]) -> int:
        """The positions that are left for slots, beside the context's texts, the longest question and its answer."""
        texts = self.model.layout.context([part for part in context if not isinstance(part, Memory)])
        height = question_tree(self.model, questions, self.instruction).height
        return self.model.window - sum(map(len, texts)) - height - self.new_tokens

    def read(self, jobs: Sequence[tuple[Sequence[str], Sequence[Content]]]) -> list[AnswerText]:
        """The answer to each job's questions from all of its context, end to end."""
        model = self.model
        rows = [model.layout.context(context) for _, context in jobs]
        trees = [question_tree(model, asked, self.instruction) for asked, _ in jobs]
        batches = tree_batches(model.reader, rows, trees, self.new_tokens)
        return [answer for batch in batches for answer in self._decode(rows[batch], trees[batch])]

    def _decode(self, rows: Sequence[Any], trees: Sequence[Tree]) -> list[AnswerText]:
        model, options = self.model, {**self.options, "max_new_tokens": self.new_tokens}
        end = AnswerEnd(model.layout.text, self.instruction, bool(model.config.answer_closing))
        scores = ReaderScores(sum(len(tree.branches) for tree in trees), stop_tokens(model, options))
        processors = [scores, *(options.get("logits_processor") or ())]
        if allowed := options.pop("prefix_allowed_tokens_fn", None):  # generate() would apply it before the scores
            processors.append(PrefixConstrainedLogitsProcessor(allowed, count_beams(options)))
        if self.is_adapted or not self.decline:
            processors.append(Decline(scores, model.config.decline_threshold if self.decline else NEVER))
        options["logits_processor"] = processors
        options["stopping_criteria"] = [*(options.get("stopping_criteria") or ()), end]
        answers, limit = [], token_limit(self.new_tokens, options)
        for number, ids in enumerate(continue_batch(model, rows, trees, options, is_quoting=self.instruction is None)):
            text, has_ended = end.split(ids)
            is_cut = len(ids) >= limit and not has_ended
            log_probability = scores.log_probability(number, ids, has_stop_token=not (has_ended or is_cut))
            answers.append(AnswerText(text, is_cut, log_probability, scores.decline_probability(number)))
        return answers
