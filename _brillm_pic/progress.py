"""A line on the terminal that names the work in hand and counts its seconds, for work that has no steps to count."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from tqdm.auto import tqdm

TICK_SECONDS = 0.5  # work that ends sooner shows nothing

_activities: list[str] = []  # the innermost last
_bars: list[tqdm] = []  # the one that shows, if any


@contextmanager
def working(activity: str) -> Iterator[None]:
    """Only the main thread shows its work: the others are a server's requests, or write a reply that is on show."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    _activities.append(activity)
    is_over, is_outermost = threading.Event(), len(_activities) == 1
    ticker = threading.Thread(target=_tick, args=[is_over], daemon=True)
    try:
        if is_outermost:
            ticker.start()
        yield
    finally:
        is_over.set()
        if ticker.is_alive():
            ticker.join()
        _activities.pop()


@contextmanager
def line_cleared() -> Iterator[None]:
    """For printing. The next tick draws the line again."""
    with tqdm.get_lock() if _bars else nullcontext():
        for bar in _bars:
            bar.clear(nolock=True)
        yield


def _tick(is_over: threading.Event) -> None:
    start = time.monotonic()

    def status() -> str:
        return f"{_activities[-1]} ({time.monotonic() - start:.0f} s)"

    if is_over.wait(TICK_SECONDS):
        return
    with tqdm(desc=status(), bar_format="{desc}", leave=False, disable=None) as bar:
        _bars.append(bar)
        while not is_over.wait(TICK_SECONDS):
            bar.set_description_str(status())
        _bars.clear()
