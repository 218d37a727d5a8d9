import io
import sys
import time

import pytest

from _brillm_pic import progress
from _brillm_pic.terminal import say


class Terminal(io.StringIO):
    def isatty(self):
        return True

    def wait_for(self, text):
        deadline = time.monotonic() + 10
        while text not in self.getvalue():
            assert time.monotonic() < deadline
            time.sleep(0.002)


@pytest.fixture(autouse=True)
def quick_ticks(monkeypatch):
    monkeypatch.setattr(progress, "TICK_SECONDS", 0.005)


def test_the_innermost_work_is_named_and_the_line_makes_way_for_messages(monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    with pytest.raises(KeyError), progress.working("Answering"):
        terminal.wait_for("Answering (")
        with progress.working("Loading"):
            terminal.wait_for("Loading (")
            say("A note.")
            raise KeyError
    assert " \rA note.\n" in terminal.getvalue() and terminal.getvalue().endswith("\r")


def test_a_log_gets_no_line(capsys):
    with progress.working("Answering"):
        time.sleep(0.03)
    assert not capsys.readouterr().err
