"""Ends a reply that has fallen into a loop, as a small decoder's greedy replies often do.

A sentence may rightly come many times, as a status does in a list. A loop is the same run of sentences, back to back.
"""

import re
from collections import defaultdict
from itertools import accumulate

SENTENCE = re.compile(r"(?:[^.!?。！？\n]|[.!?](?=\S))+(?:[.!?。！？]+|\n)?")
CODE_OR_ROW = re.compile(r"```.*?(```|\Z)|^\|[^\n]*", re.DOTALL | re.MULTILINE)
LIST_MARK = re.compile(r"^\s*(?:[-*•]|\d+[.)]?(?!\S))\s*")
LAST_NUMBER = re.compile(r"(?m)^\s*\d+\.?\s*\Z")
MIN_REPEATS = 2  # of the whole run, after its first time
MIN_CHARACTERS = 120  # in those repeats, so that a short line may come a few times more
STUTTER_CHARACTERS = 160  # within one sentence
CODE_CHARACTERS = 1200  # code and tables repeat their lines far more often than prose does


def before_loop(reply: str, is_whole: bool = True) -> tuple[str, bool]:
    """`reply` up to where it starts to loop, and whether it does.

    Of a reply that is still being written, an end that may turn out to start a loop is left off too.
    """
    prose = CODE_OR_ROW.sub(lambda code: "\n" * len(code[0]), reply)
    sentences = [sentence for sentence in SENTENCE.finditer(prose) if _wording(sentence)]
    wordings = list(map(_wording, sentences))
    ends = list(accumulate(map(len, wordings), initial=0))
    places: dict[str, list[int]] = defaultdict(list)
    runs: dict[int, int] = {}  # for each period, how many of the latest sentences repeat those a period before
    for at, (sentence, wording) in enumerate(zip(sentences, wordings, strict=True)):
        is_open = not is_whole and sentence.end() == len(prose)
        earlier = [other for other in range(at) if wordings[other].startswith(wording)] if is_open else places[wording]
        runs = {at - other: runs.get(at - other, 0) + 1 for other in earlier}
        for period, length in () if is_open else runs.items():
            if length >= MIN_REPEATS * period and ends[at + 1] - ends[at + 1 - length] >= MIN_CHARACTERS:
                return _without_list_number(reply[: sentences[at + 1 - length].start()]), True
        places[wording].append(at)
    last = wordings[-1] if wordings else ""
    stutters = _is_periodic(last, STUTTER_CHARACTERS) or _is_periodic(reply, CODE_CHARACTERS)
    if is_whole or stutters:
        return reply, stutters
    return _without_list_number(reply[: sentences[-max(runs.values())].start()] if runs else reply), False


def _wording(sentence: re.Match[str]) -> str:
    return LIST_MARK.sub("", sentence[0]).strip().casefold()


def _without_list_number(text: str) -> str:
    return LAST_NUMBER.sub("", text).rstrip()


def _is_periodic(text: str, length: int) -> bool:
    """Whether its last `length` characters are the same words three times or more."""
    tail = text[-length:]
    if len(tail) < length or not re.search(r"[^\W\d_]", tail):
        return False
    return any(tail.startswith(tail[period:]) for period in range(1, length // 3 + 1))
