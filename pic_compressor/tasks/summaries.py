"""Summaries of any length of text: each section's first, then the whole's from theirs."""

from dataclasses import dataclass
from itertools import pairwise

from tqdm.auto import tqdm

from ..model.decoder.generation import greedy_unless_asked
from ..model.inputs.segments import SENTENCE_END, text_edges
from ..model.modeling_pic import PicCompressorModel

INSTRUCTION = "Summarize the text above in two or three sentences."
SECTION_TOKENS = 1024
SUMMARY_TOKENS = 96
BATCH_SECTIONS = 8


@dataclass(frozen=True)
class Section:
    """The summary of characters `start` to `end`. `is_cut` says that it reached `max_new_tokens`."""

    start: int
    end: int
    text: str
    is_cut: bool = False


@dataclass(frozen=True)
class Summary:
    """`is_cut` says that `text`, or a summary that it was written from, reached `max_new_tokens`."""

    text: str
    sections: list[Section]
    is_cut: bool = False


def summarize(
    model: PicCompressorModel,
    text: str,
    max_new_tokens: int = SUMMARY_TOKENS,
    section_tokens: int = SECTION_TOKENS,
    read: str = "memory",
    ratio: float | None = None,
    instruction: str = INSTRUCTION,
) -> Summary:
    """Summarise each section from its memory, then the joined summaries in the same way, until one is left.

    Args:
        model: the compressor, with the decoder that writes.
        text: of any length.
        max_new_tokens: the longest summary; at most a quarter of `section_tokens`.
        section_tokens: the longest section.
        read: "memory", or "text" to do the same without compression.
        ratio: tokens for each slot; by default the model's.
        instruction: what the decoder is asked after each section.

    Example:
        >>> summary = summarize(model, report)
        >>> summary.text, [(section.start, section.end, section.text) for section in summary.sections]
    """
    if read not in ("memory", "text"):
        raise ValueError(f"read must be memory or text, not {read!r}.")
    if not 1 <= max_new_tokens <= section_tokens // 4:
        raise ValueError(f"max_new_tokens must be from 1 to a quarter of section_tokens, not {max_new_tokens}.")
    if not text.strip():
        raise ValueError("The text is empty: there is nothing to summarise.")
    levels: list[list[Section]] = []
    while not levels or len(levels[-1]) > 1:
        spans = list(pairwise(at for _, at in text_edges(model.layout.tokenize(text), section_tokens)))
        if levels and len(spans) >= len(levels[-1]):  # as when broken characters take more tokens than they came from
            spans = list(pairwise([*(start for start, _ in spans[: len(levels[-1]) : 2]), len(text)]))
        written: list[tuple[str, bool]] = []
        for at in tqdm(range(0, len(spans), BATCH_SECTIONS), desc="Summarising", delay=3, leave=False, disable=None):
            parts = [text[start:end].strip() for start, end in spans[at : at + BATCH_SECTIONS]]
            contexts = model.compress(parts, ratio) if read == "memory" else parts
            chats = [[{"role": "user", "content": [context, "\n\n" + instruction]}] for context in contexts]
            inputs = model.prepare_inputs(chats)
            # A penalty would count the text's tokens, which a memory does not have.
            options = greedy_unless_asked(model.generation_config, {"max_new_tokens": max_new_tokens})
            output = model.generate(**inputs, **options, draft=parts if read == "memory" else True)
            for row in output[:, inputs["input_ids"].shape[1] :].tolist():
                is_cut = model.stop_ids.isdisjoint(row)
                written.append((tidy(model.layout.text(row), finished=not is_cut), is_cut))
        levels.append([Section(*span, *summary) for span, summary in zip(spans, written, strict=True)])
        if not (text := "\n\n".join(dict.fromkeys(section.text for section in levels[-1] if section.text))):
            break
    return Summary(text, levels[0], is_cut=any(section.is_cut for level in levels for section in level))


def digest(model: PicCompressorModel, text: str) -> str:
    """What stands for all of `text` in one reading: itself, its sections' summaries, or the summary of those."""
    limit = min(SECTION_TOKENS, model.window // 2)
    if len(model.layout.ids(text)) <= limit:
        return text
    summary = summarize(model, text, min(SUMMARY_TOKENS, limit // 4), limit)
    sections = "\n\n".join(dict.fromkeys(section.text for section in summary.sections))
    return sections if len(model.layout.ids(sections)) <= limit else summary.text


def tidy(summary: str, finished: bool) -> str:
    """Without repeated sentences, and without the last one if the token limit broke it off."""
    edges = [0, *(match.end() for match in SENTENCE_END.finditer(summary + " "))]
    sentences = [summary[start:end] for start, end in pairwise(edges)]
    if finished or not "".join(sentences).strip():
        sentences.append(summary[edges[-1] :])
    first_times: dict[str, str] = {}
    for sentence in sentences:
        first_times.setdefault(sentence.strip(), sentence)
    return "".join(first_times.values()).strip()
