"""Ends a reply where it starts to repeat itself, as a small decoder's greedy replies often do."""

import re

SENTENCE = re.compile(r"(?:[^.!?。！？\n]|[.!?](?=\S))+(?P<end>[.!?。！？]+|\n)?")
LIST_MARK = re.compile(r"^\s*(?:[-*•]|\d+\)?\s)\s*")
LAST_NUMBER = re.compile(r"(?m)^\s*\d+\.?\s*\Z")
MIN_SENTENCE = 16  # characters; a shorter one, such as "No.", may well come twice
STUTTER = re.compile(r"(.{2,40}?)\1{5}\Z", re.DOTALL)


def before_loop(reply: str, is_whole: bool = True) -> tuple[str, bool]:
    """`reply` up to a sentence that it has said already, and whether it loops. Code and tables may repeat lines.

    Of a reply that is still being written, a last sentence that may turn out to be a repeat is left off too.
    """
    said: list[str] = []
    prose = re.sub(r"```.*?(```|\Z)|^\|[^\n]*", lambda code: "\n" * len(code[0]), reply, flags=re.DOTALL | re.MULTILINE)
    for sentence in SENTENCE.finditer(prose):
        words = LIST_MARK.sub("", sentence[0]).strip().casefold()
        is_repeat = len(words) >= MIN_SENTENCE and words in said
        may_repeat = not is_whole and sentence.end() == len(prose) and any(old.startswith(words) for old in said)
        if is_repeat or may_repeat:
            return LAST_NUMBER.sub("", reply[: sentence.start()]).rstrip(), is_repeat and bool(sentence["end"])
        said.append(words)
    stutter = STUTTER.search(prose[-240:])
    kept = reply if is_whole else LAST_NUMBER.sub("", reply).rstrip()
    return kept, bool(stutter and re.search(r"[^\W\d_]", stutter[1]))
