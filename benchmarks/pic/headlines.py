"""The README's table. Each benchmark gives a row: what is measured, PIC's figures, and its peers'."""

from . import answers, llama_cpp_speed, peers, ruler, serving
from .pages import table


def headlines() -> dict[str, str]:
    rows = [benchmark.headline() for benchmark in (peers, ruler, answers, llama_cpp_speed, serving)]
    return {"headlines": table(["Measure", "PIC", "Beside it"], rows, left=3)}
